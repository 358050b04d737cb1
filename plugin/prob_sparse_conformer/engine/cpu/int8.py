"""Linear layers for inference in int8, with no calibration.

A Conformer's activations have a few very large channels, which leave plain int8 too coarse for the
rest. So both the input and the weights are first rotated, by random signs and Hadamard blocks. That
spreads each outlier over its block and leaves the product as it was. Every frame and every output
channel then gets its own scale, so no frame's result depends on another.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prob_sparse_conformer.common.memory import allocate_floats, allocate_words
from prob_sparse_conformer.common.slicing import ceil_div, round_up
from prob_sparse_conformer.engine.prepare import InferenceLayer
from prob_sparse_conformer.kernels.cpu import int8 as kernels
from prob_sparse_conformer.kernels.cpu.activations import ELEMENTWISE, GLU, NONE
from prob_sparse_conformer.kernels.cpu.int8 import EPS, FOOTER, HEADER
from prob_sparse_conformer.kernels.cpu.products import BYTE_ROWS, PANEL, get_strip_rows
from prob_sparse_conformer.kernels.cpu.quantization import MAX_BLOCK, MIN_BLOCK
from prob_sparse_conformer.kernels.cpu.vectors import CACHE_LINE, LANES

MAX_TASK_ROWS = 96  # each task reads all of its weights, and its rows should stay in cache
MIN_TASK_ROWS = 24  # with fewer per thread, tasks split the columns instead


class Int8Linear(InferenceLayer):
    """It has the interface of `Fp32Linear`."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        norm: nn.LayerNorm | None = None,
        activation: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.outputs, self.inputs = weight.shape
        bias = weight.new_zeros(len(weight)) if bias is None else bias.reshape(len(weight)).clone()
        fused = GLU if type(activation) is nn.GLU else ELEMENTWISE.get(type(activation), NONE)
        self.activation = activation if fused == NONE else None
        gains = weight_gains = signs = get_random_signs(self.inputs)
        self.padded, eps, shift = len(signs), -1.0, torch.zeros_like(signs)
        if norm is not None:  # its gains are shared evenly between the input and the weights
            eps, shift[: self.inputs] = norm.eps, norm.bias
            gains = F.pad(norm.weight, (0, self.padded - self.inputs))
            weight_gains = signs * gains.abs().sqrt()
            gains = weight_gains * gains.sign()

        # The weight's row for each column of the panels. A gate lies a vector after its value.
        order = torch.arange(round_up(self.outputs, PANEL), dtype=torch.int32, device="cpu")
        self.width = len(order)
        if fused == GLU:
            self.outputs //= 2
            self.width = round_up(self.outputs, LANES)
            values = order[: self.width].view(-1, 1, LANES)
            order = torch.cat([values, values + self.outputs], dim=1).flatten()
        self.panel_count, depth = len(order) // PANEL, self.padded // 4
        self.can_add_residual = activation is None and self.width == self.outputs

        self.packed = allocate_words(
            HEADER + self.padded + len(order) * (get_strip_rows(depth) + FOOTER)
        )
        words = self.packed.numpy()
        block = math.gcd(self.padded, MAX_BLOCK)
        words[:EPS] = self.inputs, self.padded, self.panel_count, fused, block
        words.view("float32")[EPS] = eps
        words.view("float32")[HEADER : HEADER + self.padded] = gains.detach().numpy()
        args = kernels.PackArgs(
            weight=weight.contiguous(),
            bias=bias,
            order=order.clamp(max=len(weight) - 1),
            gains=weight_gains,
            shift=shift,
            layer=self.packed,
            task_count=min(torch.get_num_threads(), self.panel_count),
            row=self.padded + MIN_BLOCK,
            words=PANEL * depth,
            sums=2 * PANEL,
        )
        kernels.pack(args, args.task_count)

    def forward(self, x: Tensor) -> Tensor:
        """[..., in] to [..., out], both in fp32."""
        return self.forward_fused(None, x, None, 1.0)

    def forward_fused(self, first: Any, x: Tensor, residual: Tensor | None, scale: float) -> Tensor:
        """Run both layers and the sum in one launch, if each thread can have its own rows."""
        *shape, inputs = x.shape
        if first is not None and not (
            (first.activation, first.outputs) == (None, self.inputs)
            and math.prod(shape) >= MIN_TASK_ROWS * torch.get_num_threads()
        ):
            return self.forward_fused(None, first(x), residual, scale)
        if residual is not None and not (
            self.can_add_residual
            and scale
            and residual.shape == (*shape, self.width)
            and _is_cpu_float32(residual)
        ):
            return residual.add(self.forward_fused(first, x, None, 1.0), alpha=scale)
        layout = (1, 1, inputs, inputs, 0, 0)
        return self._multiply(x.contiguous(), shape, layout, first, residual, scale)

    def forward_windows(self, windows: Tensor) -> Tensor:
        """A convolution's windows [rows, columns, runs, in / runs] to [rows, columns, out]."""
        x = windows if windows.stride(3) == 1 else windows.contiguous()
        lines, columns, runs, run = x.shape
        line_stride, column_stride, run_stride, _ = x.stride()
        layout = columns, runs, run, line_stride, column_stride, run_stride
        return self._multiply(x, (lines, columns), layout)

    def _multiply(
        self,
        x: Tensor,
        shape: Sequence[int],
        layout: tuple[int, int, int, int, int, int],
        first: "Int8Linear | None" = None,
        residual: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """`layout` has the sizes and strides of `x`, and `shape` its leading dimensions."""
        entry = first or self
        if layout[1] * layout[2] != entry.inputs or not _is_cpu_float32(x):
            raise ValueError(f"expected {entry.inputs} float32 inputs, not {x.dtype} {x.shape}")
        output = allocate_floats(*shape, self.width)
        if rows := math.prod(shape):
            row_tasks, panel_tasks, task_rows = partition_tasks(
                rows, self.panel_count, torch.get_num_threads()
            )
            # The extra line keeps the hidden rows from evicting one another.
            hidden_stride = first.width + CACHE_LINE if first else 0
            padded = max(self.padded, entry.padded)
            args = kernels.MultiplyArgs(
                x,
                *layout,
                rows,
                first and first.packed,
                self.packed,
                None if residual is None else residual.contiguous(),
                0.0 if residual is None else scale,
                output,
                self.width,
                row_tasks,
                panel_tasks,
                hidden_stride,
                hidden=task_rows * hidden_stride,
                row=padded + MIN_BLOCK,
                words=task_rows * (padded // 4 + CACHE_LINE),
                row_scales=task_rows,
                sums=BYTE_ROWS * PANEL,
            )
            kernels.multiply(args, row_tasks * panel_tasks)
        if self.width != self.outputs:
            output = output[..., : self.outputs]
        return output if self.activation is None else self.activation.forward(output)


def _is_cpu_float32(x: Tensor) -> bool:
    return x.dtype is torch.float32 and x.is_cpu


@lru_cache(maxsize=64)
def partition_tasks(rows: int, panels: int, threads: int) -> tuple[int, int, int]:
    """Return the task counts along rows and along panels, and a task's maximum (even) rows."""
    by_rows = max(min(threads, rows // MIN_TASK_ROWS), 1)
    row_tasks = round_up(ceil_div(rows, MAX_TASK_ROWS), by_rows)
    return row_tasks, min(threads // by_rows, panels), 2 * ceil_div(rows, 2 * row_tasks)


@cache
def get_random_signs(channels: int) -> Tensor:
    """Ones of either sign, always the same, and zeros up to a whole block.

    Without them, what all channels have in common would be rotated into one outlier.
    """
    bits = torch.randint(2, (channels,), generator=torch.Generator().manual_seed(0), device="cpu")
    return F.pad(2 * bits.float() - 1, (0, -channels % MIN_BLOCK))
