"""The arguments that every command with a MODEL shares."""

import argparse
import gc
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prob_sparse_conformer.attention.options import OPTION_NAMES, PRESETS
from prob_sparse_conformer.cli import make_count_parser
from prob_sparse_conformer.decoding import DECODERS
from prob_sparse_conformer.errors import ModelError, OptionError
from prob_sparse_conformer.models.hub import find_model
from prob_sparse_conformer.standalone.arguments import add_hotword_arguments

if TYPE_CHECKING:
    from prob_sparse_conformer.export.runtime import ExportedModel
    from prob_sparse_conformer.models.model import Model

MODEL_HELP = (
    "an ESPnet, FunASR or exported directory, a checkpoint, a .zip, "
    "owner/name on ModelScope, or hf:owner/name on Hugging Face; either may end in @REVISION"
)


def add_sparse_options(parser: argparse.ArgumentParser) -> None:
    """`--preset` and `--set`. The command adds `model` itself, as a flag or a positional."""
    parser.add_argument(
        "--preset", choices=PRESETS, help="sparse options to use in place of the model's own"
    )
    parser.add_argument(
        "--set",
        dest="settings",
        metavar="OPTION=VALUE",
        type=parse_setting,
        action="append",
        default=[],
        help=f"change one sparse option; may be repeated ({', '.join(OPTION_NAMES)})",
    )


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """`--device` and `--decoder`, for a command that recognises speech."""
    parser.add_argument(
        "--device",
        default="auto",
        help="auto (the default: an NVIDIA GPU if there is one), cpu, cuda, cuda:1, ...",
    )
    parser.add_argument(
        "--decoder",
        choices=DECODERS,
        default="auto",
        help="auto (the default) is the model's first of transducer, paraformer, ctc, beam",
    )


def add_search_options(parser: argparse.ArgumentParser) -> None:
    """The hotwords and the beam search, which `transcribe` and `evaluate` must run alike."""
    add_hotword_arguments(parser)
    beam = parser.add_argument_group("beam search (each implies --decoder beam)")
    beam.add_argument(
        "--beam-size", metavar="N", type=make_count_parser(1), help="the beam's width"
    )
    beam.add_argument(
        "--decode-config", metavar="YAML", type=Path, help="the toolkit's settings for decoding"
    )
    beam.add_argument(
        "--lm",
        metavar="PATH",
        type=Path,
        help="an ESPnet language model's directory or checkpoint, or an n-gram (.arpa, .bin)",
    )
    beam.add_argument("--lm-weight", metavar="WEIGHT", type=float, help="the weight of --lm")


def resolve_search(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """The decoder's name and its `toolkit_options`. It checks the arguments, and loads no model."""
    from prob_sparse_conformer.decoding.boosting import require_hotwords
    from prob_sparse_conformer.evaluation.decoding import get_search_options

    require_hotwords(args.hotwords, args.hotword_weight)
    search = get_search_options(args.decode_config, args.beam_size, args.lm, args.lm_weight)
    if search and args.decoder not in ("auto", "beam"):
        raise OptionError(f"--decoder {args.decoder} has no beam, decode config or language model")
    return "beam" if search else args.decoder, search


def parse_setting(text: str) -> tuple[str, Any]:
    """`option=value`, with the value spelt as in a YAML config."""
    import yaml

    name, _, value = text.partition("=")
    if not value.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not OPTION=VALUE, such as sparse_rate=0.5")
    try:
        return name.strip(), yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"{value!r} is not a value for {name}") from error


def load_from_arguments(args: argparse.Namespace) -> "Model":
    from prob_sparse_conformer.export.description import is_exported
    from prob_sparse_conformer.models.load import load_model

    if is_exported(path := find_model(args.model)):
        raise ModelError(f"{args.model} holds ONNX graphs; give the model that they came from")
    return load_model(str(path), args.preset, dict(args.settings), frozen=True)


def load_runnable(args: argparse.Namespace) -> "Model | ExportedModel":
    """For the commands that take an exported directory too."""
    # Importing torch makes objects that all stay, and searching them for garbage takes 0.3 s.
    gc.disable()
    try:
        from prob_sparse_conformer import transcriber

        return transcriber.load_runnable(args.model, args.preset, dict(args.settings), args.device)
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves them in the oldest generation, unsearched
        gc.enable()
