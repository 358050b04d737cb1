"""The hotword arguments of `transcribe`, `evaluate` and an export's script. It imports no numpy."""

import argparse
from pathlib import Path

DEFAULT_WEIGHT = 1.0


def add_hotword_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hotwords").add_argument
    text = "a name or term to boost, and to write as it is spelt here; may be repeated"
    add("--hotword", dest="hotwords", action="append", default=[], metavar="PHRASE", help=text)
    text = "a UTF-8 file with a phrase on each line"
    add(
        "--hotwords-file",
        dest="hotwords",
        action="extend",
        type=_parse_file,
        metavar="FILE",
        help=text,
    )
    text = "the strength of the boost (default: %(default)g)"
    add("--hotword-weight", type=float, default=DEFAULT_WEIGHT, metavar="W", help=text)


def read_phrases(path: str) -> list[str]:
    try:
        text = Path(path).read_text(encoding="utf-8").replace("\ufeff", "")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # UTF-16 of ASCII letters is valid UTF-8
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8")
    return [line.strip() for line in text.splitlines() if line.strip()]


def _parse_file(path: str) -> list[str]:
    try:
        return read_phrases(path)
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error
