#!/usr/bin/env bash
# Installs Debian's GlusterFS for the tests on a network file system. Its daemon is not started.
set -euo pipefail
if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
    echo "GlusterFS needs root and apt-get, so its tests will not run." >&2
    exit 0
fi
apt-get update -qq
SYSTEMD_OFFLINE=1 DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
    glusterfs-server glusterfs-client fuse3 >/dev/null
