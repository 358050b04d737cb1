"""Make FunASR load every weight of our models. FunASR itself skips any missing key."""

import inspect
import sys
from collections.abc import Callable, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from funasr.train_utils import load_pretrained_model as stock_loading
from torch import nn

from prob_sparse_conformer.hosts.patching import wrap, wrap_everywhere
from prob_sparse_conformer.modeling.checkpoint import to_legacy_key
from prob_sparse_conformer.models.registry import get_sparse_prefixes
from prob_sparse_conformer.models.weights import get_weights_section, match_weights, read_checkpoint

TRAINERS = ("funasr.train_utils.trainer", "funasr.train_utils.trainer_ds")


def patch_loaders() -> None:
    wrap_everywhere(stock_loading, "load_pretrained_model", load_init_param)
    for name in TRAINERS:
        if name in sys.modules:  # FunASR has imported each one whose dependencies are installed
            wrap(sys.modules[name].Trainer, "resume_checkpoint")(resume_checkpoint)


def load_init_param(
    stock: Callable[..., None], path: str, model: nn.Module, *args: Any, **kwargs: Any
) -> None:
    prefixes = get_sparse_prefixes(model)
    if not prefixes:
        return stock(path, model, *args, **kwargs)
    call = inspect.signature(stock).bind(path, model, *args, **kwargs)
    bucket = call.arguments.get("oss_bucket")
    scope_map = parse_names(call.arguments.get("scope_map"))
    excluded = tuple(parse_names(call.arguments.get("excludes")))
    file = None if bucket is None else BytesIO(bucket.get_object(path).read())
    weights = read_checkpoint(path, file)
    saved_keys = map_saved_keys(list(weights), scope_map)
    weights = match_weights(
        model,
        {name: weights[key] for name, key in saved_keys.items()},
        path,
        prefixes,
        is_requested=lambda key: not key.startswith(excluded),
        advice="To leave keys out on purpose, name their prefixes: excludes=PREFIX,PREFIX",
    )
    if "" in prefixes:  # every key is matched, and FunASR's loader would make two more copies
        state = model.state_dict()
        for key in list(weights):  # each is freed as soon as it is copied
            state[key].copy_(weights.pop(key))
        return None
    for name, key in saved_keys.items():
        if to_legacy_key(name) != name:  # FunASR looks for the model's own names only
            scope_map += [key, to_legacy_key(name)]
    call.arguments["scope_map"] = scope_map
    return stock(*call.args, **call.kwargs)


def parse_names(names: str | Sequence[str] | None) -> list[str]:
    return names.split(",") if isinstance(names, str) else list(names or ())


def map_saved_keys(saved_keys: list[str], scope_map: list[str]) -> dict[str, str]:
    """For each name that a model might have, the checkpoint's key that FunASR would read.

    `scope_map` alternates saved prefixes with the model's, and a later pair overrides an earlier.
    """
    prefixes = ["" if prefix.lower() == "none" else prefix for prefix in scope_map]
    pairs = [("", ""), *zip(prefixes[::2], prefixes[1::2], strict=True), ("module.", "")]
    return {
        target + key[len(source) :]: key
        for source, target in pairs
        for key in saved_keys
        if key.startswith(source)
    }


def resume_checkpoint(
    stock: Callable[..., None], trainer: Any, model: Any = None, *args: Any, **kwargs: Any
) -> None:
    unwrapped_model = getattr(model, "module", model)
    prefixes = trainer.resume and get_sparse_prefixes(unwrapped_model)
    if prefixes and (path := Path(trainer.output_dir, "model.pt")).is_file():
        weights = get_weights_section(torch.load(path, map_location="cpu"))
        weights = {key.removeprefix("module."): value for key, value in weights.items()}
        excluded = tuple(parse_names(getattr(trainer, "excludes", None)))
        match_weights(
            unwrapped_model, weights, path, prefixes, lambda key: not key.startswith(excluded)
        )
    return stock(trainer, model, *args, **kwargs)
