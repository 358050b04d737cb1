"""Make ESPnet load every weight of our models, and load them from a converted directory too."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from espnet2.torch_utils import load_pretrained_model as stock_loading
from torch import nn

from prob_sparse_conformer.common.checks import require
from prob_sparse_conformer.hosts.encoders import require_sparse_encoder
from prob_sparse_conformer.hosts.espnet.features import make_features_linear
from prob_sparse_conformer.hosts.patching import wrap_everywhere
from prob_sparse_conformer.models.registry import get_sparse_prefixes
from prob_sparse_conformer.models.weights import (
    LORA_FACTORS,
    WRAPPER_PREFIXES,
    get_weights_section,
    match_weights,
)
from prob_sparse_conformer.storage.index import read_manifest

# These are checked besides the encoder. Other decoders wrap libraries whose keys vary by release.
CHECKED_HEADS = ("CTC", "JointNetwork", "TransformerDecoder", "TransducerDecoder")


def patch_loaders() -> None:
    wrap_everywhere(stock_loading, "load_pretrained_model", load_init_param)


def load_init_param(
    stock: Callable[..., None],
    init_param: str,
    model: nn.Module,
    ignore_init_mismatch: bool,
    map_location: str = "cpu",
) -> None:
    """Load ESPnet's `PATH:SOURCE:TARGET:EXCLUDES`. Each encoder key that it selects must exist."""
    prefixes = get_sparse_prefixes(model)
    if not prefixes:
        return stock(init_param, model, ignore_init_mismatch, map_location)
    path, source, target, excludes = (*init_param.split(":", 3), "", "", "")[:4]
    submodule = model.get_submodule(target)  # a misspelt target must not pass for a partial load
    source, target = (f"{part}." if part else "" for part in (source, target))
    excluded = tuple(filter(None, excludes.split(",")))
    saved = _read_weights(path, [source] if source else submodule.state_dict(), map_location)
    weights = {target + key[len(source) :]: saved[key] for key in saved if key.startswith(source)}

    def is_requested(key: str) -> bool:
        if ".lora_" in key and key not in weights:  # `use_adapter` adds these, to be learnt
            return False
        return key.startswith(target) and not (source + key[len(target) :]).startswith(excluded)

    advice = "To leave keys out on purpose, name their prefixes: --init_param PATH:::PREFIX,PREFIX"
    matches = match_weights(model, weights, path, prefixes, is_requested, advice)
    # Outside our encoder, ESPnet decides whether a mismatched key is an error.
    others = {k: x for k, x in weights.items() if is_requested(k) and not k.startswith(prefixes)}
    state = model.state_dict()
    if ignore_init_mismatch:
        others = stock_loading.filter_state_dict(state, others)
    model.load_state_dict(state | others | matches)


def _read_weights(path: Any, expected: Iterable[str], map_location: str = "cpu") -> dict[str, Any]:
    """Remove wrappers' prefixes, such as `model.`, unless an `expected` key or prefix has one."""
    # Each release of ESPnet has its own policy on pickled objects.
    load = getattr(stock_loading, "safe_torch_load", torch.load)
    weights = dict(get_weights_section(load(path, map_location=map_location)))
    if any(map(WRAPPER_PREFIXES.search, expected)):
        return weights
    return {WRAPPER_PREFIXES.sub("", key): weight for key, weight in weights.items()}


def build_with_overrides(
    build: Callable[..., Any],
    overrides: Mapping[str, Any],
    task: type,
    config_file: Any = None,
    model_file: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Build from a temporary copy of the config that has `overrides` applied."""
    path = Path(config_file or Path(model_file).parent / "config.yaml").absolute()
    config = yaml.safe_load(path.read_bytes())
    if path.name == "config.yaml" and read_manifest(path.parent):
        _make_paths_absolute(config, path.parent)
    conf = overrides.get("encoder_conf", {})
    require("encoder_conf", conf, isinstance(conf, Mapping), "a dict of options")
    config |= {**overrides, "encoder_conf": {**(config.get("encoder_conf") or {}), **conf}}
    with tempfile.TemporaryDirectory() as directory:
        (edited_path := Path(directory, path.name)).write_text(yaml.safe_dump(config))
        return build(task, edited_path, model_file, *args, **kwargs)


def _make_paths_absolute(config: dict[str, Any], directory: Path) -> None:
    """A converted config's paths are relative to `directory`, not to the working directory."""
    for section, name in (
        (config, "bpemodel"),
        (config, "non_linguistic_symbols"),
        (config["normalize_conf"], "stats_file"),
    ):
        if section.get(name):
            section[name] = str(directory / section[name])


def finalize_model(model: nn.Module, model_file: Any) -> None:
    """Check and complete a model of ours that `build_model_from_file` has just loaded."""
    require_sparse_encoder(model)
    make_features_linear(model)
    if model_file is None:
        return
    heads = [f"{name}." for name, x in model.named_children() if type(x).__name__ in CHECKED_HEADS]
    state = model.state_dict()
    weights = _read_weights(model_file, state)
    # LoRA's factors are saved merged into their layers, so either side may lack them.
    matches = match_weights(
        model,
        weights,
        model_file,
        (*get_sparse_prefixes(model), *heads),
        lambda key: (key in state and key in weights) or not key.endswith(LORA_FACTORS),
    )
    # ESPnet has skipped the keys that have a wrapper's prefix or an old name, and an absent bias.
    model.load_state_dict(matches, strict=False)
