"""Write a model as a self-contained sparse directory for ESPnet or FunASR."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from prob_sparse_conformer.cli import model_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=model_arguments.MODEL_HELP)
    parser.add_argument("out", metavar="OUT", type=Path, help="the directory to write")
    parser.add_argument(
        "--to", required=True, choices=("espnet", "funasr"), help="the toolkit that will load it"
    )
    model_arguments.add_sparse_options(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace OUT, if convert wrote it")
    parser.add_argument(
        "--allow-drift",
        action="store_true",
        help="accept sparse options that change the encoder's output a lot, as before fine-tuning",
    )


def run(args: argparse.Namespace) -> int:
    from prob_sparse_conformer.storage.staging import require_replaceable

    require_replaceable(args.out, "convert", args.overwrite)

    from prob_sparse_conformer.conversion.convert import convert_model

    choices = (args.preset, dict(args.settings), args.overwrite, args.allow_drift)
    with redirect_stdout(sys.stderr):  # the toolkits print
        manifest = convert_model(args.model, args.out, args.to, *choices)
    print(f"Wrote {args.out}. It loads, and computes what the source does under the same options.")
    if args.allow_drift:
        print("Its drift from the source was not checked, so evaluate it before use.")
    print(f"Decoders: {', '.join(manifest.decoders)}")
    return 0
