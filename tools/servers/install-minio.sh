#!/usr/bin/env bash
# Installs conda-forge's MinIO into .cache/minio, for the tests on S3. Needs no root.
set -euo pipefail
prefix=$(realpath -m "$(dirname "$0")/../../.cache/minio")
if ! manager=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "MinIO needs micromamba, mamba or conda, so the tests on S3 will not run." >&2
    exit 0
fi
"$manager" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
    minio-server=2025.01.20.14.49.07 >/dev/null
