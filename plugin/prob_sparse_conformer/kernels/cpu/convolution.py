"""A depthwise convolution with channels last. A convolution over time alone is one row."""

from typing import NamedTuple

from prob_sparse_conformer.kernels.cpu.activations import activate
from prob_sparse_conformer.kernels.cpu.launch import Kernel
from prob_sparse_conformer.kernels.cpu.vectors import (
    LANES,
    Floats,
    Vector,
    jit,
    load,
    load_first,
    multiply_add,
    splat,
    store,
)

TILE = 4  # output columns that are computed together, and so share each weight


class KernelArgs(NamedTuple):
    x: Floats  # [rows, columns, channels]; a single channel is broadcast
    channels: int
    rows: int
    columns: int
    row_stride: int  # of `x`, in elements
    column_stride: int
    output: Floats  # [out_rows, out_columns, width]
    out_columns: int
    tile_count: int
    task_tiles: int
    weight: Floats  # [width / LANES, kernel_rows, kernel_columns, LANES]
    bias: Floats  # [width]
    width: int  # the output's channels, rounded up to whole vectors
    kernel_rows: int
    kernel_columns: int
    row_hop: int  # the convolution's stride
    column_hop: int
    row_padding: int
    column_padding: int
    activation: int


@jit
def load_channels(args: KernelArgs, line: Floats, column: int, channel: int) -> Vector:
    """Return a vector of input channels, or zeros if `column` is padding."""
    count = args.channels - channel if 0 <= column < args.columns else 0
    return load_first(line + (column * args.column_stride + channel), count)


@jit
def load_input(args: KernelArgs, line: Floats, column: int, channel: int) -> Vector:
    """As `load_channels`, but a single input channel is broadcast."""
    if args.channels > 1:
        return load_channels(args, line, column, channel)
    return splat(line[column * args.column_stride]) if 0 <= column < args.columns else splat(0)


@Kernel
def convolve(args: KernelArgs, task_index: int) -> None:
    hop, taps, first_tile = args.column_hop, args.kernel_columns, task_index * args.task_tiles
    for tile in range(first_tile, min(first_tile + args.task_tiles, args.tile_count)):
        row, column = divmod(tile * TILE, (args.out_columns + TILE - 1) // TILE * TILE)
        top, left = row * args.row_hop - args.row_padding, column * hop - args.column_padding
        for channel in range(0, args.width, LANES):
            y0 = y1 = y2 = y3 = load(args.bias + channel)
            for kernel_row in range(max(-top, 0), min(args.kernel_rows, args.rows - top)):
                line = args.x + (top + kernel_row) * args.row_stride
                weights = args.weight + (channel * args.kernel_rows + kernel_row * LANES) * taps
                if hop == 1 and args.channels > 1:  # a tap's inputs are the last tap's, shifted
                    x0 = load_channels(args, line, left, channel)
                    x1 = load_channels(args, line, left + 1, channel)
                    x2 = load_channels(args, line, left + 2, channel)
                    for tap in range(taps):
                        weight = load(weights + tap * LANES)
                        x3 = load_channels(args, line, left + tap + 3, channel)
                        y0, y1 = multiply_add(x0, weight, y0), multiply_add(x1, weight, y1)
                        y2, y3 = multiply_add(x2, weight, y2), multiply_add(x3, weight, y3)
                        x0, x1, x2 = x1, x2, x3
                    continue
                for i in range(left, left + taps):
                    weight = load(weights + (i - left) * LANES)
                    y0 = multiply_add(load_input(args, line, i, channel), weight, y0)
                    y1 = multiply_add(load_input(args, line, i + hop, channel), weight, y1)
                    y2 = multiply_add(load_input(args, line, i + 2 * hop, channel), weight, y2)
                    y3 = multiply_add(load_input(args, line, i + 3 * hop, channel), weight, y3)
            output = args.output + ((row * args.out_columns + column) * args.width + channel)
            store(output, activate(y0, args.activation))
            if column + 1 < args.out_columns:
                store(output + args.width, activate(y1, args.activation))
            if column + 2 < args.out_columns:
                store(output + 2 * args.width, activate(y2, args.activation))
            if column + 3 < args.out_columns:
                store(output + 3 * args.width, activate(y3, args.activation))
