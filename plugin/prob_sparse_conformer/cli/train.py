"""Run a recipe: from a corpus to a trained sparse model and a table of error rates."""

import argparse
import io
import os
import sys
from pathlib import Path

from prob_sparse_conformer.attention.options import OPTION_NAMES, PRESETS
from prob_sparse_conformer.cli import add_allow_pipes, make_count_parser, parse_points
from prob_sparse_conformer.cli.model_arguments import parse_setting
from prob_sparse_conformer.common.checks import require_package
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.recipes import Stage
from prob_sparse_conformer.recipes.experiments import EXPERIMENTS, SWEEP_WEIGHTS

OPENSLR = "https://www.openslr.org/resources"
MAX_DEFAULT_JOBS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Stages: " + ", ".join(f"{stage.value} {stage.name}" for stage in Stage)
    add = parser.add_argument
    add("recipe", metavar="RECIPE", type=Path, help="such as egs/aishell; run.sh gives its own")
    add("--exp", metavar="DIR", type=Path, help="the experiment directory (default: exp/RECIPE)")
    add("--stage", metavar="N", type=parse_stage, default=Stage.download, help="the first to run")
    add("--stop-stage", "--stop_stage", metavar="N", type=parse_stage, default=Stage.upload)
    add("--upload", metavar="OWNER/NAME", help="publish the last experiment's model, privately")
    add("--allow-worse", action="store_true", help="upload it even if clearly worse than dense")
    text = "the largest acceptable error increase over dense, in percentage points (default: 0.5)"
    add("--max-loss", metavar="POINTS", type=parse_points, default=0.5, help=text)

    corpus = parser.add_argument_group("corpus")
    add = corpus.add_argument
    add("--corpus", metavar="DIR", type=Path, help="your own data, or a corpus not to download")
    add_allow_pipes(corpus)
    add("--downloads", metavar="DIR", type=Path, help="for the archives (default: EXP/downloads)")
    add("--mirror", metavar="URL", default=OPENSLR, help="default: %(default)s")

    add = parser.add_argument_group("what to train").add_argument
    add("--size", choices=("paper", "small", "tiny"), default="paper", help="default: paper")
    add("--init", metavar="MODEL", help="a dense ESPnet model to use as B0")
    add("--preset", choices=PRESETS, default="paper", help="to fine-tune or sweep (default: paper)")
    add(
        "--experiment",
        metavar="NAME,...",
        type=parse_experiments,
        action="extend",
        help=f"all, or any of {', '.join(EXPERIMENTS)} (default: B0, then the preset's)",
    )
    add(
        "--sweep-weights",
        choices=SWEEP_WEIGHTS,
        default="tuned",
        help="a sweep decodes the fine-tuned model (the default) or B0, or fine-tunes each point",
    )
    for flag, metavar, argument_type, text in (
        ("--set", "OPTION=VALUE", parse_setting, f"a sparse option ({', '.join(OPTION_NAMES)})"),
        (
            "--config",
            "FILE",
            Path,
            "a YAML that overrides the size's, such as conf/recipes/hybrid.yaml",
        ),
        ("--override", "KEY=VALUE", parse_setting, "one key of it, such as train.max_epoch=20"),
    ):
        add(
            flag,
            metavar=metavar,
            type=argument_type,
            action="append",
            default=[],
            help=f"{text}; repeatable",
        )
    add(
        "--decoder",
        choices=("espnet", "ctc", "transducer", "beam"),
        default="espnet",
        help="ESPnet's asr_inference (the default), or one of transcribe's faster searches",
    )

    add = parser.add_argument_group("machines").add_argument
    add(
        "--ngpu",
        metavar="N",
        type=make_count_parser(0),
        help="on each node (default: 1 if there is one)",
    )
    jobs = min(os.cpu_count() or 1, MAX_DEFAULT_JOBS)
    add(
        "--nj",
        metavar="N",
        type=make_count_parser(1),
        default=jobs,
        help="decoding shards (one per core)",
    )
    nodes, rank = os.environ.get("SLURM_STEP_NUM_NODES", "1"), os.environ.get("SLURM_NODEID", "0")
    add(
        "--num-nodes",
        "--num_nodes",
        metavar="N",
        type=make_count_parser(1),
        default=nodes,
        help="as srun's",
    )
    add(
        "--node-rank",
        metavar="N",
        type=make_count_parser(0),
        default=rank,
        help="from 0; as srun's",
    )
    add("--master", metavar="HOST:PORT", default="", help="the rendezvous address, on node 0")


def parse_stage(text: str) -> int:
    """Accept a name or any number: ESPnet's users write `--stage 0` and `--stop-stage 10000`."""
    try:
        return Stage[text] if text in Stage.__members__ else int(text)
    except ValueError:
        names = ", ".join(Stage.__members__)
        raise argparse.ArgumentTypeError(f"must be a number or one of {names}") from None


def parse_experiments(text: str) -> list[str]:
    known = {name.lower(): name for name in EXPERIMENTS}
    names = known if text == "all" else text.lower().replace(",", " ").split()
    if not names or not set(names) <= set(known):
        raise argparse.ArgumentTypeError(f"must be all or any of {', '.join(EXPERIMENTS)}")
    return [known[name] for name in names]


def run(args: argparse.Namespace) -> int:
    stages = [stage for stage in Stage if args.stage <= stage <= args.stop_stage]
    if not args.upload and Stage.upload in stages:
        stages.remove(Stage.upload)
        if not stages:
            raise OptionError(f"stage {Stage.upload:d} needs --upload OWNER/NAME")
    if not stages:
        raise OptionError(f"there is no stage from {args.stage:d} to {args.stop_stage:d}")
    if "TORCHELASTIC_RUN_ID" in os.environ or os.environ.get("SLURM_LOCALID", "0") != "0":
        raise OptionError(
            "the recipe starts torchrun itself: run it once on each node, with --ngpu"
        )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)

    require_package("espnet2", "espnet", "a recipe")
    from prob_sparse_conformer.recipes.launch import launch_recipe

    launch_recipe(args, stages)
    return 0
