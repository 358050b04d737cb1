"""A linear layer fused with its activation. Without one, cuBLAS is faster."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from prob_sparse_conformer.kernels.triton.operations import activate, dot, load_columns

HALF_TILE = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 8, "num_stages": 3}
FLOAT_TILE = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 2}


@triton.jit(do_not_specialize=["row_count"])
def linear_kernel(
    x, weight, bias, output, row_count, IN: tl.constexpr, OUT: tl.constexpr,
    ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (OUT + BLOCK_N - 1) // BLOCK_N
    row = (tl.program_id(0) // TILES).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % TILES * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    k = tl.arange(0, BLOCK_K)
    x += tl.minimum(row, row_count - 1) * IN + k[None, :]
    weight += tl.minimum(column, OUT - 1) * IN + k[:, None]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, IN, BLOCK_K):
        left = load_columns(x + start, start + k[None, :], IN, BLOCK_K)
        total = dot(left, load_columns(weight + start, start + k[:, None], IN, BLOCK_K), total)
    if bias is not None:
        total += load_columns(bias + column, column, OUT, BLOCK_N)
    if ACTIVATION == "glu":
        value, gate = tl.split(tl.reshape(total, [BLOCK_M, BLOCK_N // 2, 2]))
        pair = tl.program_id(0) % TILES * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
        mask = (row < row_count) & (pair < OUT // 2)
        tl.store(output + row * (OUT // 2) + pair, tl.fdiv(value, 1 + tl.exp(-gate)), mask)
    else:
        mask = (row < row_count) & (column < OUT)
        tl.store(output + row * OUT + column, activate(total, ACTIVATION), mask)


def interleave_gates(weight: Tensor) -> Tensor:
    """Order a GLU's outputs as value, gate, value, gate, so that one thread holds each pair."""
    return weight.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """`activation(x @ weight.T + bias)`. For `glu`, the weights are from `interleave_gates`."""
    (out_width, in_width), tile = (
        weight.shape,
        FLOAT_TILE if x.dtype == torch.float32 else HALF_TILE,
    )
    output = x.new_empty(*x.shape[:-1], out_width // 2 if activation == "glu" else out_width)
    row_count = x.numel() // in_width
    tile_count = triton.cdiv(row_count, tile["BLOCK_M"]) * triton.cdiv(out_width, tile["BLOCK_N"])
    linear_kernel[(tile_count,)](
        x.contiguous(), weight, bias, output, row_count, in_width, out_width, activation, **tile
    )
    return output
