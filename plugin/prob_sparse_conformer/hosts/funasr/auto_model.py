"""Check what `AutoModel` builds from a config that names us. FunASR itself accepts anything."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from funasr.register import tables
from funasr.train_utils import load_pretrained_model as stock_loading
from torch import nn

from prob_sparse_conformer.attention.options import OPTION_NAMES
from prob_sparse_conformer.errors import ModelError, OptionError
from prob_sparse_conformer.hosts.encoders import require_sparse_encoder
from prob_sparse_conformer.hosts.patching import make_unsupported_error
from prob_sparse_conformer.models.funasr.directory import require_supported_model
from prob_sparse_conformer.models.registry import ENCODER_SPECS, MODEL_NAME, get_layer_type_keys
from prob_sparse_conformer.storage.index import read_manifest
from prob_sparse_conformer.storage.records import read_mapping

BATCH_SIZE = 32  # for converted models, instead of FunASR's 1: it is faster and changes no text


def check_config(config: Mapping[str, Any]) -> None:
    """Reject missing files and settings that would be ignored, before anything is built."""
    if "model_path" in config:
        read_manifest(Path(config["model_path"]))
    path = Path(config.get("model_path", ""), "config.yaml")
    # AutoModel reads no config from a directory of FunASR 0.x.
    is_unread = "model_path" in config and "frontend" not in config and path.is_file()
    require_supported_model(read_mapping(path) if is_unread else config, path)
    for conf in (config, config.get("model_conf") or {}):
        if misplaced := get_layer_type_keys(conf) + [name for name in OPTION_NAMES if name in conf]:
            raise OptionError(
                f"the model itself would ignore {', '.join(misplaced)}; move that into encoder_conf"
            )
    encoder = tables.encoder_classes.get(config.get("encoder"))
    is_builtin = isinstance(encoder, type) and encoder.__module__.startswith("funasr.")
    specs = [spec for spec in ENCODER_SPECS if spec.layer_type_key]
    supported = [tables.encoder_classes.get(spec.stock_class) for spec in specs]
    if is_builtin and encoder not in supported:
        raise make_unsupported_error(config["encoder"])


def require_weights_in_directory(request: Mapping[str, Any]) -> None:
    directory = Path(str(request.get("model")))
    if (directory / "config.yaml").is_file() and not (directory / "model.pt").exists():
        raise ModelError(f"{directory} has no weights: it needs model.pt") from None


def finalize_model(model: nn.Module, config: dict[str, Any], request: Mapping[str, Any]) -> None:
    """`request` holds the keywords of `build_model`, and `config` the settings that it resolved."""
    require_sparse_encoder(model)
    require_weights(request, config)
    model.eval()  # as newer FunASR does; 1.2 leaves dropout on until the first `generate`
    if trained_weights := find_trained_weights(request, config):
        stock_loading.load_pretrained_model(str(trained_weights), model)
        config["init_param"] = str(trained_weights)
    if config.get("model") == MODEL_NAME:
        config["batch_size"] = request.get("batch_size", BATCH_SIZE)


def require_weights(request: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """FunASR ignores a checkpoint that it cannot find, and runs with other or random weights."""
    for path in (request.get("init_param"), config.get("init_param")):
        if path is not None and not Path(path).exists():
            raise ModelError(f"init_param {path} does not exist")
    if "model_path" in config and config.get("init_param") is None and "init_param" not in request:
        raise ModelError(
            f"{config['model_path']} has no weights: it needs the file, usually model.pt, "
            "that its configuration.json names as init_param"
        )


def find_trained_weights(request: Mapping[str, Any], config: Mapping[str, Any]) -> Path | None:
    """The model.pt of a fine-tuning run, where FunASR has loaded the run's starting point instead.

    The trainer saves its own `init_param` in config.yaml, and FunASR prefers that to model.pt.
    """
    is_saved_run = "model_conf" not in request and "train_data_set_list" in config
    if not is_saved_run or "init_param" in request:
        return None
    directory = Path(config["model_path"])
    is_external = not Path(config["init_param"]).parent.samefile(directory)
    return directory / "model.pt" if is_external and (directory / "model.pt").exists() else None
