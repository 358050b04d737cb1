"""Linear layers for inference in fp32 and bf16, on oneDNN where PyTorch has it.

PyTorch sends fp32 linear layers to MKL, which is half as fast on recent AMD processors and cannot
fuse an activation. These are the operators that `torch.compile` emits on a CPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prob_sparse_conformer.common.slicing import compute_tiles, map_tiles, round_up
from prob_sparse_conformer.engine.prepare import InferenceLayer
from prob_sparse_conformer.kernels.cpu.threads import team

# By oneDNN's names.
FUSED_ACTIVATIONS: dict[type, str] = {nn.SiLU: "swish", nn.ReLU: "relu", nn.GELU: "gelu"}
TYPICAL_ROWS = 256
ROW_MULTIPLE = 16
HIDDEN_FRAMES = 512  # in a tile of a feed-forward layer, so that it stays in cache
MAX_PACKED_WEIGHTS = 2_000_000  # packing makes a second copy, which large models cannot afford


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def is_plain_cpu(x: Tensor) -> bool:
    """Whether `x` is fp32 on a CPU, outside any tracing or autocast."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


def is_cpu_inference(module: nn.Module, x: Tensor) -> bool:
    return not (module.training or torch.is_grad_enabled()) and is_plain_cpu(x)


def round_up_rows(rows: int) -> int:
    """oneDNN compiles and keeps a kernel of over half a MiB for each shape, so limit them."""
    return (
        rows
        if rows < ROW_MULTIPLE
        else round_up(rows, max(ROW_MULTIPLE, 2 ** rows.bit_length() // 16))
    )


class Fp32Linear(InferenceLayer):
    """`activation(linear(norm(x)))`, for a `weight` [out, in]. Int8Linear is alike."""

    dtype = torch.float32

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        norm: nn.LayerNorm | None = None,
        activation: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.norm, self.activation, self.fused = norm, activation, None
        self.weight = weight.detach().to(self.dtype).contiguous()
        self.bias = None if bias is None else bias.detach().to(self.dtype)
        if self.has_kernel():
            self.fused = FUSED_ACTIVATIONS.get(type(activation), "none")
            self.activation = activation if self.fused == "none" else None
            if weight.numel() <= MAX_PACKED_WEIGHTS or self.dtype != weight.dtype:
                self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, TYPICAL_ROWS)

    has_kernel = staticmethod(has_onednn)

    def forward(self, x: Tensor) -> Tensor:
        """[..., in] to [..., out], both in fp32."""
        team.stop()
        x = (x if self.norm is None else self.norm.forward(x)).to(self.dtype)
        x = F.linear(x, self.weight, self.bias) if self.fused is None else self._run_onednn(x)
        return x.float() if self.activation is None else self.activation.forward(x.float())

    def forward_fused(self, first: Any, x: Tensor, residual: Tensor, scale: float) -> Tensor:
        """Return `residual + scale * self(first(x))` for `x` [1, T, in]. `first` may be None."""
        if first is None:
            return residual.add(self(x), alpha=scale)
        tiles = compute_tiles(x.size(1), HIDDEN_FRAMES)
        output = map_tiles(lambda tile: self(first(x[:, tile.input_slice])), tiles)
        return residual.add(output, alpha=scale)

    def _run_onednn(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.size(-1))
        count = len(rows)
        if extra := round_up_rows(count) - count:
            rows = F.pad(rows, (0, 0, 0, extra))
        post_op: Any = self.fused, [], "none"  # the last says that GELU is not approximated
        rows = torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, *post_op)
        return rows[:count].view(*x.shape[:-1], rows.size(1))

    def forward_windows(self, windows: Tensor) -> Tensor:
        """A convolution's windows [rows, columns, runs, in / runs] to [rows, columns, out]."""
        return self(windows.flatten(2))


class Bf16Linear(Fp32Linear):
    """Sums, norms and the residual stay in fp32."""

    dtype = torch.bfloat16

    @staticmethod
    def has_kernel() -> bool:
        return has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
