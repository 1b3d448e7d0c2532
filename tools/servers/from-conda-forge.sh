#!/usr/bin/env bash
# from-conda-forge.sh NAME PACKAGE...
#
# Creates the environment .cache/NAME with these packages. Needs no root.
# Exits with 126 if this machine has no program for that.
set -euo pipefail
prefix=$(realpath -m "$(dirname "$0")/../../.cache/$1")
if ! manager=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "Creating .cache/$1 needs micromamba, mamba or conda." >&2
    exit 126
fi
"$manager" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
    "${@:2}" >/dev/null
