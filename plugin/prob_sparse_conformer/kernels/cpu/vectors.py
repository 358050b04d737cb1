"""Pointers and vectors of 32 floats for Numba. LLVM maps a vector onto the registers that exist.

Each `instruction` is a function that kernels call. Its body writes the LLVM code for that call.
"""

import math
import operator
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model

LANES = 32
CACHE_LINE = 16  # floats in a cache line
FLOAT, INT = ir.FloatType(), ir.IntType(32)
FLOAT_LANES, INT_LANES = ir.VectorType(FLOAT, LANES), ir.VectorType(INT, LANES)


class PointerType(types.CPointer):
    """A pointer that kernels may add to. A type of our own leaves Numba's as they are."""


class VectorType(types.Type):
    pass


register_model(PointerType)(models.PointerModel)
register_model(VectorType)(
    lambda manager, value_type: models.PrimitiveModel(manager, value_type, FLOAT_LANES)
)
floats, ints = PointerType(types.float32), PointerType(types.int32)
vector = VectorType("prob_sparse_vector")
number = types.float32
index = types.int64
void = types.none

Floats = Annotated[Any, floats]
Ints = Annotated[Any, ints]
Vector = Any
Builder = Any  # llvmlite's
Value = Any

jit = register_jitable(error_model="numpy", _nrt=False)


def instruction(
    return_type: Any, *argument_types: Any, called_as: Any = None
) -> Callable[[Any], Any]:
    def register(emit: Any) -> Any:
        def lower(context: Any, builder: Builder, _: Any, arguments: Any) -> Value:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if return_type is void else result

        key = called_as or emit
        typing = {"key": key, "cases": [return_type(*argument_types)]}
        infer_global(key, types.Function(type(emit.__name__, (ConcreteTemplate,), typing)))
        lower_builtin(key, *argument_types)(lower)
        return emit

    return register


def emit_call(
    builder: Builder, name: str, return_type: Any, *arguments: Value, **flags: Any
) -> Value:
    value_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, value_type, name), arguments, **flags
    )


def emit_load(builder: Builder, pointer: Value, value_type: Any) -> Value:
    return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=4)


def emit_store(builder: Builder, pointer: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


def emit_shuffle(builder: Builder, x: Value, lanes: list[int]) -> Value:
    return builder.shuffle_vector(x, x, ir.VectorType(INT, len(lanes))(lanes))


def emit_broadcast(builder: Builder, value: Value, count: int) -> Value:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT(0))
    return emit_shuffle(builder, single, [0] * count)


def _mask_first_lanes(builder: Builder, count: Value, lanes: int = LANES) -> Value:
    counts = emit_broadcast(builder, builder.trunc(count, INT), lanes)
    return builder.icmp_signed("<", counts.type(list(range(lanes))), counts)


def _read_first(builder: Builder, pointer: Value, count: Value, lanes: int) -> Value:
    """A whole vector skips the mask, which is slow without AVX-512 and very slow on Arm."""
    value_type = ir.VectorType(FLOAT, lanes)
    result = cgutils.alloca_once(builder, value_type)
    with builder.if_else(builder.icmp_signed(">=", count, count.type(lanes))) as (whole, partial):
        with whole:
            builder.store(emit_load(builder, pointer, value_type), result)
        with partial:
            name = f"llvm.masked.load.v{lanes}f32.p0"
            arguments = pointer, INT(4), _mask_first_lanes(builder, count, lanes), value_type(None)
            builder.store(emit_call(builder, name, value_type, *arguments), result)
    return builder.load(result)


for _kind in (floats, ints):
    instruction(_kind, _kind, index, called_as=operator.add)(lambda b, p, n: b.gep(p, [n]))
for _name, _emit in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _operator = getattr(operator, _name)
    instruction(vector, vector, vector, called_as=_operator)(getattr(ir.IRBuilder, _emit))


@instruction(floats, ints)
def as_floats(builder: Builder, pointer: Value) -> Value:
    return builder.bitcast(pointer, FLOAT.as_pointer())


@instruction(vector, number)
def splat(builder: Builder, value: Value) -> Value:
    return emit_broadcast(builder, value, LANES)


@instruction(vector, floats)
def load(builder: Builder, pointer: Value) -> Value:
    return emit_load(builder, pointer, FLOAT_LANES)


@instruction(void, floats, vector)
def store(builder: Builder, pointer: Value, x: Value) -> None:
    emit_store(builder, pointer, x)


@instruction(vector, floats, index)
def load_first(builder: Builder, pointer: Value, count: Value) -> Value:
    """The first `count` lanes, and zeros. Memory past them is not touched."""
    return _read_first(builder, pointer, count, LANES)


@instruction(void, floats)
def prefetch_line(builder: Builder, pointer: Value) -> None:
    """Start to fetch a cache line. The address need not be valid."""
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT(0), INT(2), INT(1))


@jit
def prefetch(pointer: Floats, count: int) -> None:
    for i in range(0, count, CACHE_LINE):
        prefetch_line(pointer + i)


@instruction(vector, vector, vector, vector)
def multiply_add(builder: Builder, x: Value, y: Value, addend: Value) -> Value:
    return emit_call(builder, f"llvm.fmuladd.v{x.type.count}f32", x.type, x, y, addend)


@instruction(vector, vector, vector)
def maximum(builder: Builder, x: Value, y: Value) -> Value:
    """It is NaN where `y` is."""
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@instruction(vector, vector, vector, index)
def is_greater(builder: Builder, x: Value, y: Value, count: Value) -> Value:
    """One in those of the first `count` lanes where `x > y`, and zero in all others."""
    is_true = builder.and_(builder.fcmp_ordered(">", x, y), _mask_first_lanes(builder, count))
    return builder.uitofp(is_true, FLOAT_LANES)


@instruction(vector, vector)
def absolute(builder: Builder, x: Value) -> Value:
    return emit_call(builder, f"llvm.fabs.v{LANES}f32", FLOAT_LANES, x)


def _fold(builder: Builder, combine: Callable[..., Value], x: Value, lanes: int) -> Value:
    while (half := x.type.count // 2) >= lanes:
        halves = (emit_shuffle(builder, x, list(range(i, i + half))) for i in (0, half))
        x = combine(builder, *halves)
    return x


@instruction(number, vector)
def reduce_sum(builder: Builder, x: Value) -> Value:
    return builder.extract_element(_fold(builder, ir.IRBuilder.fadd, x, 1), INT(0))


@instruction(number, vector)
def reduce_max(builder: Builder, x: Value) -> Value:
    return builder.extract_element(_fold(builder, maximum, x, 1), INT(0))


@instruction(vector, vector)
def sum_pairs(builder: Builder, x: Value) -> Value:
    """Lanes 2i and 2i + 1 both get their sum."""
    return builder.fadd(x, emit_shuffle(builder, x, [lane ^ 1 for lane in range(x.type.count)]))


@instruction(vector, vector)
def sum_alternate_pairs(builder: Builder, x: Value) -> Value:
    """Lanes 4i and 4i + 1 all get their total, and the other lanes get theirs."""
    sums = sum_pairs(builder, _fold(builder, ir.IRBuilder.fadd, x, 4))
    return emit_shuffle(builder, sums, [lane % 4 for lane in range(LANES)])


@instruction(vector, vector)
def exp(builder: Builder, x: Value) -> Value:
    """To two parts in ten million. It is 0 below -60, so that no slow subnormal number follows."""
    limit, rounder = FLOAT_LANES(80.0), FLOAT_LANES(1.5 * 2**23 + 127)
    x = builder.select(builder.fcmp_ordered("<", limit, x), limit, x)
    # Adding `rounder` leaves the nearest power of two, as an exponent, in a float's lowest bits.
    rounded = multiply_add(builder, x, FLOAT_LANES(1 / math.log(2)), rounder)
    rest = multiply_add(builder, builder.fsub(rounder, rounded), FLOAT_LANES(math.log(2)), x)
    series = FLOAT_LANES(1 / math.factorial(6))
    for degree in reversed(range(6)):
        series = multiply_add(builder, series, rest, FLOAT_LANES(1 / math.factorial(degree)))
    power = builder.shl(builder.bitcast(rounded, INT_LANES), INT_LANES(23))
    result = builder.fmul(series, builder.bitcast(power, FLOAT_LANES))
    is_tiny = builder.fcmp_ordered("<", x, FLOAT_LANES(-60.0))
    return builder.select(is_tiny, FLOAT_LANES(None), result)


@instruction(vector, vector)
def hadamard(builder: Builder, x: Value) -> Value:
    """The Walsh-Hadamard transform of the lanes, unscaled."""
    for bit in (1 << stage for stage in range(LANES.bit_length() - 1)):
        partners = emit_shuffle(builder, x, [lane ^ bit for lane in range(LANES)])
        signs = FLOAT_LANES([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
        x = multiply_add(builder, x, signs, partners)
    return x


@instruction(void, ints, vector, index)
def store_bytes(builder: Builder, pointer: Value, x: Value, zero_point: Value) -> None:
    """Round each lane, add `zero_point`, and store the lowest byte."""
    rounder = builder.fadd(FLOAT(1.5 * 2**23), builder.sitofp(zero_point, FLOAT))
    rounded = builder.bitcast(builder.fadd(x, splat(builder, rounder)), INT_LANES)
    emit_store(builder, pointer, builder.trunc(rounded, ir.VectorType(ir.IntType(8), LANES)))


@instruction(void, floats, index, index, index, floats, index)
def _transpose_square(builder: Builder, *arguments: Value) -> None:
    x, stride, rows, columns, output, output_stride = arguments
    builder.function.attributes.add("noinline")
    lines = []
    for row in map(stride.type, range(CACHE_LINE)):
        count = builder.select(builder.icmp_signed("<", row, rows), columns, stride.type(0))
        lines.append(
            _read_first(builder, builder.gep(x, [builder.mul(row, stride)]), count, CACHE_LINE)
        )
    half, order = CACHE_LINE // 2, ir.VectorType(INT, CACHE_LINE)
    zipped = [lane + side for lane in range(CACHE_LINE) for side in (0, CACHE_LINE)]
    # Each perfect shuffle moves one bit from the row index to the column index.
    for _ in range(CACHE_LINE.bit_length() - 1):
        pairs = zip(lines[:half], lines[half:], strict=True)
        halves = order(zipped[:CACHE_LINE]), order(zipped[CACHE_LINE:])
        lines = [builder.shuffle_vector(*pair, lanes) for pair in pairs for lanes in halves]
    for row, line in enumerate(lines):
        emit_store(
            builder, builder.gep(output, [builder.mul(stride.type(row), output_stride)]), line
        )


@jit
def transpose(
    x: Floats, stride: int, rows: int, columns: int, output: Floats, output_stride: int
) -> None:
    """`output` = `x.T`, zero-padded to whole cache lines. Strides are in elements."""
    for row in range(0, rows, CACHE_LINE):
        for column in range(0, columns, CACHE_LINE):
            square, target = x + (row * stride + column), output + (column * output_stride + row)
            _transpose_square(square, stride, rows - row, columns - column, target, output_stride)


@instruction(vector, ints, ints)
def load_difference(builder: Builder, left: Value, right: Value) -> Value:
    """`left - right`, which is exact in integers, as floats."""
    difference = builder.sub(
        emit_load(builder, left, INT_LANES), emit_load(builder, right, INT_LANES)
    )
    return builder.sitofp(difference, FLOAT_LANES)
