"""A depthwise convolution over time on packed rows, fused with its activation."""

import triton
import triton.language as tl
from torch import Tensor

from prob_sparse_conformer.kernels.triton.layout import Layout
from prob_sparse_conformer.kernels.triton.operations import activate, load_columns

ROWS, BLOCK = 32, 64


@triton.jit(do_not_specialize=["row_count"])
def depthwise_kernel(
    x, weight, bias, row_frames, row_lengths, output, row_count, WIDTH: tl.constexpr,
    KERNEL: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    frame = tl.load(row_frames + row, row < row_count, 0)
    length = tl.load(row_lengths + row, row < row_count, 0)
    offset, total = row.to(tl.int64) * WIDTH + column, tl.zeros([ROWS, BLOCK], tl.float32)
    if bias is not None:
        total += load_columns(bias + column, column, WIDTH, BLOCK)
    for tap in tl.static_range(KERNEL):
        shift = tap - KERNEL // 2
        mask = (frame + shift >= 0) & (frame + shift < length)
        if WIDTH % BLOCK != 0:
            mask = mask & (column < WIDTH)
        values = tl.load(x + offset + shift * WIDTH, mask, 0.0).to(tl.float32)
        total += values * load_columns(weight + tap * WIDTH + column, column, WIDTH, BLOCK)
    tl.store(output + offset, activate(total, ACTIVATION), (row < row_count) & (column < WIDTH))


def convolve_depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, layout: Layout
) -> Tensor:
    """Convolve each utterance of `x` [1, rows, C] with `weight` [kernel, C], padded with zeros."""
    (_, row_count, width), output = x.shape, x.new_empty(x.shape)
    depthwise_kernel[triton.cdiv(row_count, ROWS), triton.cdiv(width, BLOCK)](
        x.contiguous(), weight, bias, layout.row_frames, layout.row_lengths, output,
        row_count, width, weight.size(0), activation, ROWS, BLOCK,
    )  # fmt: skip
    return output
