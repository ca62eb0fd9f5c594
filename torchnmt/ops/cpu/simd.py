"""A vector type for Numba: LANES float32 values with arithmetic operators, and loads through pointers.

Numba has no 16-bit floats, so they are read and written through pointers to int16.
"""

import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from torchnmt.ops.cpu.jit import LANES

INT32, INT64, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
INTS, FLOATS = ir.VectorType(INT32, LANES), ir.VectorType(FLOAT, LANES)
_HALVES, _DOUBLES = ir.VectorType(ir.HalfType(), LANES), ir.VectorType(ir.DoubleType(), LANES)
_FLOAT16_MAX = 65504.0

# For annotations only.
type Vector = Any
type Pointer = Any


class _VectorType(types.Type):
    def __init__(self, llvm_type: ir.VectorType) -> None:
        self.llvm_type = llvm_type
        super().__init__(f"Vector({llvm_type})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


VECTOR, _DOUBLE_VECTOR = _VectorType(FLOATS), _VectorType(_DOUBLES)


def define_intrinsic(return_type: Any) -> Callable[[Callable[..., Any]], Any]:
    """Let kernels call `emit(builder, *llvm_values)`, without `builder`.

    `return_type` is a Numba type, or None for that of the first argument.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def infer_type(*argument_types: Any) -> Any:
            return return_type or argument_types[0]

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if return_type is types.void else result

        parameters = list(inspect.signature(emit).parameters.values())[1:]
        infer_type.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        type_callable(emit)(lambda context: infer_type)
        lower_builtin(emit, types.VarArg(types.Any))(lower)
        return emit

    return decorate


def emit_call(builder: ir.IRBuilder, name: str, return_type: ir.Type, *values: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def emit_splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Repeat a scalar in every lane. A vector is returned unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    empty = ir.VectorType(value.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, value, INT32(0)), empty, INTS(0))


def _emit_floats(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A float32 vector from a vector or a float scalar. Python's literals are float64."""
    return emit_splat(builder, builder.fptrunc(value, FLOAT) if value.type == ir.DoubleType() else value)


def _define_operator(operators: tuple[Any, Any], instruction: str) -> None:
    def infer_type(left: Any, right: Any) -> Any:
        return left if left == VECTOR else None

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(arguments[0], _emit_floats(builder, arguments[1]))

    for python_operator in operators:
        type_callable(python_operator)(lambda context: infer_type)
        lower_builtin(python_operator, VECTOR, types.Any)(lower)


# The left operand is a vector, and the right one is a vector or a float.
_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv, operator.itruediv), "fdiv")


def _define_cast(element_type: Any, llvm_type: ir.Type) -> Any:
    @define_intrinsic(types.CPointer(element_type))
    def cast(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.inttoptr(address, llvm_type.as_pointer())

    return cast


# From an integer address to a pointer.
as_float32 = _define_cast(types.float32, FLOAT)
as_int64 = _define_cast(types.int64, INT64)
as_int8 = _define_cast(types.int8, ir.IntType(8))
as_int16 = _define_cast(types.int16, ir.IntType(16))


@define_intrinsic(types.int64)
def get_address(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    return builder.ptrtoint(pointer, INT64)


@define_intrinsic(None)
def advance(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value) -> ir.Value:
    return builder.gep(pointer, [count])


@define_intrinsic(types.void)
def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Start loading a cache line into L2. An invalid address is ignored."""
    address = builder.bitcast(pointer, INT32.as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(2), INT32(1))


def _emit_vector_pointer(
    builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, type: ir.Type
) -> ir.Value:
    return builder.bitcast(builder.gep(pointer, [index]), type.as_pointer())


def _emit_lane_mask(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed(
        "<", INTS(list(range(LANES))), emit_splat(builder, builder.trunc(count, INT32))
    )


@define_intrinsic(VECTOR)
def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return _emit_floats(builder, value)


@define_intrinsic(VECTOR)
def load(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    """Load float32 or float16 values."""
    if pointer.type.pointee == FLOAT:
        return builder.load(_emit_vector_pointer(builder, pointer, index, FLOATS), align=1)
    return builder.fpext(
        builder.load(_emit_vector_pointer(builder, pointer, index, _HALVES), align=1), FLOATS
    )


@define_intrinsic(VECTOR)
def load_until(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, end: ir.Value) -> ir.Value:
    """Load float32 values. Those from the index `end` on are zero, but must be readable."""
    return builder.select(
        _emit_lane_mask(builder, builder.sub(end, index)), load(builder, pointer, index), FLOATS(0)
    )


@define_intrinsic(VECTOR)
def keep_lanes(builder: ir.IRBuilder, x: ir.Value, count: ir.Value, fill: ir.Value) -> ir.Value:
    """Replace all but the first `count` lanes with `fill`."""
    return builder.select(_emit_lane_mask(builder, count), x, _emit_floats(builder, fill))


@define_intrinsic(types.void)
def store(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, x: ir.Value) -> None:
    """Store as float32, or as float16 with saturation."""
    if pointer.type.pointee != FLOAT:
        x = builder.select(builder.fcmp_ordered(">", x, FLOATS(_FLOAT16_MAX)), FLOATS(_FLOAT16_MAX), x)
        x = builder.fptrunc(maximum(builder, x, FLOATS(-_FLOAT16_MAX)), _HALVES)
    builder.store(x, _emit_vector_pointer(builder, pointer, index, x.type), align=1)


@define_intrinsic(types.void)
def store_bfloat16(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, x: ir.Value) -> None:
    bits = builder.bitcast(x, INTS)
    rounding = builder.add(builder.and_(builder.lshr(bits, INTS(16)), INTS(1)), INTS(0x7FFF))  # ties to even
    shorts = builder.trunc(
        builder.lshr(builder.add(bits, rounding), INTS(16)), ir.VectorType(ir.IntType(16), LANES)
    )
    builder.store(shorts, _emit_vector_pointer(builder, pointer, index, shorts.type), align=1)


@define_intrinsic(types.void)
def store_uint8(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, x: ir.Value) -> None:
    """Truncate values from 0 to 255."""
    values = builder.trunc(builder.fptosi(x, INTS), ir.VectorType(ir.IntType(8), LANES))
    builder.store(values, _emit_vector_pointer(builder, pointer, index, values.type), align=1)


@define_intrinsic(VECTOR)
def fma(builder: ir.IRBuilder, x: ir.Value, factor: ir.Value, addend: ir.Value) -> ir.Value:
    operands = (_emit_floats(builder, value) for value in (x, factor, addend))
    return emit_call(builder, f"llvm.fma.v{LANES}f32", FLOATS, *operands)


@define_intrinsic(VECTOR)
def maximum(builder: ir.IRBuilder, x: ir.Value, other: ir.Value) -> ir.Value:
    """If either is NaN, the result is `x`."""
    other = _emit_floats(builder, other)
    return builder.select(builder.fcmp_ordered(">", other, x), other, x)


@define_intrinsic(VECTOR)
def max_magnitude(builder: ir.IRBuilder, magnitude: ir.Value, x: ir.Value) -> ir.Value:
    """max(magnitude, |x|). It compares bits, so that NaN is the largest value and propagates."""
    operands = builder.bitcast(magnitude, INTS), builder.and_(builder.bitcast(x, INTS), INTS(0x7FFFFFFF))
    return builder.bitcast(emit_call(builder, f"llvm.smax.v{LANES}i32", INTS, *operands), FLOATS)


@define_intrinsic(VECTOR)
def copy_sign(builder: ir.IRBuilder, x: ir.Value, sign: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.copysign.v{LANES}f32", FLOATS, x, _emit_floats(builder, sign))


@define_intrinsic(VECTOR)
def shift_into_exponent(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The float whose exponent field is the lowest 8 bits of `x`."""
    return builder.bitcast(builder.shl(builder.bitcast(x, INTS), INTS(23)), FLOATS)


@define_intrinsic(types.int64)
def find_greater_lanes(builder: ir.IRBuilder, x: ir.Value, threshold: ir.Value) -> ir.Value:
    """A bit mask of the lanes that exceed `threshold`."""
    mask = builder.fcmp_ordered(">", x, _emit_floats(builder, threshold))
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), INT64)


@define_intrinsic(types.int64)
def count_trailing_zeros(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.cttz(bits, cgutils.true_bit)


@define_intrinsic(VECTOR)
def keep_smaller(builder: ir.IRBuilder, x: ir.Value, limit: ir.Value) -> ir.Value:
    """Replace the lanes that are not below `limit` with -inf."""
    return builder.select(builder.fcmp_ordered("<", x, _emit_floats(builder, limit)), x, FLOATS(-math.inf))


def _emit_reduction(builder: ir.IRBuilder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    distance = LANES // 2
    while distance:
        x = combine(x, builder.shuffle_vector(x, x, INTS([lane ^ distance for lane in range(LANES)])))
        distance //= 2
    return builder.extract_element(x, INT32(0))


@define_intrinsic(types.float32)
def reduce_sum(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _emit_reduction(builder, x, builder.fadd)


@define_intrinsic(types.float32)
def reduce_max(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _emit_reduction(builder, x, lambda left, right: maximum(builder, left, right))


@define_intrinsic(types.float32)
def reduce_max_magnitude(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _emit_reduction(builder, x, lambda left, right: max_magnitude(builder, left, right))


@define_intrinsic(_DOUBLE_VECTOR)
def create_double_zeros(builder: ir.IRBuilder) -> ir.Value:
    return _DOUBLES(0)


@define_intrinsic(_DOUBLE_VECTOR)
def add_to_doubles(builder: ir.IRBuilder, sums: ir.Value, x: ir.Value) -> ir.Value:
    return builder.fadd(sums, builder.fpext(x, _DOUBLES))


@define_intrinsic(types.float64)
def reduce_double_sum(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _emit_reduction(builder, x, builder.fadd)
