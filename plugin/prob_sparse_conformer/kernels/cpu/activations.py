"""The activations that a kernel can apply before it stores its output."""

from torch import nn

from prob_sparse_conformer.kernels.cpu.vectors import (
    Vector,
    absolute,
    exp,
    jit,
    maximum,
    multiply_add,
    splat,
)

NONE, SWISH, RELU, GELU, GLU = range(5)
ELEMENTWISE: dict[type, int] = {nn.SiLU: SWISH, nn.ReLU: RELU, nn.GELU: GELU}
# Abramowitz and Stegun's formula 7.1.26, for erfc(x / sqrt(2)) / 2, from the highest power down.
TAIL_SCALE = 0.3275911 / 2**0.5
TAIL_SERIES = tuple(
    a / 2 for a in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
)


@jit
def apply_gate(x: Vector, gate: Vector) -> Vector:
    """`x * sigmoid(gate)`."""
    return x / (splat(1) + exp(splat(0) - gate))


@jit
def gelu(x: Vector) -> Vector:
    """`x` times the normal distribution's mass below it, which is found to one in ten million."""
    size = absolute(x)
    t, series = splat(1) / multiply_add(size, splat(TAIL_SCALE), splat(1)), splat(0)
    for coefficient in TAIL_SERIES:
        series = multiply_add(series, t, splat(coefficient))
    return maximum(splat(0), x) - size * t * series * exp(x * x * splat(-0.5))


@jit
def activate(x: Vector, activation: int) -> Vector:
    if activation == SWISH:
        return apply_gate(x, x)
    if activation == GELU:
        return gelu(x)
    return maximum(splat(0), x) if activation == RELU else x
