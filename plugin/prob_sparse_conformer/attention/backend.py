"""The interface between an attention layer and the code that computes its attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from prob_sparse_conformer.attention.heads import Heads, split_heads
from prob_sparse_conformer.attention.metadata import AttentionMetadata
from prob_sparse_conformer.attention.positions import RelativePositions


class Projections(NamedTuple):
    query: Tensor  # [B, T, D]
    key: Tensor  # [B, T, D]
    value: Tensor  # [B, T, D]
    packed: Tensor | None = None  # [B, T, 3D], if the three are views of one tensor


class AttentionLayer(Protocol):
    """What a backend reads of a layer. Under absolute positions it has no `pos` parameters."""

    layer_index: int  # seeds random selection
    heads: int
    scale: float
    pos_bias_u: Any  # [H, d]
    pos_bias_v: Any  # [H, d]
    linear_pos: Any
    table_cache: dict[Any, Any] | None  # None unless the weights are constant

    def get_dropout_rate(self) -> float: ...

    def get_position_biases(self) -> Tensor: ...


class AttentionBackend(ABC):
    """Computes what `reference` defines. An instance serves the layers of one forward pass."""

    prefers_packed_projections: ClassVar[bool] = False
    has_padding: ClassVar[bool] = True  # False if its frames need no mask, as in one utterance
    supports_global_prompt: ClassVar[bool] = False

    def __init__(self, metadata: AttentionMetadata) -> None:
        self.metadata, self.options = metadata, metadata.options
        if metadata.needs_global_prompt and not self.supports_global_prompt:
            raise NotImplementedError(f"{type(self).__name__} needs exact attention for a prompt")

    @abstractmethod
    def attend(self, projections: Projections, layer: AttentionLayer) -> Tensor:
        """Return the output [B, T, D], with the heads concatenated."""

    def get_max_distance(self) -> int:
        """Return S, an exclusive bound on the distances that `attend` reads from a table."""
        return self.metadata.chunks.size + self.metadata.chunks.halo_frames

    def get_frame_indices(self) -> Tensor:
        """Return [T]: each frame's index in its utterance."""
        return torch.arange(self.metadata.frames, device=self.metadata.lengths.device)

    @cached_property
    def positions(self) -> RelativePositions | None:
        metadata, max_length = self.metadata, self.options.legacy_frames
        if metadata.style.kind == "absolute":
            return None
        lengths = metadata.lengths if max_length is None else metadata.lengths.clamp(max=max_length)
        half = self.get_max_distance()
        return RelativePositions(metadata.style, half, lengths, metadata.training)

    def prepare_heads(
        self, projections: Projections, layer: AttentionLayer
    ) -> tuple[Heads, Tensor | None]:
        """Return the layer's heads, and its position table [B or 1, H, 2S, e]."""
        query, key, value = (split_heads(x, layer.heads) for x in projections[:3])
        if (positions := self.positions) is None:
            return Heads(query * layer.scale, key, value, None), None
        content_query, position_query = (
            (query + bias[:, None].to(query.dtype)) * layer.scale
            for bias in (layer.pos_bias_u, layer.pos_bias_v)
        )
        heads = Heads(content_query, key, value, positions.widen_query(position_query))
        return heads, positions.compute_table(layer).contiguous()


BackendFactory = Callable[[AttentionMetadata], AttentionBackend]
