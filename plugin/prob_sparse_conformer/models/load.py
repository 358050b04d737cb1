"""Load a model from a directory, a checkpoint or a hub id."""

import importlib
import io
import logging
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from prob_sparse_conformer.attention.options import OPTION_NAMES, PRESETS, SparseOptions
from prob_sparse_conformer.common.checks import require_choice, require_known, require_package
from prob_sparse_conformer.common.devices import choose_device, parse_device
from prob_sparse_conformer.engine.weight_cache import take_ownership
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.directory import Index, ModelDirectory, find_first_match
from prob_sparse_conformer.models.hub import find_model
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.probes import attach_probe
from prob_sparse_conformer.models.registry import ENCODER_SPECS, MODEL_SPECS
from prob_sparse_conformer.models.weights import DEEPSPEED_WEIGHTS, fill_network, read_weights
from prob_sparse_conformer.storage.index import CONFIG, WEIGHTS, read_manifest
from prob_sparse_conformer.storage.records import read_mapping

CONFIGS = (CONFIG, f"exp/asr_train*/{CONFIG}", f"exp/*/{CONFIG}")  # a recipe's root will do too
GPU_BYTES_PER_WEIGHT = 6  # in fp32, and a copy in bf16
GPU_BATCH_BYTES = 2**30


def load_model(
    name: str,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "cpu",
    *,
    frozen: bool = False,
) -> Model:
    """Load a directory, checkpoint or hub id onto our encoder, in eval mode.

    The sparse options are the model's own, or else the preset's, with `settings` on top. With
    `frozen`, the caller never changes a weight, layer or hook, so inference does not check them.
    """
    target = parse_device("cpu" if device == "auto" else device)
    directory = read_directory(find_model(name))
    builder = import_builder(directory, name)
    try:
        stored = directory.options
        model: Model = builder.build_model(directory)
    except ModuleNotFoundError as error:
        raise directory.make_package_error("this model", error) from error
    except (ModelError, ImportError):
        raise
    except Exception as error:  # each part has its own exception type for a bad setting or file
        raise directory.make_error(error) from error
    model.encoder.options = choose_options(stored, preset, settings or {})
    if device == "auto" and model.encoder.options.precision != "int8":  # which only a CPU has
        weight_count = sum(weight.numel() for weight in model.network.parameters())
        target = choose_device(GPU_BYTES_PER_WEIGHT * weight_count + GPU_BATCH_BYTES)
    weights = read_weights(directory.weights_path)
    fill_network(model.network, weights, directory.weights_path)
    model.head_weights = {k: x for k, x in weights.items() if not k.startswith("encoder.")}
    del weights  # or `take_ownership` would double the peak memory
    model.network.eval().requires_grad_(False)
    model.encoder.is_frozen = frozen
    attach_probe(model)
    if not frozen and target.type == "cpu":
        take_ownership(model.network)
    return model.to(target)


def read_directory(path: Path) -> ModelDirectory:
    """Read a model's config and find its weights. `path` is a directory, or a checkpoint in one."""
    root, weights = (path, None) if path.is_dir() else (path.parent, path)
    if path.name == DEEPSPEED_WEIGHTS and not (root / CONFIG).is_file():
        root = root.absolute().parent.parent
    weights = None if path.suffix == ".yaml" else weights
    readers = [import_quietly(f"{__package__}.{spec.reader}") for spec in MODEL_SPECS.values()]
    index: Index
    if manifest := read_manifest(root):  # any file that it does not list may be stale
        index = root / CONFIG, root / WEIGHTS[manifest.toolkit]
    else:
        index = next(filter(None, (reader.read_index(root) for reader in readers)), None)
    config_path, listed_weights = index or (find_first_match(root, CONFIGS, CONFIG), None)
    config = read_mapping(config_path)
    reader = next(reader for reader in readers if reader.matches_config(config_path, config))
    directory = reader.read_directory(root, config_path, config, weights or listed_weights)
    if not directory.weights_path.is_file():
        raise ModelError(f"the model's weights, {directory.weights_path}, are missing")
    directory.get_choice("encoder", [name for spec in ENCODER_SPECS for name in spec.all_names])
    return directory


def import_builder(directory: ModelDirectory, name: str) -> ModuleType:
    if package := directory.spec.package:
        require_package(package, directory.toolkit, f"the model {name}")
    return import_quietly(f"{__package__}.{directory.spec.builder}")


def choose_options(
    stored: SparseOptions, preset: str | None, settings: Mapping[str, Any]
) -> SparseOptions:
    require_known(settings, OPTION_NAMES)
    if preset is not None:
        require_choice("preset", preset, PRESETS)
    return replace(stored if preset is None else PRESETS[preset], **settings)


def import_quietly(name: str) -> ModuleType:
    """Importing FunASR prints advice that does not apply here, and turns on everyone's logging."""
    level = logging.root.level
    with redirect_stdout(io.StringIO()):
        module = importlib.import_module(name)
    logging.root.setLevel(level)
    return module
