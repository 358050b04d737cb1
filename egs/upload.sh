#!/usr/bin/env bash
# A recipe's last stage, which only --upload runs. It sends a packed model to ModelScope in the
# form that FunASR's AutoModel loads, and keeps it private unless you add --public.
set -euo pipefail
model=${1:?usage: upload.sh EXP/models/NAME OWNER/NAME [options of prob-sparse publish]}
shift
egs=$(dirname "$(readlink -f "$0")")

converted=$(mktemp -d)
trap 'rm -rf "$converted"' EXIT
bash "$egs/prob-sparse.sh" convert "$model" "$converted" --to funasr
if [ -f "$model/results.csv" ]; then cp "$model/results.csv" "$converted"; fi
bash "$egs/prob-sparse.sh" publish "$converted" "$@"
