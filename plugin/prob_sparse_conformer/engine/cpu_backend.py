"""Which CPU layer replaces each fusion group, in each precision."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.common.memory import raise_mmap_threshold, release_file_pages
from prob_sparse_conformer.engine.cpu.checked import CheckedLayer
from prob_sparse_conformer.engine.cpu.convolution import DenseConvolution, DepthwiseConvolution
from prob_sparse_conformer.engine.cpu.int8 import Int8Linear
from prob_sparse_conformer.engine.cpu.linear import Bf16Linear, Fp32Linear
from prob_sparse_conformer.engine.cpu.norm import LayerNorm
from prob_sparse_conformer.engine.cpu.training import apply_linear
from prob_sparse_conformer.engine.prepare import (
    InferenceBackend,
    InferenceLayer,
    PositionProjection,
)
from prob_sparse_conformer.kernels.cpu import products
from prob_sparse_conformer.kernels.cpu.threads import apply_cpu_quota, team
from prob_sparse_conformer.modeling.layers import RESIDUAL, DeferredBranch, FusionGroup, Pointwise

LINEAR_LAYERS: dict[str, Any] = {"fp32": Fp32Linear, "bf16": Bf16Linear, "int8": Int8Linear}


def resolve_cpu_precision(options: SparseOptions) -> str:
    if options.precision != "auto":
        return options.precision
    return "int8" if products.HAS_FAST_INT8 and not options.is_exact else "fp32"


@dataclass(frozen=True)
class CpuInferenceBackend(InferenceBackend):
    precision: str
    checks_int8: bool = False
    dtype = torch.float32

    def __post_init__(self) -> None:
        raise_mmap_threshold()
        apply_cpu_quota()

    @property
    def needs_probe(self) -> bool:
        """Whether the prepared module must first run on the probe clip, as `CheckedLayer` says."""
        return self.checks_int8 and self.precision == "int8"

    def supports(self, module: nn.Module) -> bool:
        """The kernels must be able to read the weights, and `module` must be safe to tile."""
        statistics = [buffer for buffer in module.buffers() if buffer.is_floating_point()]
        halo_frames = getattr(module, "halo_frames", math.inf)
        return all(_get_radius(layer) <= halo_frames for layer in module.modules()) and all(
            x.is_cpu and x.dtype == torch.float32 for x in (*module.parameters(), *statistics)
        )

    def fuse(self, group: FusionGroup, norm: nn.LayerNorm | None = None) -> nn.Module | None:
        if self.needs_probe and any(isinstance(layer, nn.Linear) for layer in group):
            int8, fp32 = CpuInferenceBackend("int8"), CpuInferenceBackend("fp32")
            return (fused := int8.fuse(group)) and CheckedLayer(fused, partial(fp32.fuse, group))
        create_linear = LINEAR_LAYERS[self.precision]
        match group:
            case [nn.LayerNorm(weight=Tensor(), bias=Tensor()) as leading, _, *_] if norm is None:
                return self.fuse(group[1:], leading)
            case [nn.Linear() | Pointwise(), end] if end is RESIDUAL:
                return ResidualBranch(None, self.fuse(group[:1], norm))
            case [nn.Linear(), activation, nn.Linear() as last, end] if end is RESIDUAL:
                first = self.fuse(group[:2], norm) if _is_activation(activation) else None
                return first and ResidualBranch(first, self.fuse((last,)))
            case [layer] if LayerNorm.supports(layer):
                return LayerNorm(layer)
            case [PositionProjection() as layer]:
                return MappedLinear(layer)
            case [layer, *rest] if not rest or (len(rest) == 1 and _is_activation(rest[0])):
                post_op = rest[0] if rest else None
                if isinstance(layer, nn.Linear | Pointwise):
                    return create_linear(layer.weight.flatten(1), layer.bias, norm, post_op)
                if norm is None and DepthwiseConvolution.supports(layer):
                    return DepthwiseConvolution(layer, post_op)
                if norm is None and DenseConvolution.supports(layer):
                    return DenseConvolution(layer, post_op, create_linear)
        return None


class ResidualBranch(InferenceLayer):
    """One or two linear layers, deferred until `add_residual` so that the sum is fused too."""

    def __init__(self, first: nn.Module | None, last: Any) -> None:
        super().__init__()
        self.first, self.last = first, last
        self.run = partial(last.forward_fused, first)

    def forward(self, x: Tensor) -> DeferredBranch:
        return partial(self.run, x)


class MappedLinear(InferenceLayer):
    """A layer that runs rarely. It stays in fp32, and its weights stay in their file."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        team.stop()
        output = apply_linear(x, self.weight, self.bias)
        release_file_pages(self.weight)
        return output


def _get_radius(layer: nn.Module) -> float:
    """Return the frames on each side that an output frame of `layer` depends on."""
    if isinstance(layer, nn.BatchNorm1d) and layer.running_var is None:
        return math.inf
    return layer.dilation[0] * (layer.kernel_size[0] // 2) if isinstance(layer, nn.Conv1d) else 0


def _is_activation(layer: nn.Module) -> bool:
    return layer is not RESIDUAL and next(layer.parameters(), None) is None
