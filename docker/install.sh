#!/bin/sh
# Installs Baton, from the folder above this one, with the extras named. All three images run it.
#
# It goes into the system's Python: KubeRay may start Ray from a login shell, which forgets an image's PATH.
set -eu
cd "$(dirname "$0")/.."

if [ -n "${TORCH_INDEX:-}" ]; then
  pip install --no-cache-dir --constraint constraints.txt --index-url "$TORCH_INDEX" torch
fi
pip install --no-cache-dir --constraint constraints.txt ".[$1]"
baton --help >/dev/null
ray --version
