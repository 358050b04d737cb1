"""Matrix products a tile at a time, with the tile's sums held in registers.

A word is four bytes: one float, or four int8 values that follow one another along the depth. Both
products add `a[row, k]` times `b[k, column]` over k, in words, so they share one loop. Strides
are in words. Rows and columns are rounded up to whole tiles, so every buffer
must have room for that.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba import config
from numba.core import cgutils, codegen
from numba.np.numpy_support import numpy_version

from prob_sparse_conformer.kernels.cpu.vectors import (
    CACHE_LINE,
    FLOAT,
    INT,
    Builder,
    Floats,
    Ints,
    Value,
    emit_broadcast,
    emit_call,
    emit_load,
    emit_store,
    floats,
    index,
    instruction,
    ints,
    jit,
    multiply_add,
    prefetch_line,
    void,
)


def _detect_features() -> set[str]:
    """Return the features of Numba's target. On Arm, LLVM leaves out the one that NumPy finds."""
    listed = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    features = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    core = "_core" if numpy_version >= (2, 0) else "core"
    has_sdot = import_module(f"numpy.{core}._multiarray_umath").__cpu_features__.get("ASIMDDP")
    return features | {"dotprod"} if has_sdot and config.CPU_NAME is None else features


FEATURES = _detect_features()
HAS_AVX512 = "avx512bw" in FEATURES
PANEL = 64  # the columns of `b` in an int8 product
GROUP_WORDS = 8  # along the depth, whose products `PairTile` adds in 16 bits


class Matrix:
    """Emits the addresses of a matrix's words."""

    def __init__(self, builder: Builder, pointer: Value, stride: Value) -> None:
        self.builder, self.pointer, self.stride = builder, pointer, stride

    def get_address(self, row: Any, column: Any) -> Value:
        row, column = (self.stride.type(x) if isinstance(x, int) else x for x in (row, column))
        offset = self.builder.add(self.builder.mul(row, self.stride), column)
        return self.builder.gep(self.pointer, [offset])

    def load_row(self, row: Any, tile: "Tile") -> list[Value]:
        addresses = (self.get_address(row, x) for x in range(0, tile.columns, tile.register.count))
        return [emit_load(self.builder, address, tile.register) for address in addresses]

    def store_row(self, row: Any, registers: list[Value]) -> None:
        for i, x in enumerate(registers):
            emit_store(self.builder, self.get_address(row, i * x.type.count), x)

    def prefetch(self, row: Any, column: int) -> None:
        address = self.get_address(row, column)
        prefetch_line(self.builder, self.builder.bitcast(address, FLOAT.as_pointer()))


Sums = list[list[Value]]  # [rows, registers]


@dataclass(frozen=True)
class Tile:
    rows: int
    registers: int  # across a row
    register: Any  # its LLVM type
    accumulate: Callable[[Builder, Value, Value, Value], Value]
    zero_point: int = 0  # of the bytes of `a`, for an instruction that takes them unsigned

    @property
    def columns(self) -> int:
        return self.registers * self.register.count

    def emit_step(self, builder: Builder, a: Matrix, b: Matrix, k: Value, sums: Sums) -> Sums:
        """Return `sums` plus the products of word `k`."""
        rights, results = b.load_row(k, self), []
        for row, addends in enumerate(sums):
            left = emit_broadcast(builder, builder.load(a.get_address(row, k)), self.register.count)
            pairs = zip(rights, addends, strict=True)
            results.append([self.accumulate(builder, left, *pair) for pair in pairs])
        return results

    def emit(self, builder: Builder, matrices: list[Matrix], depth: Value, add: Value) -> None:
        a, b, c, *upcoming = matrices
        cells = [
            [cgutils.alloca_once_value(builder, self.register(None)) for _ in range(self.registers)]
            for _ in range(self.rows)
        ]

        def load_sums() -> Sums:
            return [list(map(builder.load, row)) for row in cells]

        def store_sums(sums: Sums) -> None:
            for row, column in product(range(self.rows), range(self.registers)):
                builder.store(sums[row][column], cells[row][column])

        with builder.if_then(cgutils.is_not_null(builder, add)):
            store_sums([c.load_row(row, self) for row in range(self.rows)])
        with cgutils.for_range(builder, depth) as loop:
            if upcoming:
                upcoming[0].prefetch(loop.index, 0)
            else:  # the next columns: `b` has more rows than the hardware prefetcher tracks
                for column in range(self.columns, 2 * self.columns, CACHE_LINE):
                    b.prefetch(loop.index, column + CACHE_LINE - 1)
            store_sums(self.emit_step(builder, a, b, loop.index, load_sums()))
        for row, registers in enumerate(load_sums()):
            c.store_row(row, registers)


class PairTile(Tile):
    """For x86 without VNNI, which multiplies pairs of bytes into 16 bits.

    Widening costs as much as multiplying, so it is done once for `GROUP_WORDS` words. Until then
    the sums may wrap. They start from the group's row of `write_offsets`, which cancels the zero
    point, so each ends as the true sum modulo 2**16. The quantiser keeps that sum within 16 bits.
    """

    def emit(self, builder: Builder, matrices: list[Matrix], depth: Value, add: Value) -> None:
        a, b, c, upcoming = matrices
        for row in range(self.rows):
            c.store_row(row, [self.register(None)] * self.registers)
        with cgutils.for_range(builder, builder.udiv(depth, depth.type(GROUP_WORDS))) as group:
            sums = [b.load_row(builder.add(depth, group.index), self)] * self.rows
            for step in range(GROUP_WORDS):
                k = builder.add(builder.mul(group.index, depth.type(GROUP_WORDS)), depth.type(step))
                if step % 4 == 0:
                    upcoming.prefetch(k, 0)
                sums = self.emit_step(builder, a, b, k, sums)
            for row, registers in enumerate(sums):
                pairs = zip(registers, c.load_row(row, self), strict=True)
                c.store_row(row, [builder.add(_widen(builder, x), total) for x, total in pairs])


def _as_integers(builder: Builder, words: Value, bits: int) -> Value:
    return builder.bitcast(words, ir.VectorType(ir.IntType(bits), words.type.count * 32 // bits))


def _emit_assembly(
    builder: Builder, code: str, constraints: str, return_type: Any, *operands: Value
) -> Value:
    binding.initialize_native_asmparser()
    signature = ir.FunctionType(return_type, [operand.type for operand in operands])
    return builder.asm(signature, code.replace("\n", "\\0A"), constraints, operands, True)


def _dot_vnni(builder: Builder, left: Value, right: Value, addend: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * addend.type.count}"
    return emit_call(builder, name, addend.type, addend, left, right)


def _dot_pairs(builder: Builder, left: Value, right: Value, addend: Value) -> Value:
    """Each word of `addend` and of the result is two sums of 16 bits.

    It is assembly because LLVM would reorder the additions, and then spill registers.
    """
    code = "vpmaddubsw $4, $3, $1\nvpaddw $1, $0, $0"
    outputs = ir.LiteralStructType([addend.type] * 2)  # the sums, and a temporary
    result = _emit_assembly(builder, code, "=v,=v,0,v,v", outputs, addend, left, right)
    return builder.extract_value(result, 0)


def _widen(builder: Builder, words: Value) -> Value:
    """Add each word's two 16-bit sums into 32 bits."""
    name = "avx512.pmaddw.d.512" if words.type.count == 16 else "avx2.pmadd.wd"
    halves = _as_integers(builder, words, 16)
    return emit_call(builder, f"llvm.x86.{name}", words.type, halves, halves.type(1))


def _dot_arm(builder: Builder, left: Value, right: Value, addend: Value) -> Value:
    """It is assembly because LLVM may not know that the processor has `sdot`."""
    word = builder.bitcast(builder.extract_element(left, INT(0)), FLOAT)
    code = ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.4b[0]"
    return _emit_assembly(builder, code, "=w,0,w,w", addend.type, addend, right, word)


def _dot_generic(builder: Builder, left: Value, right: Value, addend: Value) -> Value:
    for shift in (0, 8, 16, 24):
        both = (builder.ashr(builder.shl(x, x.type(shift)), x.type(24)) for x in (left, right))
        addend = builder.add(addend, builder.mul(*both))
    return addend


FLOAT_TILE = Tile(
    8 if HAS_AVX512 else 4, 2, ir.VectorType(FLOAT, 16 if HAS_AVX512 else 8), multiply_add
)
BYTE_TILES = {  # by the feature that each needs, the fastest first
    "avx512vnni": Tile(6, 4, ir.VectorType(INT, 16), _dot_vnni, 128),
    "avxvnni": Tile(6, 2, ir.VectorType(INT, 8), _dot_vnni, 128),
    "avx512bw": PairTile(6, 4, ir.VectorType(INT, 16), _dot_pairs, 112),
    "avx2": PairTile(6, 2, ir.VectorType(INT, 8), _dot_pairs, 112),
    "dotprod": Tile(6, 4, ir.VectorType(INT, 4), _dot_arm),
    "generic": Tile(6, 2, ir.VectorType(INT, 8), _dot_generic),
}
TILE_NAME = next((name for name in BYTE_TILES if name in FEATURES), "generic")
BYTE_TILE, HAS_FAST_INT8 = BYTE_TILES[TILE_NAME], TILE_NAME != "generic"
FLOAT_ROWS, FLOAT_COLUMNS = FLOAT_TILE.rows, FLOAT_TILE.columns
BYTE_ROWS, BYTE_COLUMNS, ZERO_POINT = BYTE_TILE.rows, BYTE_TILE.columns, BYTE_TILE.zero_point
HAS_OFFSETS = isinstance(BYTE_TILE, PairTile)


def _define_tile(tile: Tile, rows: int, *matrix_types: Any) -> Any:
    """Return a function of each matrix's pointer and stride, and then of `depth` and `add`."""

    def emit(builder: Builder, *arguments: Value) -> None:
        builder.function.attributes.add("noinline")  # a copy in each caller would slow compiling
        *operands, depth, add = arguments
        matrices = [Matrix(builder, *operands[i : i + 2]) for i in range(0, len(operands), 2)]
        replace(tile, rows=rows).emit(builder, matrices, depth, add)

    operand_types = [x for matrix_type in matrix_types for x in (matrix_type, index)]
    return instruction(void, *operand_types, index, index)(emit)


_float_tile = _define_tile(FLOAT_TILE, FLOAT_ROWS, floats, floats, floats)
_half_tile = _define_tile(FLOAT_TILE, FLOAT_ROWS // 2, floats, floats, floats)
_two_rows, _four_rows, _six_rows = (_define_tile(BYTE_TILE, n, *[ints] * 4) for n in (2, 4, 6))


@jit
def multiply_floats(
    a: Floats,
    a_stride: int,
    b: Floats,
    b_stride: int,
    c: Floats,
    c_stride: int,
    shape: tuple[int, int, int],
    add: bool,
) -> None:
    """`c = a @ b`, or `c += a @ b` if `add`. `shape` is rows, depth and columns."""
    rows, depth, columns = shape
    for column in range(0, columns, FLOAT_COLUMNS):
        for row in range(0, rows, FLOAT_ROWS):
            left, right, tile = a + row * a_stride, b + column, c + (row * c_stride + column)
            if rows - row > FLOAT_ROWS // 2:
                _float_tile(left, a_stride, right, b_stride, tile, c_stride, depth, add)
            else:
                _half_tile(left, a_stride, right, b_stride, tile, c_stride, depth, add)


@jit
def get_strip_rows(depth: int) -> int:
    """A panel is strips [rows, BYTE_COLUMNS]. Each has its weights, and then any offsets."""
    return depth + depth // GROUP_WORDS * HAS_OFFSETS


@instruction(void, ints, ints)
def _write_group_offsets(builder: Builder, weights: Value, offsets: Value) -> None:
    stride, tile = ir.IntType(64)(BYTE_COLUMNS), BYTE_TILE
    zeros, sums = tile.register(ZERO_POINT * 0x01010101), [tile.register(None)] * tile.registers
    for k in range(GROUP_WORDS):
        pairs = zip(Matrix(builder, weights, stride).load_row(k, tile), sums, strict=True)
        sums = [tile.accumulate(builder, zeros, *pair) for pair in pairs]
    negated = [builder.neg(_as_integers(builder, x, 16)) for x in sums]
    Matrix(builder, offsets, stride).store_row(
        0, [builder.bitcast(x, tile.register) for x in negated]
    )


@jit
def write_offsets(strip: Ints, depth: int) -> None:
    """Append a row for each group of words: minus its 16-bit sums on an input of zeros."""
    for group in range(get_strip_rows(depth) - depth):
        weights = strip + group * GROUP_WORDS * BYTE_COLUMNS
        _write_group_offsets(weights, strip + (depth + group) * BYTE_COLUMNS)


@jit
def multiply_bytes(
    a: Ints, stride: int, rows: int, panel: Ints, c: Ints, depth: int, upcoming: Ints, hop: int
) -> None:
    """`c` [rows, PANEL] = `a` [rows, depth] @ `panel` [depth, PANEL], for up to BYTE_ROWS rows.

    They are rounded up to a pair. Each strip prefetches `depth * hop` more words of `upcoming`.
    """
    for column in range(0, PANEL, BYTE_COLUMNS):
        b, sums = panel + column * get_strip_rows(depth), c + column
        if rows > 4:
            _six_rows(a, stride, b, BYTE_COLUMNS, sums, PANEL, upcoming, hop, depth, 0)
        elif rows > 2:
            _four_rows(a, stride, b, BYTE_COLUMNS, sums, PANEL, upcoming, hop, depth, 0)
        else:
            _two_rows(a, stride, b, BYTE_COLUMNS, sums, PANEL, upcoming, hop, depth, 0)
        upcoming = upcoming + depth * hop
