"""The `prob-sparse` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args) -> int`, and its docstring
is its help. It imports torch and the toolkits inside `run`, so that `--help` is instant.
"""

import argparse
import importlib
import math
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from prob_sparse_conformer.errors import ProbSparseError

PACKAGE = "prob-sparse-conformer"
COMMANDS: tuple[str, ...] = (
    "transcribe",
    "render",
    "serve",
    "evaluate",
    "convert",
    "export",
    "publish",
    "recipes",
    "train",
    "doctor",
    "bench",
)


def make_count_parser(minimum: int) -> Callable[[str], int]:
    """The type of an argument that counts something."""

    def parse_count(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return int(text)

    return parse_count


def parse_points(text: str) -> float:
    """The type of an argument in percentage points of error."""
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number of points, 0 or more")
    return float(text)


def add_allow_pipes(parser: argparse._ActionsContainer) -> None:
    text = "run the shell commands in a wav.scp (lines that end in |); only for a list you trust"
    parser.add_argument("--allow-pipes", action="store_true", help=text)


class PrintVersion(argparse.Action):
    """Only this reads the package's metadata, so the other commands run from a bare checkout."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        print(parser.prog, version(PACKAGE))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="prob-sparse", description="A faster Conformer encoder for ESPnet and FunASR."
    )
    parser.add_argument("--version", action=PrintVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        command = importlib.import_module(f"{__name__}.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        return args.run(args)
    except BrokenPipeError:  # as after `| head`; Python would flush once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ProbSparseError, OSError) as error:
        print(f"prob-sparse: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
