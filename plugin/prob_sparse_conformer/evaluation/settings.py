"""The settings to compare, as recognizers that share one model."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prob_sparse_conformer.attention.options import OPTION_NAMES, PRESETS, SparseOptions
from prob_sparse_conformer.audio import Sound
from prob_sparse_conformer.common.checks import require_known
from prob_sparse_conformer.decoding.options import DEFAULT_OPTIONS, DecodingOptions
from prob_sparse_conformer.engine.encoder import resolve_precision
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.modeling.stack import Stack
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.pipeline.recognizer import Recognizer

DENSE, STOCK = "dense", "stock"
MAX_SETTINGS = 64
UNBOUNDED_FRAMES = 10**9  # a count of frames at which every approximation applies

Sweep = Mapping[str, Sequence[Any]]  # the values to try, by option


def expand_sweep(encoder: Stack, sweep: Sweep) -> dict[str, SparseOptions]:
    """Return exact attention, then `encoder.options` with each combination in `sweep`."""
    require_known(sweep, OPTION_NAMES)
    settings = {DENSE: PRESETS["exact"]}
    for values in product(*sweep.values()):
        changes = dict(zip(sweep, values, strict=True))
        labels = (f"{name}={'null' if value is None else value}" for name, value in changes.items())
        settings[" ".join(labels) or "sparse"] = replace(encoder.options, **changes)
        if len(settings) > 1 + MAX_SETTINGS:
            raise OptionError(f"a sweep may have at most {MAX_SETTINGS} settings")
    return {name: encoder.resolve_options(options) for name, options in settings.items()}


def find_approximations(options: SparseOptions, frames: Sequence[int]) -> dict[str, np.ndarray]:
    """Return each approximation that `options` enable, with the utterances that it changes.

    "sparse" stands for lazy queries and "bounded" for a bounded context. Each value has a flag
    for every one of `frames`, which are the lengths of utterances.
    """
    return {
        method: np.array([applies(options, count) for count in frames], bool)
        for method, applies in (("sparse", _is_sparse), ("bounded", _is_bounded))
        if applies(options, UNBOUNDED_FRAMES)
    }


def _is_sparse(options: SparseOptions, frames: int) -> bool:
    key_count = min(frames, options.legacy_frames or frames)
    chunk = min(frames, options.chunk_frames) if options.max_context else frames
    # A pooled query is exact until some pool lies beyond its near ones, or if a pool is one frame.
    near = (options.near_pools + 1) * options.pool_frames
    is_approximate = options.lazy == "value" or (options.pool_frames > 1 and key_count > near)
    return is_approximate and options.get_quota(chunk) < chunk and frames >= options.dense_below


def _is_bounded(options: SparseOptions, frames: int) -> bool:
    return frames > (options.legacy_frames or frames)


def build_recognizers(
    model: Model,
    decoder: str,
    settings: Mapping[str, SparseOptions],
    decoding: DecodingOptions = DEFAULT_OPTIONS,
) -> dict[str, Recognizer]:
    """An encoder keeps its weights packed for one precision, so each precision gets its own."""
    models: dict[str, Model] = {}
    recognizers, device = {}, next(model.encoder.parameters()).device
    for name, options in settings.items():
        if (precision := resolve_precision(device, options)) not in models:
            models[precision] = replace(model, encoder=copy_sharing_weights(model.encoder))
        precision_model = models[precision]
        encode = partial(_encode_with, options, precision_model)
        recognizers[name] = replace(precision_model.recognizer(decoder, decoding), encoder=encode)
    return recognizers


def copy_sharing_weights(module: nn.Module) -> Any:
    """Return a copy of `module` that shares its weights, until it is cast or moved."""
    shared = {id(weight): nn.Parameter(weight.detach()) for weight in module.parameters()}
    return copy.deepcopy(module, shared)


def create_frame_counter(model: Model, recognizer: Recognizer) -> Callable[[Sound], int]:
    """Return a function that counts the encoder frames in a recording's longest segment.

    The duration does not give it, since silence is dropped and a beam search splits at pauses.
    """

    def count(sound: Sound) -> int:
        longest = max(recognizer.segment(sound).waveforms, key=len, default=sound.samples[:0])
        frames = torch.tensor(len(recognizer.features(torch.from_numpy(longest))))
        return max(0, int(model.encoder.embed.output_length(frames)))

    return count


def _encode_with(
    options: SparseOptions, model: Model, features: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    model.encoder.options = options
    return model.encode(features, lengths)
