"""The precision of inference on a GPU, and the layers that compute in it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.common.checks import require
from prob_sparse_conformer.engine.prepare import InferenceBackend, set_weights
from prob_sparse_conformer.modeling.layers import FusionGroup


class Request(NamedTuple):
    """The arguments of one call of an encoder."""

    features: Tensor  # [B, frames, F], with any padding
    frames: Tensor  # [B], on the same device
    given_frames: Tensor  # the same where the caller had them, which may be the host
    ctc: Any
    all_blocks: bool


def is_capturing(x: Tensor) -> bool:
    """Whether a graph is being recorded, as by a caller."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def is_gpu_training(module: nn.Module, x: Tensor) -> bool:
    return module.training and torch.is_grad_enabled() and x.is_cuda and not is_capturing(x)


def is_gpu_inference(module: nn.Module, x: Tensor) -> bool:
    return not (module.training or torch.is_grad_enabled() or x.is_cpu)


def has_bf16(device: torch.device) -> bool:
    """Older GPUs emulate it, which is slower than fp32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def resolve_gpu_precision(options: SparseOptions, device: torch.device) -> str:
    allowed = "auto, fp32 or bf16 on a GPU"
    require("precision", options.precision, options.precision != "int8", allowed)
    if options.precision != "auto":
        return options.precision
    return "bf16" if has_bf16(device) and not options.is_exact else "fp32"


@dataclass(frozen=True)
class CudaInferenceBackend(InferenceBackend):
    """Matrix products and convolutions are in `dtype`. Norms and the residual keep their own."""

    dtype: torch.dtype

    @classmethod
    def from_input(cls, x: Tensor, options: SparseOptions) -> "CudaInferenceBackend":
        """A caller's cast of the model, or autocast, takes precedence over `options.precision`."""
        is_bf16 = resolve_gpu_precision(options, x.device) == "bf16"
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            return cls(torch.get_autocast_dtype(x.device.type))
        return cls(torch.bfloat16 if is_bf16 and x.dtype == torch.float32 else x.dtype)

    def autocast(self, x: Tensor) -> AbstractContextManager[object]:
        """For layers that could not be prepared. It casts their weights on every call."""
        is_needed = not x.is_meta and x.dtype != self.dtype
        return torch.autocast(x.device.type, self.dtype) if is_needed else nullcontext()

    def fuse(self, group: FusionGroup) -> nn.Module | None:
        match group:
            case [nn.Linear() | nn.Conv1d() | nn.Conv2d() as layer]:
                bias = None if layer.bias is None else layer.bias.to(self.dtype)
                set_weights(layer, layer.weight.to(self.dtype), bias)
                return CastInput(layer)
            case [nn.LayerNorm(weight=Tensor()) as layer]:
                return CastInput(layer)
        return None


class CastInput(nn.Module):
    """Runs `layer` in the dtype of its weight."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer, self.dtype, self.groups = layer, layer.weight.dtype, getattr(layer, "groups", 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.to(self.dtype))
