#!/usr/bin/env bash
# Installs d3rlpy into .cache/d3rlpy, since it pins an old Gymnasium. Put that folder in front of
# the given Python's own packages, which have all else that it needs.
set -euo pipefail
cd "$(dirname "$0")/../.."
"$1" -m pip install --quiet --disable-pip-version-check --upgrade --target .cache/d3rlpy \
  --no-deps d3rlpy==2.8.1 gymnasium==1.0.0 gym gym_notices
touch .cache/d3rlpy/ready
