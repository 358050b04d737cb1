"""Validate the arguments of `prob-sparse train`, and run the pipeline that they describe."""

import argparse
import signal
from importlib import import_module
from pathlib import Path

import torch

from prob_sparse_conformer.common.checks import require_choice, require_known, require_package
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.recipes import Stage, experiments
from prob_sparse_conformer.recipes.experiments import DENSE, DENSE_SYSTEM, System
from prob_sparse_conformer.recipes.nodes import TRAINER, Cluster
from prob_sparse_conformer.recipes.pipeline import Pipeline
from prob_sparse_conformer.recipes.settings import Conf, Settings, read_config, read_settings
from prob_sparse_conformer.recipes.workspace import Workspace


def launch_recipe(args: argparse.Namespace, stages: list[Stage]) -> None:
    ngpu = int(torch.cuda.is_available()) if args.ngpu is None else args.ngpu
    workspace = Workspace(args.exp or Path("exp", args.recipe.resolve().name), args.stage)
    cluster = Cluster(workspace, ngpu, args.num_nodes, args.node_rank, args.master)
    if {Stage.train, Stage.finetune} & set(stages) and ngpu > torch.cuda.device_count():
        raise OptionError(f"--ngpu is {ngpu}, but torch sees {torch.cuda.device_count()}")
    # A scheduler's SIGTERM must reach the trainer too, as Ctrl-C does.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if cluster.node_rank:
            cluster.follow_leader()
        else:
            _build_pipeline(args, cluster).run_stages(stages)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _build_pipeline(args: argparse.Namespace, cluster: Cluster) -> Pipeline:
    if args.init:
        _check_init(args, cluster.workspace.root / "models")
    settings = read_settings(args.recipe, args.size, args.config, args.override)
    _check_espnet_options(settings, shipped=read_settings(args.recipe, args.size))
    names = args.experiment or ["B0", experiments.FINE_TUNED[args.preset]]
    if args.upload:
        _check_upload(args.upload, names)
    if not (args.corpus or settings.source.archives) and args.stage <= Stage.prepare:
        raise OptionError("this recipe has nothing to download; give --corpus DIR")
    systems = experiments.choose_systems(
        names, args.preset, dict(args.set), settings.sweeps, args.sweep_weights
    )
    pipeline = Pipeline(args, settings, add_baseline(systems, bool(args.init)), cluster)
    _check_decoder(args.decoder, pipeline.data.architecture)
    return pipeline


def add_baseline(systems: list[System], has_initial: bool) -> list[System]:
    """Compare the packed models with B0, if that needs no more training."""
    packed = [system for system in systems if not system.swept_option]
    is_free = has_initial or DENSE in experiments.list_trainings(systems)
    is_missing = packed and DENSE_SYSTEM not in packed
    return [DENSE_SYSTEM, *systems] if is_missing and is_free else systems


def _check_init(args: argparse.Namespace, packed_directory: Path) -> None:
    conflicts = ["--override" for path, _ in args.override if path.startswith("model.")]
    conflicts += [path for path in args.config if "model" in read_config(path)]
    if conflicts:
        raise OptionError(f"--init determines the model, so {conflicts[0]} cannot change it")
    if Path(args.init).expanduser().resolve().is_relative_to(packed_directory):
        raise OptionError(f"packing may replace {args.init}; copy it out, or give another --exp")


def _check_espnet_options(settings: Settings, shipped: Settings) -> None:
    """Refuse unknown keys early. ESPnet imports slowly, so keys of `shipped` are not looked up."""

    def get_options(source: Settings) -> dict[str, Conf]:
        training = source.model | source.train | source.finetune | source.teach
        return {TRAINER: training, "espnet2.bin.asr_inference": source.decode}

    known = get_options(shipped)
    for command, conf in get_options(settings).items():
        if added := [name for name in conf if name not in known[command]]:
            parser = import_module(command).get_parser()
            require_known(added, [action.dest for action in parser._actions])


def _check_decoder(decoder: str, model: Conf) -> None:
    ctc_weight = (model.get("model_conf") or {}).get("ctc_weight", 0.5)
    decoder_type = model.get("decoder")
    supported = {
        "espnet": True,
        "ctc": ctc_weight > 0,
        "transducer": decoder_type == "transducer",
        "beam": decoder_type == "transducer"
        or (decoder_type == "transformer" and 0 < ctc_weight < 1),
    }
    require_choice("--decoder, for this model,", decoder, [x for x in supported if supported[x]])


def _check_upload(hub_id: str, experiment_names: list[str]) -> None:
    """Check the name and the account at the start, rather than after days of training."""
    if set(experiment_names) <= set(experiments.SWEEPS):
        raise OptionError("a sweep packs no model to --upload; name another experiment too")
    require_package("modelscope_hub", "funasr", "--upload")

    from prob_sparse_conformer.conversion import publish, upload

    publish.parse_modelscope_id(hub_id)
    upload.find_account()
