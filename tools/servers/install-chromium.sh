#!/usr/bin/env bash
# Installs Debian's Chromium for the test of the HTML report.
set -euo pipefail
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "Installing Chromium needs root and apt-get, so its test will not run." >&2
    exit 0
fi
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends chromium >/dev/null
