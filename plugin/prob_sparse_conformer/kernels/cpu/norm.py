"""Layer normalisation."""

import math
from typing import NamedTuple

from prob_sparse_conformer.kernels.cpu.launch import Kernel
from prob_sparse_conformer.kernels.cpu.vectors import (
    LANES,
    Floats,
    jit,
    load,
    multiply_add,
    reduce_sum,
    splat,
    store,
)


@jit
def compute_mean_and_gain(x: Floats, count: int, eps: float) -> tuple[float, float]:
    """What a layer norm subtracts from `x`, and what it then multiplies by."""
    sums, squares, whole = splat(0), splat(0), count // LANES * LANES
    for i in range(0, count, LANES):
        sums = sums + load(x + i)
    mean = reduce_sum(sums) / count
    for i in range(0, whole, LANES):
        centred = load(x + i) - splat(mean)
        squares = multiply_add(centred, centred, squares)
    squared = reduce_sum(squares)
    for i in range(whole, count):
        squared += (x[i] - mean) ** 2
    return mean, 1 / math.sqrt(squared / count + eps)


class KernelArgs(NamedTuple):
    x: Floats  # [rows, width]
    rows: int
    width: int  # a multiple of LANES
    task_rows: int
    weight: Floats  # [width]
    bias: Floats
    eps: float
    output: Floats  # [rows, width]


@Kernel
def normalize(args: KernelArgs, task_index: int) -> None:
    start = task_index * args.task_rows
    for row in range(start, min(start + args.task_rows, args.rows)):
        x, output = args.x + row * args.width, args.output + row * args.width
        mean, gain = compute_mean_and_gain(x, args.width, args.eps)
        for i in range(0, args.width, LANES):
            scaled = (load(x + i) - splat(mean)) * splat(gain)
            store(output + i, multiply_add(scaled, load(args.weight + i), load(args.bias + i)))
