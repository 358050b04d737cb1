#!/usr/bin/env bash
# From AISHELL-1 to a trained sparse model and a table of error rates. See --help.
set -euo pipefail
recipe=$(dirname "$(readlink -f "$0")")
exec bash "$recipe/../prob-sparse.sh" train "$recipe" "$@"
