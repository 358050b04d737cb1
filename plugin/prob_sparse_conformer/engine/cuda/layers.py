"""The Triton layers that replace each fusion group, on packed rows [1, rows, D]."""

from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prob_sparse_conformer.engine.prepare import InferenceBackend, InferenceLayer, Passthrough
from prob_sparse_conformer.kernels.triton.convolution import convolve_depthwise
from prob_sparse_conformer.kernels.triton.layout import Layout
from prob_sparse_conformer.kernels.triton.linear import apply_linear, interleave_gates
from prob_sparse_conformer.kernels.triton.norm import NormWeights, add_norm
from prob_sparse_conformer.modeling.layers import RESIDUAL, DeferredBranch, FusionGroup, Pointwise

ELEMENTWISE = {nn.SiLU: "silu", nn.ReLU: "relu", nn.GELU: "gelu"}  # those that kernels compute

current_layout: ContextVar[Layout] = ContextVar("current_layout")  # of the forward pass


class TritonInferenceBackend(InferenceBackend):
    """Builds the blocks of one encoder, in order: it links each residual sum to the next norm."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.last_branch: ResidualBranch | None = None

    def supports(self, module: nn.Module) -> bool:
        """Whether no layer would read across the boundary between two utterances."""
        return all(map(_is_packable, module.modules()))

    def fuse(self, group: FusionGroup, norm: "Norm | None" = None) -> nn.Module | None:
        match group:
            case [nn.LayerNorm(weight=Tensor(), bias=Tensor()) as layer]:
                return Norm(layer)
            case [nn.LayerNorm(weight=Tensor(), bias=Tensor()) as layer, *rest] if norm is None:
                norm = Norm(layer, self.dtype)
                if self.last_branch is not None:
                    self.last_branch.next_norm, self.last_branch = norm, None
                return self.fuse(tuple(rest), norm)
            case [first, nn.LayerNorm(weight=Tensor(), bias=Tensor()) as layer] if (
                first is RESIDUAL and self.last_branch is not None
            ):
                self.last_branch.final_norm = Norm(layer).weights
                return Passthrough()
            case [*first, nn.Linear() | Pointwise() as layer, end] if end is RESIDUAL:
                widen = self.fuse(tuple(first), norm) if first else norm or Passthrough()
                self.last_branch = (
                    ResidualBranch(widen, Linear(layer, self.dtype)) if widen else None
                )
                return self.last_branch
            case [layer, *rest] if len(rest) <= 1 and not any(map(_has_weights, rest)):
                activation = rest[0] if rest else None
                if isinstance(layer, nn.Linear | Pointwise):
                    return Linear(layer, self.dtype, activation, norm)
                if isinstance(layer, nn.Conv1d) and norm is None:
                    return DepthwiseConvolution(layer, activation)
        return None


def _is_packable(layer: nn.Module) -> bool:
    if isinstance(layer, nn.BatchNorm1d):
        return layer.running_var is not None
    if isinstance(layer, Pointwise) or not isinstance(layer, nn.Conv1d):
        return not isinstance(layer, nn.Conv2d)
    is_depthwise = layer.groups == layer.in_channels == layer.out_channels
    is_centered = layer.padding == ((layer.kernel_size[0] - 1) / 2,)
    settings = layer.stride, layer.dilation, layer.padding_mode
    return is_depthwise and is_centered and settings == ((1,), (1,), "zeros")


def _has_weights(layer: nn.Module) -> bool:
    return next(layer.parameters(), None) is not None


class Norm(InferenceLayer):
    """A layer norm with output in `dtype`, or in its input's. A residual sum may precompute it."""

    def __init__(self, layer: nn.LayerNorm, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weights, self.dtype = NormWeights(layer.weight, layer.bias, float(layer.eps)), dtype
        self.precomputed: list[Any] = []  # an input and its output, until the next call

    def forward(self, x: Tensor) -> Any:
        source, output = self.precomputed or (None, None)
        self.precomputed.clear()
        return output if source is x else add_norm(x, self.weights, self.dtype or x.dtype)[1]


class Linear(InferenceLayer):
    """An optional norm, a linear layer in `dtype`, and an optional activation."""

    def __init__(
        self, layer: Any, dtype: torch.dtype, activation: Any = None, norm: Norm | None = None
    ) -> None:
        super().__init__()
        is_glu = type(activation) is nn.GLU and activation.dim == -1
        self.fused_activation = "glu" if is_glu else ELEMENTWISE.get(type(activation))
        self.norm, self.activation = norm or Passthrough(), activation or Passthrough()
        reorder = interleave_gates if is_glu else torch.detach
        self.weight, self.bias = (
            None if x is None else reorder(x.detach()).to(dtype).contiguous()
            for x in (layer.weight.flatten(1), layer.bias)
        )

    def forward(self, x: Tensor) -> Tensor:
        assert self.weight is not None
        x = self.norm(x).to(self.weight.dtype)
        if self.fused_activation:
            return apply_linear(x, self.weight, self.bias, self.fused_activation)
        return self.activation(F.linear(x, self.weight, self.bias))


class ResidualBranch(InferenceLayer):
    """A branch whose sum shares one kernel with the block's final norm and the next group's."""

    def __init__(self, first: nn.Module, last: Linear) -> None:
        super().__init__()
        self.first, self.last = first, last
        self.final_norm: NormWeights | None = None
        self.next_norm: Norm | None = None

    def forward(self, x: Tensor) -> DeferredBranch:
        return partial(self._add, self.last(self.first(x)))

    def _add(self, branch: Tensor, x: Tensor, scale: float) -> Tensor:
        norm = self.next_norm
        weights = norm.weights if norm else NormWeights()
        residual, output = add_norm(x, weights, branch.dtype, branch, scale, self.final_norm)
        if norm:
            norm.precomputed[:] = residual, output
        return residual


class DepthwiseConvolution(InferenceLayer):
    """Takes and returns [1, C, rows], as views of tensors whose channels come last."""

    def __init__(self, layer: nn.Conv1d, activation: Any = None) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight[:, 0].T.float().contiguous(), layer.bias
        self.fused_activation = ELEMENTWISE.get(type(activation))
        self.activation = Passthrough() if self.fused_activation else activation or Passthrough()

    def forward(self, x: Tensor) -> Tensor:
        settings = self.weight, self.bias, self.fused_activation, current_layout.get()
        return self.activation(convolve_depthwise(x.transpose(1, 2), *settings)).transpose(1, 2)
