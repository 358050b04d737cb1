"""The batch layout of one forward pass, which all of its attention layers share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from prob_sparse_conformer.attention.chunks import ChunkLayout, compute_chunk_layout
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.attention.positions import PositionStyle
from prob_sparse_conformer.attention.selection import QuerySelector


@dataclass(eq=False)
class AttentionMetadata:
    """Each property is computed on first use, so a backend pays only for those that it reads."""

    lengths: Tensor  # [B]
    frames: int  # T
    options: SparseOptions
    style: PositionStyle
    training: bool = False
    prompt_frames: int = 0  # G leading frames, which attend to and are attended by all frames
    # The active queries, in the backend's own format. A layer that finds None selects them.
    selection: Any = None

    @cached_property
    def is_sparse(self) -> bool:
        """Whether any utterance of the batch can have lazy queries."""
        dense_below = self.options.dense_below
        return self.options.sparse_rate < 1 and (dense_below == 0 or self.frames >= dense_below)

    @property
    def needs_global_prompt(self) -> bool:
        """Whether the prompt needs a rule of its own, as it does unless attention is exact."""
        return self.prompt_frames > 0 and not self.options.is_exact_at(self.frames)

    @cached_property
    def chunks(self) -> ChunkLayout:
        return compute_chunk_layout(self.lengths, self.frames, self.options)

    @cached_property
    def selector(self) -> QuerySelector:
        return QuerySelector(self.chunks, self.frames, self.options, self.training)

    @cached_property
    def valid_mask(self) -> Tensor:
        """[B, T, 1], false at padding."""
        return (self.chunks.arange(self.frames) < self.lengths[:, None])[..., None]

    @cached_property
    def padding_mask(self) -> Tensor:
        """[B, T, 1], true at padding."""
        return (self.chunks.arange(self.frames) >= self.lengths[:, None])[..., None]
