"""Write the configs for ESPnet's trainer, and average its checkpoints."""

import math
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from prob_sparse_conformer.attention.options import PRESETS, SparseOptions, split_options
from prob_sparse_conformer.audio.corpora import sample_evenly
from prob_sparse_conformer.audio.kaldi import read_table, write_table
from prob_sparse_conformer.conversion.files import write_weights
from prob_sparse_conformer.conversion.source import Provenance
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.hub import find_model
from prob_sparse_conformer.models.load import load_model, read_directory
from prob_sparse_conformer.models.registry import get_encoder_spec
from prob_sparse_conformer.models.weights import read_weights
from prob_sparse_conformer.recipes.settings import Conf
from prob_sparse_conformer.recipes.workspace import RecipeError, Workspace
from prob_sparse_conformer.storage.index import compute_checksum
from prob_sparse_conformer.storage.records import write_yaml

# The keys of a saved config that say what the model is, and not how it was trained.
MODEL_PARTS = ("frontend", "normalize", "encoder", "decoder", "model")
MODEL_CONFS = tuple(f"{part}_conf" for part in (*MODEL_PARTS, "ctc", "joint_net"))
MODEL_KEYS = (*MODEL_PARTS, *MODEL_CONFS, "speech_volume_normalize")
CRITERION = ["valid", "loss", "min"]
STATISTICS_CLIPS = 20_000  # millions of frames, which is plenty for a mean and a variance
# The options of release 0.2.0. The digests in experiments' directory names always include them.
FIRST_OPTIONS = (
    *("sparse_rate", "sample_factor", "share_layers", "selection", "lazy"),
    *("near_frames", "pool_frames", "max_context", "dense_below"),
)
FIRST_DENSE_BELOW = 256


class InitialModel:
    """The dense model that `--init` names."""

    def __init__(self, name: str):
        path = find_model(name)
        self.files = read_directory(path)
        if obstacle := self.files.spec.espnet_obstacle:
            raise ModelError(f"--init needs an ESPnet model, and {name} is not one: {obstacle}")
        # ESPnet would leave any missing weights random, so check that the model is complete.
        load_model(str(path), frozen=True)
        config = self.files.config
        self.provenance = Provenance(name, self.files)
        self.conf = {key: config[key] for key in MODEL_KEYS if key in config}
        self.checksum = compute_checksum(self.files.weights_path)

    def save_copy(self, conf: Conf, directory: Path) -> None:
        """Save it as if it had been trained here. `conf` names our copies of its other files."""
        config = {**self.files.config, **conf, "non_linguistic_symbols": None}
        write_yaml(config, directory / "config.yaml")
        write_weights(read_weights(self.files.weights_path), directory / "model.pth")


def serialize_options(options: SparseOptions) -> Conf:
    """Return the options as configs and digests store them, so that an upgrade repeats no work.

    A newer option is omitted at its default, and `exact` keeps its first `dense_below`.
    """
    defaults = asdict(type(options)())
    if options == PRESETS["exact"]:
        options = replace(options, dense_below=FIRST_DENSE_BELOW)
    return {k: v for k, v in asdict(options).items() if k in FIRST_OPTIONS or v != defaults[k]}


def apply_options(conf: Conf, options: SparseOptions) -> Conf:
    encoder_conf = split_options(conf.get("encoder_conf") or {})[1] | serialize_options(options)
    return {**conf, "encoder": get_encoder_spec(conf).name, "encoder_conf": encoder_conf}


def _make_data_arguments(with_text: bool = True) -> Conf:
    conf: Conf = {}
    for name in ("train", "valid"):
        speech = [f"data/{name}/wav.scp", "speech", "sound"]
        text = [f"data/{name}/text", "text", "text"]
        conf[f"{name}_data_path_and_name_and_type"] = [speech, text] if with_text else [speech]
        conf[f"{name}_shape_file"] = [f"data/{name}/speech_shape"]
    return conf


def collect_statistics(workspace: Workspace, model: Conf, directory: Path) -> None:
    """Write the mean and variance of the features to `train/feats_stats.npz`."""
    conf = {**model, **_make_data_arguments(), "normalize": None, "normalize_conf": {}}
    output = workspace.make_relative(directory)
    for name, max_clips in (("train", STATISTICS_CLIPS), ("valid", 1)):
        shapes = list(read_table(workspace.root / f"data/{name}/speech_shape").items())
        write_table(directory / f"{name}.keys", dict(sample_evenly(shapes, max_clips)))
        conf[f"{name}_shape_file"] = [f"{output}/{name}.keys"]
    write_yaml(conf | {"collect_stats": True, "output_dir": output}, directory / "collect.yaml")
    command = ["espnet2.bin.asr_train", "--config", f"{output}/collect.yaml"]
    workspace.run_job(command, directory / "collect.log")


def write_train_config(workspace: Workspace, conf: Conf, directory: Path) -> None:
    managed = {"output_dir": workspace.make_relative(directory), "resume": True}
    managed |= {"best_model_criterion": [CRITERION], **_make_data_arguments("teacher" not in conf)}
    write_yaml({**conf, **managed}, directory / "train.yaml")


def average_checkpoints(training: Path, best_epochs: int, directory: Path) -> None:
    """Average the `best_epochs` with the lowest validation loss, or all if there are fewer."""
    from espnet2.main_funcs.average_nbest_models import average_nbest_models
    from espnet2.torch_utils.safe_torch_load import safe_torch_load
    from espnet2.train.reporter import Reporter

    reporter = Reporter()
    reporter.load_state_dict(safe_torch_load(training / "checkpoint.pth", "cpu")["reporter"])
    best = reporter.sort_epochs_and_values(*CRITERION)[:best_epochs]
    if not all(math.isfinite(loss) for _, loss in best):
        raise RecipeError(f"the training diverged; see {training / 'train.log'}")
    for epoch, _ in best:
        if not (training / f"{epoch}epoch.pth").exists():
            raise RecipeError(
                f"average.best_epochs is {best_epochs}, but {training} has not kept that many; "
                "it keeps train.keep_nbest_models"
            )
    average_nbest_models(training, reporter, [CRITERION], len(best))
    shutil.copyfile(training / "valid.loss.ave.pth", directory / "model.pth")
    shutil.copyfile(training / "config.yaml", directory / "config.yaml")
    print(f"    epochs {', '.join(str(epoch) for epoch, _ in sorted(best))}")
