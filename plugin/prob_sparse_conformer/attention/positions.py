"""Relative positions, as one table over the distance from query to key."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_sinusoids(position: Tensor, width: int) -> Tensor:
    """The Transformer's encoding [..., width] of each `position`, rounded as the toolkits do."""
    steps = torch.arange(0, width, 2, dtype=torch.float32, device=position.device)
    angle = position[..., None].float() * torch.exp(steps * -(math.log(10000.0) / width))
    return torch.stack([angle.sin(), angle.cos()], dim=-1).flatten(-2)


@dataclass(frozen=True)
class PositionStyle:
    """How a model encodes position."""

    kind: str  # "latest", "legacy" or "absolute"
    width: int
    dropout_rate: float = 0.0
    legacy_origin: int = 5000  # legacy positions count back from here
    zero_triu: bool = False  # whether keys to the right of a query have no position term

    def encode(self, position: Tensor) -> Tensor:
        """The input [..., width] of `linear_pos`, which has no bias, so that zeros give zeros."""
        encodings = compute_sinusoids(position, self.width)
        return encodings * (position >= 0)[..., None] if self.zero_triu else encodings


@dataclass
class RelativePositions:
    """What one forward pass needs to make each layer's table [B or 1, H, 2S, e].

    Row `S - 1 + j - i` of a table, times `widen_query(q)[i]`, is the term of query i and key j.
    Legacy's shift reads the next query's row for keys to the right. So its position queries are
    `[q[i], q[i + 1]]`, its table is zero in the half that does not apply, and nothing that uses
    the table has to know.
    """

    style: PositionStyle
    half: int  # S
    lengths: Tensor  # [B], the length that legacy positions count from
    training: bool
    encodings: Tensor | None = None  # the input [rows, D] of `linear_pos`, with its dropout
    _rows: Tensor | None = None  # of legacy tables, for every head

    def project(self, layer: Any) -> Tensor:
        """Return [rows, H, d]: the layer's `linear_pos` of the encodings."""
        if self.encodings is None:
            self.encodings = F.dropout(self._sinusoids, self.style.dropout_rate, self.training)
        self.encodings = self.encodings.to(layer.pos_bias_u.dtype)
        return layer.linear_pos(self.encodings).unflatten(1, (layer.heads, -1))

    def compute_table(self, layer: Any) -> Tensor:
        """Return the projected encodings, arranged by distance."""
        projected, heads = self.project(layer), layer.heads
        if self.style.kind == "latest":
            return projected.transpose(0, 1)[None]
        if self._rows is None:
            head = torch.arange(heads, device=projected.device)[:, None, None]
            self._rows = self._compute_legacy_rows()[:, None] * heads + head  # [B, H, 2S, 2]
        return take_rows(projected, self._rows).flatten(3)

    def widen_query(self, query: Tensor) -> Tensor:
        """Position queries [B, H, T, e] from `query` [B, H, T, d], which has `pos_bias_v` in it."""
        if self.style.kind == "latest":
            return query
        return torch.cat([query, torch.cat([query[:, :, 1:], query[:, :, :1]], dim=2)], dim=3)

    def widen_query_prefix(self, query: Tensor, frames: int) -> Tensor:
        """The first `frames` of `widen_query`, with one copy fewer. `query` must have more."""
        if self.style.kind == "latest":
            return query[:, :, :frames]
        return query[:, :, : frames + 1].unfold(2, 2, 1).mT.flatten(3)

    @property
    def origin(self) -> Any:
        """One more than the position that a legacy table's first row encodes."""
        # Under `torch.compile`, PyTorch 2.11 cannot trace `sym_max` of two plain integers.
        get_max = max if isinstance(self.half, int) else torch.sym_max
        return get_max(self.style.legacy_origin, self.half)

    @cached_property
    def _sinusoids(self) -> Tensor:
        is_latest = self.style.kind == "latest"
        top, rows = (self.half, 2 * self.half) if is_latest else (self.origin, self.half)
        position = torch.arange(top - 1, top - 1 - rows, -1, device=self.lengths.device)
        encodings = self.style.encode(position)
        return encodings if is_latest else F.pad(encodings, (0, 0, 0, 1))  # the zero row

    def _compute_legacy_rows(self) -> Tensor:
        """The row [B, 2S, 2] for this query and for the next; row S is the zero row."""
        distance = torch.arange(1 - self.half, 1 + self.half, device=self.lengths.device)
        lengths = self.lengths[:, None]
        first = self.origin - lengths.clamp(min=self.style.legacy_origin)
        rows = torch.stack([first + lengths - 1, first - 2], dim=2) + distance[:, None]
        is_zero = torch.stack([distance > 0, distance < 2], dim=1)
        return torch.maximum(rows, is_zero.long() * self.half).clamp(max=self.half)


def narrow_table(table: Tensor, lowest: int, count: int) -> Tensor:
    """The `count` rows of `table` [B, H, 2S, e] from distance `lowest` up."""
    return table.narrow(2, table.size(2) // 2 - 1 + lowest, count)


def relative_shift(scores: Tensor) -> Tensor:
    """Scores by distance [..., n, n + w] as scores by key [..., n, w]: a view, with no copy.

    Row i moves left by `n - 1 - i`.
    """
    rows, columns = scores.shape[-2:]
    flat = scores.flatten(-2).narrow(-1, rows - 1, rows * (columns - 1))
    return flat.unflatten(-1, (rows, columns - 1))[..., : columns - rows]


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Whole rows [*rows.shape, d] of `x` [..., d], counted through all its leading axes."""
    return x.flatten(0, -2).index_select(0, rows.flatten()).unflatten(0, rows.shape)
