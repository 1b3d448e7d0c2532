#!/usr/bin/env bash
# Installs the PyAV that LeRobot has into .cache/lerobot-av, for the given Python. Put that folder
# in front of its own packages.
set -euo pipefail
cd "$(dirname "$0")/../.."
version=$(.cache/lerobot/bin/python -c 'import av; print(av.__version__)')
"$1" -m pip install --quiet --disable-pip-version-check --upgrade --target .cache/lerobot-av \
  "av==$version"
touch .cache/lerobot-av/ready
