#!/usr/bin/env bash
# Runs prob-sparse for the scripts here, whether or not an environment is activated.
set -euo pipefail
egs=$(dirname "$(readlink -f "$0")")

# `prob-sparse recipes` notes which environment made this copy.
if [ -f "$egs/.commands" ]; then PATH=$PATH:$(<"$egs/.commands"); fi

if command -v prob-sparse >/dev/null; then
  exec prob-sparse "$@"
elif [ -f "$egs/../run.py" ] && [ -d "$egs/../plugin/prob_sparse_conformer" ]; then
  exec python3 "$egs/../run.py" prob-sparse "$@"
fi
echo "prob-sparse is not on PATH: activate the environment that has prob-sparse-conformer" >&2
exit 127
