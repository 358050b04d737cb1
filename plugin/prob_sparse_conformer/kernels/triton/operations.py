"""The arithmetic that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def dot(left, right, total=None):
    """A product on tensor cores. For fp32 operands, three TF32 products keep their precision."""
    if left.dtype == tl.float32:
        result = tl.dot(left, right, total, input_precision="tf32x3")
    else:
        result = tl.dot(left, right, total)
    return result


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = tl.fdiv(x, 1 + tl.exp(-x))
    elif ACTIVATION == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    return x


@triton.jit
def load_columns(pointers, column, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Load, with zeros from `column` WIDTH on. Blocks that tile WIDTH exactly need no mask."""
    return tl.load(pointers) if WIDTH % BLOCK == 0 else tl.load(pointers, column < WIDTH, 0.0)


def pad_width(width: int) -> int:
    """The power of two that a tile takes for `width`. Tensor cores need 16."""
    return max(1 << (width - 1).bit_length(), 16)
