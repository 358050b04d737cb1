"""Write a model as ONNX graphs, for CPUs or NPUs."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path

from prob_sparse_conformer.cli import model_arguments
from prob_sparse_conformer.common.checks import require_onnx
from prob_sparse_conformer.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=model_arguments.MODEL_HELP)
    parser.add_argument("out", metavar="OUT", type=Path, help="the output directory")
    model_arguments.add_sparse_options(parser)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--int8", action="store_true", help="quantise the encoder, for CPUs")
    target.add_argument("--npu", action="store_true", help="write a static graph; needs --frames")
    parser.add_argument("--frames", type=int, metavar="N", help="frames of features, for --npu")
    parser.add_argument(
        "--calibration",
        nargs="+",
        type=Path,
        default=[],
        metavar="AUDIO",
        help="files, directories or a wav.scp that --npu makes its samples from (default: noise)",
    )
    parser.add_argument(
        "--ban",
        nargs="+",
        action="extend",
        default=[],
        metavar="OPERATOR",
        help="fail if a graph has one of these ONNX operators, even one that --npu supports",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace OUT, if export wrote it")


def run(args: argparse.Namespace) -> int:
    from prob_sparse_conformer.audio.recordings import list_recordings
    from prob_sparse_conformer.storage.staging import require_replaceable

    if args.npu != (args.frames is not None):
        raise OptionError("--npu and --frames N go together")
    if args.calibration and not args.npu:
        raise OptionError("--calibration is for --npu; --int8 needs none")
    require_replaceable(args.out, "export", args.overwrite)
    recordings = list_recordings(args.calibration) if args.calibration else []
    require_onnx("export")

    from prob_sparse_conformer.export.audit import parse_operators
    from prob_sparse_conformer.export.check import TOLERANCES
    from prob_sparse_conformer.export.write import SIMULATION, export_model

    banned = parse_operators(args.ban)
    with redirect_stdout(sys.stderr):  # the toolkits print
        report = export_model(
            model_arguments.load_from_arguments(args),
            args.out,
            int8=args.int8,
            frames=args.frames,
            banned=banned,
            calibration=recordings,
            overwrite=args.overwrite,
        )
    errors = ", ".join(f"{name} {error:.1e}" for name, error in report.errors.items())
    print(f"Wrote {args.out}. Relative error against PyTorch: {errors}")
    if methods := report.methods:
        rotated = sum(n for method, n in methods.items() if method and method.rotates)
        scaled = sum(n for method, n in methods.items() if method and method.scales_frames)
        print(
            f"Of {methods.total()} layers, {methods[None]} stay in fp32, {rotated} are rotated "
            f"and {scaled} have a scale for each frame"
        )
    if args.npu or banned:
        print(f"The audit passed. The encoder's operators: {', '.join(report.operators)}")
    if args.npu:
        source = "your audio" if recordings else "noise; to calibrate, give speech as --calibration"
        dataset = args.out / "samples/dataset.txt"
        print(f"{dataset} lists {report.sample_count} samples, made from {source}")
        if report.errors[SIMULATION] > TOLERANCES["int8"]:
            print(
                f"warning: the {SIMULATION} has an error of {report.errors[SIMULATION]:.0%}; "
                "compile this model in fp16 or mixed precision",
                file=sys.stderr,
            )
    return 0
