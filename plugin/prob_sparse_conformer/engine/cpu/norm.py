"""A layer norm for inference, on the threads that the other kernels hold."""

from typing import Any

import torch
from torch import Tensor, nn

from prob_sparse_conformer.common.memory import allocate_floats
from prob_sparse_conformer.common.slicing import ceil_div
from prob_sparse_conformer.engine.prepare import InferenceLayer
from prob_sparse_conformer.kernels.cpu import norm as kernel
from prob_sparse_conformer.kernels.cpu.vectors import LANES


class LayerNorm(InferenceLayer):
    @staticmethod
    def supports(norm: Any) -> bool:
        is_affine = isinstance(norm, nn.LayerNorm) and norm.bias is not None
        return is_affine and norm.bias.dim() == 1 and len(norm.bias) % LANES == 0

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.width = len(norm.bias)
        self.constants = norm.weight.contiguous(), norm.bias.contiguous(), norm.eps

    def forward(self, x: Tensor) -> Tensor:
        """[..., width] to the same shape."""
        if x.size(-1) != self.width or x.dtype != torch.float32 or not x.is_cpu:
            raise ValueError(f"expected {self.width} float32 channels, not {x.dtype} {x.shape}")
        output, rows = allocate_floats(*x.shape), x.numel() // self.width
        task_count = torch.get_num_threads()
        shape = rows, self.width, ceil_div(rows, task_count)
        args = kernel.KernelArgs._make((x.contiguous(), *shape, *self.constants, output))
        kernel.normalize(args, task_count)
        return output
