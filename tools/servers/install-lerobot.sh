#!/usr/bin/env bash
# Installs LeRobot, and the Zarr 2 of diffusion_policy, into .cache/lerobot: their pins are not ours.
# torch and its video decoder come from conda-forge, which has them without CUDA and with FFmpeg.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools/servers/from-conda-forge.sh lerobot python=3.12 'pytorch-cpu<2.12' torchvision torchcodec pip
.cache/lerobot/bin/python -m pip install --no-compile --quiet --disable-pip-version-check \
  'lerobot[dataset]==0.7.1' 'zarr<3'
touch .cache/lerobot/ready
