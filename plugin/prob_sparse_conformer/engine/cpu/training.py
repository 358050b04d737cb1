"""Linear layers that train on oneDNN. They stay plain `nn.Linear`s, which other tools look for."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from prob_sparse_conformer.engine.cpu.linear import has_onednn, is_plain_cpu


def use_onednn_linear(x: Tensor) -> AbstractContextManager[object]:
    """Within it, `F.linear` runs on oneDNN, if that can serve a pass on `x`."""
    return _OneDnnMode() if is_plain_cpu(x) and has_onednn() else nullcontext()


class _OneDnnMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ordinary = func is F.linear and not kwargs and not types
        return apply_linear(*args) if is_ordinary else func(*args, **kwargs or {})


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, on oneDNN where that applies."""
    if is_plain_cpu(x) and has_onednn() and x.dim() > 1 and x.numel() > 0:
        return _OneDnnLinear.apply(x.contiguous(), weight, bias)
    return F.linear(x, weight, bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            apply_linear(grad, weight.T) if needs_x else None,
            apply_linear(rows.T, x.flatten(0, -2).T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )
