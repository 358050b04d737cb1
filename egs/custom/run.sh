#!/usr/bin/env bash
# From your own speech, --corpus DIR, to a trained sparse model and a table of error rates. See --help.
set -euo pipefail
recipe=$(dirname "$(readlink -f "$0")")
exec bash "$recipe/../prob-sparse.sh" train "$recipe" "$@"
