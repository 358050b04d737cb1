"""The config sections and files that both toolkits' formats share."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.registry import has_layer_type

STATISTICS = "feats_stats.npz"


def make_encoder_sections(model: Model) -> dict[str, Any]:
    """Every sparse option is explicit, so that a change of defaults cannot change the model."""
    conf = model.directory.get_section("encoder_conf") | asdict(model.encoder.options)
    if has_layer_type(conf):
        conf = model.directory.encoder_spec.with_stock_attention(conf)
    return {"encoder": model.directory.encoder_spec.name, "encoder_conf": conf}


def read_symbols(model: Model, path: str) -> list[str]:
    """Keep only the lines that are tokens, since a config may name any private file."""
    return [line for line in model.directory.read_pieces(path) if line in model.vocabulary.pieces]


def write_statistics(model: Model, directory: Path) -> str:
    """Write `GlobalMVN`'s file from the checkpoint's buffers, which override it at load time."""
    normalize = model.network["normalize"]
    mean, std = (normalize.get_buffer(name).double().numpy() for name in ("mean", "std"))
    np.savez(directory / STATISTICS, count=1, sum=mean, sum_square=mean**2 + std**2)
    return STATISTICS


def write_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(dict(weights), file)
        except RuntimeError as error:  # torch hides a full disk's OSError behind one of its own
            raise error.__context__ or error from None
