#!/usr/bin/env bash
# Installs conda-forge's MinIO into .cache/minio. If this machine cannot, the tests on S3 do not run.
"$(dirname "$0")/from-conda-forge.sh" minio minio-server=2025.01.20.14.49.07 || [ $? = 126 ]
