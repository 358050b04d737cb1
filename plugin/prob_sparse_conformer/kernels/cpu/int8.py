"""The kernels of `Int8Linear`: `pack` quantises the weights, and `multiply` runs the layer."""

from typing import NamedTuple

from prob_sparse_conformer.kernels.cpu.activations import GLU, activate, apply_gate
from prob_sparse_conformer.kernels.cpu.launch import FloatScratch, IntScratch, Kernel
from prob_sparse_conformer.kernels.cpu.norm import compute_mean_and_gain
from prob_sparse_conformer.kernels.cpu.products import (
    BYTE_COLUMNS,
    BYTE_ROWS,
    PANEL,
    ZERO_POINT,
    get_strip_rows,
    multiply_bytes,
    write_offsets,
)
from prob_sparse_conformer.kernels.cpu.quantization import quantize, rotate
from prob_sparse_conformer.kernels.cpu.vectors import (
    CACHE_LINE,
    LANES,
    Floats,
    Ints,
    as_floats,
    jit,
    load,
    load_difference,
    load_first,
    multiply_add,
    prefetch,
    reduce_sum,
    splat,
    store,
    transpose,
)

# A packed layer is one run of words: a header, the gains [padded], and then the panels.
INPUTS, PADDED, PANEL_COUNT, ACTIVATION, BLOCK, EPS = range(6)
HEADER = CACHE_LINE
# A panel is its strips, and then [FOOTER, PANEL]: each column's scale, its bias, and its sum on a
# row of zeros, whose bytes equal the zero point.
SCALES, BIAS, ZERO_SUMS, FOOTER = range(4)


@jit
def gather_row(x: Floats, runs: int, run: int, run_stride: int, padded: int, row: Floats) -> Floats:
    """`runs` runs of `x` one after another, then zeros. They are copied to `row` if need be."""
    if run == padded:
        return x
    for index in range(runs):
        for i in range(0, run, LANES):
            store(row + (index * run + i), load_first(x + (index * run_stride + i), run - i))
    store(row + runs * run, splat(0))
    store(row + (runs * run + LANES), splat(0))
    return row


@jit
def get_panel(layer: Ints, index: int) -> Ints:
    panel_rows = get_strip_rows(layer[PADDED] // 4) + FOOTER
    return layer + (HEADER + layer[PADDED] + index * panel_rows * PANEL)


class PackArgs(NamedTuple):
    weight: Floats  # [out, inputs]
    bias: Floats  # [out]
    order: Ints  # the weight's row for each column of the panels
    gains: Floats  # [padded], of the weight
    shift: Floats  # [padded], which is added to every input
    layer: Ints  # with its header written
    task_count: int
    row: FloatScratch
    words: IntScratch  # [PANEL, padded / 4]
    sums: IntScratch  # [2, PANEL]


@Kernel
def pack(args: PackArgs, task_index: int) -> None:
    """A task is a range of panels, since interleaved writes would fault each page per thread."""
    for index in range(*split_range(args.layer[PANEL_COUNT], task_index, args.task_count)):
        pack_panel(args, index)


@jit
def pack_panel(args: PackArgs, index: int) -> None:
    inputs, padded, panel = args.layer[INPUTS], args.layer[PADDED], get_panel(args.layer, index)
    depth, block = padded // 4, args.layer[BLOCK]
    strip_rows = get_strip_rows(depth)
    footer = as_floats(panel + strip_rows * PANEL)
    for column in range(PANEL):
        output, shifted = args.order[index * PANEL + column], splat(0)
        x = gather_row(args.weight + output * inputs, 1, inputs, 0, padded, args.row)
        for i in range(0, padded, LANES):
            shifted = multiply_add(load(x + i), load(args.shift + i), shifted)
        rotate(x, 0.0, args.gains, padded, block, args.row)
        scale = quantize(args.row, padded, True, args.words + column * depth)
        footer[SCALES * PANEL + column] = scale / block  # each side's rotation grew it by the root
        footer[BIAS * PANEL + column] = args.bias[output] + reduce_sum(shifted)
    for column in range(0, PANEL, BYTE_COLUMNS):
        words, strip = as_floats(args.words + column * depth), panel + column * strip_rows
        transpose(words, depth, BYTE_COLUMNS, depth, as_floats(strip), BYTE_COLUMNS)
        write_offsets(strip, depth)
    for i in range(depth):
        args.words[i] = ZERO_POINT * 0x01010101
    multiply_bytes(args.words, 0, 1, panel, args.sums, depth, panel, 0)
    for column in range(PANEL):
        panel[(strip_rows + ZERO_SUMS) * PANEL + column] = args.sums[column]


class MultiplyArgs(NamedTuple):
    """`residual + scale * last(first(x))`. Both `first` and `residual` may be missing."""

    x: Floats  # [lines, columns, runs, run]; a row is one column of one line
    columns: int
    runs: int
    run: int
    line_stride: int
    column_stride: int
    run_stride: int
    rows: int
    first: Ints
    last: Ints
    residual: Floats  # [rows, width]
    scale: float  # 0 for no `residual`
    output: Floats  # [rows, width]
    width: int
    row_tasks: int
    panel_tasks: int  # 1 if there is a `first`
    hidden_stride: int  # 0 for no `first`
    hidden: FloatScratch  # [rows per task, hidden_stride]
    row: FloatScratch
    words: IntScratch  # [rows per task, padded / 4 + CACHE_LINE]
    row_scales: FloatScratch
    sums: IntScratch  # [BYTE_ROWS, PANEL]


@Kernel
def multiply(args: MultiplyArgs, task_index: int) -> None:
    row_task, panel_task = divmod(task_index, args.panel_tasks)
    start, stop = split_range((args.rows + 1) // 2, row_task, args.row_tasks)
    start, rows = 2 * start, min(2 * stop, args.rows) - 2 * start
    layer = args.first if args.hidden_stride else args.last
    for row in range(rows):
        line, column = divmod(start + row, args.columns)
        x = args.x + (line * args.line_stride + column * args.column_stride)
        x = gather_row(x, args.runs, args.run, args.run_stride, layer[PADDED], args.row)
        quantize_row(args, layer, x, row)
    if args.hidden_stride:
        panels = split_range(layer[PANEL_COUNT], 0, 1)
        multiply_rows(
            args, layer, rows, panels, args.hidden, args.hidden_stride, args.residual, 0.0
        )
        layer = args.last
        for row in range(rows):
            x = args.hidden + row * args.hidden_stride
            quantize_row(
                args, layer, gather_row(x, 1, layer[INPUTS], 0, layer[PADDED], args.row), row
            )
    panels = split_range(layer[PANEL_COUNT], panel_task, args.panel_tasks)
    output, residual = args.output + start * args.width, args.residual + start * args.width
    multiply_rows(args, layer, rows, panels, output, args.width, residual, args.scale)


@jit
def split_range(count: int, task_index: int, task_count: int) -> tuple[int, int]:
    return count * task_index // task_count, count * (task_index + 1) // task_count


@jit
def quantize_row(args: MultiplyArgs, layer: Ints, x: Floats, row: int) -> None:
    padded, eps = layer[PADDED], as_floats(layer)[EPS]  # of a norm, or negative for none
    mean, gain = compute_mean_and_gain(x, layer[INPUTS], eps) if eps >= 0 else (0.0, 1.0)
    rotate(x, mean, as_floats(layer + HEADER), padded, layer[BLOCK], args.row)
    words = args.words + row * (padded // 4 + CACHE_LINE)
    args.row_scales[row] = gain * quantize(args.row, padded, False, words)


@jit
def multiply_rows(
    args: MultiplyArgs,
    layer: Ints,
    rows: int,
    panels: tuple[int, int],
    output: Floats,
    stride: int,
    residual: Floats,
    scale: float,
) -> None:
    """Take the quantised rows through a range of `panels`, and then through the activation."""
    depth, activation = layer[PADDED] // 4, layer[ACTIVATION]
    strip_rows, words_stride = get_strip_rows(depth), depth + CACHE_LINE
    # Prefetch the next panel. The last is followed in memory by the layer that was packed next.
    tile_steps = depth * (PANEL // BYTE_COLUMNS)
    hop = (strip_rows + FOOTER) * PANEL // (tile_steps * max(rows // BYTE_ROWS, 1)) + 1
    for index in range(*panels):
        panel, upcoming = get_panel(layer, index), get_panel(layer, index + 1)
        zeros = panel + (strip_rows + ZERO_SUMS) * PANEL
        footer = as_floats(panel + strip_rows * PANEL)
        scales, bias = footer + SCALES * PANEL, footer + BIAS * PANEL
        for tile in range(0, rows, BYTE_ROWS):
            count = min(BYTE_ROWS, rows - tile)
            for row in range(tile, tile + count if scale else 0):
                prefetch(residual + (row * stride + index * PANEL), PANEL)
            words = args.words + tile * words_stride
            multiply_bytes(words, words_stride, count, panel, args.sums, depth, upcoming, hop)
            upcoming = upcoming + hop * tile_steps
            left_scales, right_scales = load(scales), load(scales + LANES)
            left_bias, right_bias = load(bias), load(bias + LANES)
            for row in range(tile, tile + count):
                sums, row_scale = args.sums + (row - tile) * PANEL, splat(args.row_scales[row])
                left = load_difference(sums, zeros) * row_scale
                right = load_difference(sums + LANES, zeros + LANES) * row_scale
                left = multiply_add(left, left_scales, left_bias)
                right = multiply_add(right, right_scales, right_bias)
                if activation == GLU:
                    store(output + (row * stride + index * LANES), apply_gate(left, right))
                    continue
                i = row * stride + index * PANEL
                left, right = activate(left, activation), activate(right, activation)
                if scale:
                    left = multiply_add(left, splat(scale), load(residual + i))
                    right = multiply_add(right, splat(scale), load(residual + (i + LANES)))
                store(output + i, left)
                store(output + (i + LANES), right)
