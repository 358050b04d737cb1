"""Measure speed and memory beside the stock encoder and its peers, or beside other programs."""

import argparse
import re
from collections.abc import Iterator
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from prob_sparse_conformer.cli import make_count_parser
from prob_sparse_conformer.cli.recipes import find_recipes_root
from prob_sparse_conformer.common.checks import require, require_known, require_package
from prob_sparse_conformer.decoding import DECODERS
from prob_sparse_conformer.errors import ProbSparseError
from prob_sparse_conformer.models.hub import DEFAULT_MODEL
from prob_sparse_conformer.recipes import Stage

PLAIN_ROWS = "stock stock-sdpa exact exact-bounded paper default"
ADDED_ROWS = {  # by flag
    "onnx": "stock-onnx-int8 onnx onnx-int8",
    "compiled": "stock-compiled",
    "precisions": "default-fp32 default-bf16 default-int8",
    "peers": "stock-autocast stock-compiled stock-onnx-int8 stock-openvino onnx-int8",
}
SANM_SIZES = ("paraformer", "sense-voice")
PROGRAMS = "transcribe|dense|evaluate|automodel|espnet|espnet-sdpa|plugin"
JOB = re.compile(
    rf"((?:{PROGRAMS})(?:-beam)?):(one|all|short|mp3|(?=[\d.]*[1-9])\d*\.?\d+(?:cut)?)"
)
JOB_HELP = """PROGRAM is transcribe, dense (transcribe with --preset exact), evaluate, automodel
(MODEL must be FunASR's), or ESPnet's asr_inference: espnet, espnet-sdpa, or plugin (with our
encoder). All search greedily; end the name in -beam for a beam of 10. INPUT is one (utterance),
all, mp3 (all, as MP3), short (1,000 files from the shortest tenth), or a number of minutes of DATA
joined into one recording; 60cut leaves them as utterances. Plain espnet takes over 12 GiB for
five minutes."""


def parse_input_size(text: str) -> tuple[int, float]:
    batch, _, seconds = text.rpartition("x")
    size = int(batch or 1), float(seconds)
    if size[0] < 1 or not 0.1 <= size[1] <= 3600:
        raise argparse.ArgumentTypeError(f"{text}: give at least 1 utterance, of 0.1 to 3600 s")
    return size


def parse_job(text: str) -> tuple[str, str]:
    if not (match := JOB.fullmatch(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a job such as transcribe:all; see --help")
    return match[1], match[2]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--seconds",
        nargs="+",
        type=parse_input_size,
        metavar="[BATCHx]SECONDS",
        default=[(1, 5.0), (1, 20.0), (1, 60.0), (1, 180.0)],
        help="the inputs (default: 5 20 60 180)",
    )
    add(
        "--parts",
        nargs="+",
        choices=("encoder", "attention", "training"),
        help="what to time (default: encoder attention, or with --peers the encoder)",
    )
    add(
        "--size",
        choices=("paper", "e-branchformer", "parakeet", *SANM_SIZES),
        default="paper",
        help="ESPnet's Conformer at the paper's size (the default), its E-Branchformer at the size "
        "of its LibriSpeech-100 recipe, transformers' Parakeet 0.6B, or FunASR's SANM encoders",
    )
    add(
        "--positions",
        choices=("latest", "legacy"),
        default="latest",
        help="the model's rel_pos_type (default: latest)",
    )
    add("--blocks", type=make_count_parser(1), help="the model's depth (default: the size's)")
    for flag, rows in ADDED_ROWS.items():
        add(f"--{flag}", action="store_true", help=f"add the rows {rows}")
    text = f"rows to run in place of {PLAIN_ROWS}, such as layer-type or no-triton"
    text += "; ours may end in -fp32, -bf16 or -int8"
    add("--rows", nargs="+", metavar="ROW", help=text)
    add("--skip", nargs="+", default=[], metavar="ROW", help="rows to leave out")
    add("--cache", type=Path, metavar="DIR", help="keeps exported graphs (default: OUT/graphs)")
    add(
        "--mixed-lengths",
        action="store_true",
        help="spread a batch's lengths evenly, down to a quarter of the longest",
    )
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="of weights and features (default: float32)",
    )
    add(
        "--device",
        default="cpu",
        help="cpu (default), cuda, cuda:1, mps, ...; or meta, to count GPU operations without one",
    )
    add(
        "--budget",
        type=float,
        default=3,
        metavar="SECONDS",
        help="time spent on each row, if three runs take less (default: 3)",
    )
    add(
        "--out",
        type=Path,
        default=Path("bench"),
        metavar="DIR",
        help="where bench.csv and bench.png go (default: bench)",
    )

    others = parser.add_subparsers(title="benchmarks on real speech", dest="benchmark")

    def benchmark(name: str, text: str) -> argparse.ArgumentParser:
        other = others.add_parser(name, help=text, description=text)
        other.add_argument("data", metavar="DATA", type=Path, help="a corpus, such as LibriSpeech")
        return other

    add = benchmark("programs", "whole processes, with their peak memory and WER").add_argument
    add("model", metavar="MODEL", type=Path, help="a model's directory")
    add("jobs", metavar="PROGRAM:INPUT", type=parse_job, nargs="+", help=JOB_HELP)
    add = benchmark("auto-model", "convert and AutoModel beside stock FunASR").add_argument
    add("model", metavar="MODEL", type=Path, help="an ESPnet model with a Transformer decoder")
    add = benchmark("speech2text", "ESPnet's Speech2Text with either encoder").add_argument
    add("model", metavar="MODEL", type=Path, help="a stock model: config.yaml and model.pth")
    add = benchmark(
        "parakeet", "the default model beside transformers and ONNX Runtime"
    ).add_argument
    add("lengths", metavar="SECONDS", type=make_count_parser(1), nargs="+")
    add("--model", default=DEFAULT_MODEL, help="another Parakeet TDT")
    text = "load()'s path from samples to words, on Parakeet TDT's shape with random weights"
    add = others.add_parser("pipeline", help=text, description=text).add_argument
    add("--minutes", type=make_count_parser(1), default=120, help="of utterances (default: 120)")
    add = benchmark("serve", "the server under load, on loopback").add_argument
    add("model", metavar="MODEL", type=Path, help="a model's directory; stock FunASR's for funasr")
    add("tests", nargs="+", choices=("throughput", "hour", "soak", "funasr"))
    add("--decoder", choices=DECODERS, default="auto", help="of our server (default: auto)")
    add = benchmark("recipe", "each stage of the LibriSpeech recipe beside ESPnet").add_argument
    add("more", nargs=argparse.REMAINDER, help="more arguments of run.sh")


def run(args: argparse.Namespace) -> int:
    for line in _run_speech_benchmark(args) if args.benchmark else _run_encoder_benchmark(args):
        print(line, flush=True)
    return 0


def _run_encoder_benchmark(args: argparse.Namespace) -> Iterator[str]:
    import torch

    from prob_sparse_conformer.evaluation.benchmark.encoders import (
        EspnetSize,
        ParakeetSize,
        SanmSize,
        Size,
    )
    from prob_sparse_conformer.evaluation.benchmark.run import (
        ROWS,
        Benchmark,
        format_rows,
        plot_rows,
    )
    from prob_sparse_conformer.evaluation.benchmark.runtimes import GRAPH_ROWS
    from prob_sparse_conformer.evaluation.report import write_csv

    requested = [*(args.rows or PLAIN_ROWS.split())]
    requested += [
        row for flag, rows in ADDED_ROWS.items() if vars(args)[flag] for row in rows.split()
    ]
    require_known([*requested, *args.skip], ROWS)
    names = [name for name in ROWS if name in requested and name not in args.skip]
    require("--skip", args.skip, bool(names), "fewer than all the rows")
    if graphs := [name for name in names if name in GRAPH_ROWS]:
        require(f"--device, for {graphs[0]},", args.device, args.device == "cpu", "cpu")
        require(f"--dtype, for {graphs[0]},", args.dtype, args.dtype == "float32", "float32")

    args.out.mkdir(parents=True, exist_ok=True)
    figures, image, rows = args.out / "bench.csv", args.out / "bench.png", []
    figures.touch()  # so that a read-only directory fails before the work
    shape = args.blocks, args.positions
    size: Size
    if is_sanm := args.size in SANM_SIZES:
        has_attention = "attention" in (args.parts or ())
        require("--parts, for SANM,", args.parts, not has_attention, "encoder or training")
        size = SanmSize(args.size, args.blocks)
    else:
        size = ParakeetSize(*shape) if args.size == "parakeet" else EspnetSize(args.size, *shape)
    cache, device = args.cache or args.out / "graphs", torch.device(args.device)
    benchmark = Benchmark(size, names, cache, device, args.dtype, args.mixed_lengths, args.budget)
    for part in args.parts or (["encoder"] if args.peers or is_sanm else ["encoder", "attention"]):
        for group in benchmark.run(part, args.seconds):
            rows += group
            write_csv(list(map(asdict, rows)), figures)  # an interrupted run keeps what it has
            yield f"{format_rows(group)}\n"
    if find_spec("matplotlib") is None:
        yield f"wrote {figures}; a plot needs matplotlib"
    else:
        plot_rows(rows, image)
        yield f"wrote {figures} and {image}"


def _run_speech_benchmark(args: argparse.Namespace) -> Iterator[str]:
    if args.benchmark == "pipeline":
        import torch

        from prob_sparse_conformer.evaluation.benchmark.pipeline import time_pipeline

        return time_pipeline(torch.device(args.device), args.minutes, args.blocks or 24)
    require_package("soundfile", "espnet", f"bench {args.benchmark}")

    from prob_sparse_conformer.evaluation.benchmark import libraries, processes

    if args.benchmark == "programs":
        return processes.time_programs(args.data, args.model, args.jobs)
    if args.benchmark == "auto-model":
        require_package("funasr", "funasr", "bench auto-model")
        return libraries.time_auto_model(args.data, args.model)
    if args.benchmark == "speech2text":
        return libraries.time_speech2text(args.data, args.model)
    if args.benchmark == "serve":
        from prob_sparse_conformer.evaluation.benchmark.server import time_server

        return time_server(args.data, args.model, args.decoder, args.tests)
    if args.benchmark == "parakeet":
        if find_spec("transformers") is None:
            raise ProbSparseError("bench parakeet needs its peer: pip install transformers")
        from prob_sparse_conformer.evaluation.benchmark.parakeet import time_parakeet

        return time_parakeet(args.data, args.lengths, args.model, args.cache or args.out / "graphs")
    recipe = [find_recipes_root() / "egs/librispeech", "--corpus", args.data, "--preset", "default"]
    stages = [stage.name for stage in Stage if Stage.prepare <= stage <= Stage.pack]
    return processes.time_recipe([*recipe, "--nj", 1, *args.more], stages)
