"""Layer norm, fused with the residual sum before it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from prob_sparse_conformer.kernels.triton.operations import pad_width


class NormWeights(NamedTuple):
    weight: Tensor | None = None  # [D], or None for no norm
    bias: Tensor | None = None
    eps: float = 0.0


@triton.jit
def layer_norm(x, weight, bias, eps, WIDTH: tl.constexpr):
    column = tl.arange(0, x.shape[1])[None, :]
    mask = column < WIDTH
    centered = tl.where(mask, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) / WIDTH + eps)[:, None]
    gain, shift = tl.load(weight + column, mask, 0.0), tl.load(bias + column, mask, 0.0)
    return centered * inverse_std * gain + shift


@triton.jit(do_not_specialize=["row_count"])
def add_norm_kernel(
    inputs, branch, residual, output, final_weight, final_bias, final_eps, weight, bias, eps,
    scale, row_count, row_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    offset, mask = row * WIDTH + column, (row < row_count) & (column < WIDTH)
    x = tl.load(inputs + row * row_stride + column, mask, 0.0).to(tl.float32)
    if branch is not None:
        x += scale * tl.load(branch + offset, mask, 0.0).to(tl.float32)
        if final_weight is not None:
            x = layer_norm(x, final_weight, final_bias, final_eps, WIDTH)
        tl.store(residual + offset, x, mask)
    if weight is not None:
        tl.store(output + offset, layer_norm(x, weight, bias, eps, WIDTH), mask)


def add_norm(
    x: Tensor,
    norm: NormWeights,
    dtype: torch.dtype,
    branch: Tensor | None = None,
    scale: float = 1.0,
    final_norm: NormWeights | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return `final_norm(x + scale * branch)` [..., D], and its `norm` in `dtype`."""
    width = x.size(-1)
    rows, block = x.reshape(-1, width), pad_width(width)
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    residual = x if branch is None else x.new_empty(x.shape)
    output = None if norm.weight is None else x.new_empty(x.shape, dtype=dtype)
    block_rows = max(1024 // block, 1)
    add_norm_kernel[(triton.cdiv(rows.size(0), block_rows),)](
        rows, branch, residual, output, *(final_norm or NormWeights()), *norm,
        float(scale), rows.size(0), rows.stride(0), width, block, block_rows,
    )  # fmt: skip
    return residual, output
