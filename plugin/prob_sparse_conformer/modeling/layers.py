"""The layers that blocks are made of, with the stock parameter names."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prob_sparse_conformer.attention.backend import AttentionBackend, Projections
from prob_sparse_conformer.common.dropout import apply_dropout
from prob_sparse_conformer.modeling.hooks import can_bypass

FusionGroup = tuple[nn.Module, ...]
# It ends a fusion group whose output goes only to `add_residual`. At the start of the next group,
# it stands for that sum.
RESIDUAL = nn.Identity()
DeferredBranch = Callable[[Tensor, float], Tensor]  # takes the residual and the branch's scale


def apply_mask(x: Tensor, valid_mask: Tensor | None) -> Tensor:
    """Zero the padding of `x` [B, T, D], which a convolution would leak into valid frames."""
    return x if valid_mask is None else x * valid_mask


def add_residual(x: Tensor, branch: Tensor | DeferredBranch, scale: float = 1.0) -> Tensor:
    """Return `x + scale * branch`. A fused group defers its work, so as to include this sum."""
    return x.add(branch, alpha=scale) if isinstance(branch, Tensor) else branch(x, scale)


class FusableModule(nn.Module):
    """A module whose layers `prepare_for_inference` may replace."""

    def get_fusion_groups(self) -> Iterator[FusionGroup]:
        """Yield sequences of layers in which each output goes to the next layer only."""
        return iter(())


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return apply_dropout(x, self.p) if self.training else x


class Pointwise(nn.Conv1d):
    """The stock pointwise convolution's weights, applied to [B, T, D] with no transposes."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size=1)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight[:, :, 0], self.bias)


class FeedForward(FusableModule):
    halo_frames = 0

    def __init__(self, width: int, units: int, activation: nn.Module, dropout_rate: float) -> None:
        super().__init__()
        self.w_1 = nn.Linear(width, units)
        self.w_2 = nn.Linear(units, width)
        self.activation = activation
        self.dropout = Dropout(dropout_rate)

    def forward(self, x: Tensor, valid_mask: Tensor | None = None) -> Tensor:
        return self.w_2(self.dropout(self.activation(self.w_1(x))))

    def get_branch_layers(self) -> FusionGroup:
        return self.w_1, self.activation, self.w_2, RESIDUAL


class ConvolutionalFeedForward(FusableModule):
    """FastSpeech's: a convolution over time, ReLU, and a second convolution or a linear layer."""

    def __init__(
        self, width: int, units: int, kernel: int, dropout_rate: float, *, ends_linear: bool
    ) -> None:
        super().__init__()
        self.ends_linear, radius = ends_linear, kernel // 2
        self.halo_frames = radius if ends_linear else 2 * radius
        self.w_1 = nn.Conv1d(width, units, kernel, padding=radius)
        self.w_2 = (
            nn.Linear(units, width)
            if ends_linear
            else nn.Conv1d(units, width, kernel, padding=radius)
        )
        self.dropout = Dropout(dropout_rate)

    def forward(self, x: Tensor, valid_mask: Tensor | None) -> Tensor:
        x = self.dropout(convolve_over_time(self.w_1, x, valid_mask).relu())
        if self.ends_linear:
            return self.w_2(x.contiguous())
        return convolve_over_time(self.w_2, x, valid_mask)


def convolve_over_time(conv: nn.Module, x: Tensor, valid_mask: Tensor | None) -> Tensor:
    """Apply a `Conv1d` to `x` [B, T, channels]."""
    return conv(apply_mask(x, valid_mask).transpose(1, 2)).transpose(1, 2)


class SelfAttention(FusableModule):
    """The stock projections around a backend's attention. Absolute positions have no parameters."""

    # `prepare_for_inference` sets these three on its copy, whose weights are constant.
    linear_qkv: Any = None
    position_biases: Tensor | None = None
    table_cache: dict[Any, Any] | None = None

    def __init__(
        self,
        width: int,
        heads: int,
        dropout_rate: float,
        layer_index: int,
        *,
        relative: bool,
        qk_norm: bool = False,
    ) -> None:
        super().__init__()
        self.heads, self.dropout_rate, self.layer_index = heads, dropout_rate, layer_index
        self.scale = (width // heads) ** -0.5
        self.linear_q = nn.Linear(width, width)
        self.linear_k = nn.Linear(width, width)
        self.linear_v = nn.Linear(width, width)
        self.linear_out = nn.Linear(width, width)
        self.qk_norm = qk_norm and not relative  # stock relative attention has no such layers
        if self.qk_norm:
            self.q_norm = nn.LayerNorm(width // heads, eps=1e-12)
            self.k_norm = nn.LayerNorm(width // heads, eps=1e-12)
        if relative:
            self.linear_pos = nn.Linear(width, width, bias=False)
            self.pos_bias_u = nn.Parameter(torch.empty(heads, width // heads))
            self.pos_bias_v = nn.Parameter(torch.empty(heads, width // heads))
            nn.init.xavier_uniform_(self.pos_bias_u)
            nn.init.xavier_uniform_(self.pos_bias_v)

    def forward(self, x: Tensor, backend: AttentionBackend) -> Tensor:
        """[B, T, D] to [B, T, D]."""
        projections = self.project(x, backend.prefers_packed_projections and not self.qk_norm)
        if self.qk_norm:
            query, key = (y.unflatten(2, (self.heads, -1)) for y in projections[:2])
            query, key = self.q_norm(query).flatten(2), self.k_norm(key).flatten(2)
            value = projections.value  # autocast narrows this, but not the norms' outputs
            projections = Projections(query.to(value.dtype), key.to(value.dtype), value)
        return self.linear_out(backend.attend(projections, self))

    def project(self, x: Tensor, packed: bool = False) -> Projections:
        """With `packed`, use one matrix product, unless a user has changed one of the layers."""
        if self.linear_qkv is not None:
            qkv = self.linear_qkv(x)
        elif packed and self.can_pack_projections():
            qkv = F.linear(x, *self.pack_projections())
        else:
            return Projections(self.linear_q(x), self.linear_k(x), self.linear_v(x))
        return Projections._make((*qkv.chunk(3, dim=2), qkv))

    def can_pack_projections(self) -> bool:
        layers = self.linear_q, self.linear_k, self.linear_v
        return all(type(x) is nn.Linear and x.bias is not None and can_bypass(x) for x in layers)

    def pack_projections(self) -> tuple[Tensor, Tensor]:
        """Return the weight [3D, D] and bias [3D] of the queries, keys and values together."""
        layers = self.linear_q, self.linear_k, self.linear_v
        return torch.cat([x.weight for x in layers]), torch.cat([x.bias for x in layers])

    def get_dropout_rate(self) -> float:
        return self.dropout_rate if self.training else 0

    def get_position_biases(self) -> Tensor:
        """Return [2, H, d]: the query's bias for its content score, and for its position score."""
        if self.position_biases is not None:
            return self.position_biases
        return torch.stack([self.pos_bias_u, self.pos_bias_v])
