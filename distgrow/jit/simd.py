"""SIMD vectors of fp32 numbers for Numba kernels, which LLVM maps onto any CPU's vector unit.

`load(array, index)` and `store(array, index, vector)` take two kinds of arrays:

- of rows, from `rows.rows_of`. The vector is the whole row `index`, converted if the array holds bf16;
- flat ones of fp32. The vector is `array[index : index + VECTOR_WIDTH]`. Bounds are not checked.

Vectors take +, − and *. With `y` and `x` from `rows_of`, this is y[i] += 2·x[i]:

    store(y, i, load(y, i) + load(x, i) * 2.0)

The public functions are Numba intrinsics. Their bodies run at compile time: they get the arguments' types,
and return the call's signature and a function that emits its LLVM IR. Callers leave `typingctx` out.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from distgrow.jit.constants import DITHER
from distgrow.jit.rows import ROW_FIELD

VECTOR_WIDTH = 16  # the numbers that `load` and `store` move in a flat array
_CACHE_LINE = 64  # bytes
_MANTISSA_BITS = 23  # of fp32
_BF16_SHIFT = 16  # bf16 is the upper half of fp32

_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)
_FLOAT = ir.FloatType()

_Values = Sequence[ir.Value]
_Codegen = Callable[[BaseContext, ir.IRBuilder, Signature, _Values], ir.Value | None]
_Definition = tuple[Signature, _Codegen]


class VectorType(types.Type):
    """Numba's type for a vector of `width` fp32 numbers."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    """A vector's representation in LLVM: `<width x float>`."""

    def __init__(self, manager: DataModelManager, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.width))


def _intrinsic(function: Callable[..., _Definition]) -> Callable[..., Any]:
    """Numba's decorator, typed so that mypy lets callers leave `typingctx` out."""
    return intrinsic(function)


def _row_type(array: types.Array) -> types.NestedArray:
    assert isinstance(array.dtype, types.Record)
    row = array.dtype.typeof(ROW_FIELD)
    assert isinstance(row, types.NestedArray)
    return row


def _width(array: types.Array) -> int:
    """Of the vectors that are loaded from an array, or stored in it."""
    if array.dtype == types.float32:
        return VECTOR_WIDTH
    return _row_type(array).shape[0]


def _holds_bf16(array: types.Array) -> bool:
    return array.dtype != types.float32 and _row_type(array).dtype == types.int16


def _int32_vector(width: int) -> ir.VectorType:
    return ir.VectorType(_INT32, width)


def _int32_constant(width: int, value: int) -> ir.Constant:
    return ir.Constant(_int32_vector(width), [value] * width)


def _broadcast(builder: ir.IRBuilder, scalar: ir.Value, width: int) -> ir.Value:
    empty = ir.Constant(ir.VectorType(scalar.type, width), None)
    in_first = builder.insert_element(empty, scalar, _INT32(0))
    return builder.shuffle_vector(in_first, empty, _int32_constant(width, 0))


def _as_vector(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, value_type: types.Type, width: int
) -> ir.Value:
    """A vector as it is, or a scalar cast to fp32 and broadcast."""
    if isinstance(value_type, VectorType):
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    return _broadcast(builder, scalar, width)


def _pointer(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
    """To the vector at `array[index]`, in a call whose first two arguments are those."""
    array = signature.args[0]
    data = context.make_array(array)(context, builder, args[0]).data
    element = _INT16 if _holds_bf16(array) else _FLOAT
    vector = ir.VectorType(element, _width(array))
    return builder.bitcast(builder.gep(data, [args[1]]), vector.as_pointer())


@_intrinsic
def load(typingctx: Context, array: types.Array, index: types.Integer) -> _Definition:
    """The vector at `array[index]`."""
    width = _width(array)

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        stored = builder.load(_pointer(context, builder, signature, args), align=2)
        if not _holds_bf16(array):
            return stored
        lower_half = builder.zext(stored, _int32_vector(width))
        bits = builder.shl(lower_half, _int32_constant(width, _BF16_SHIFT))
        return builder.bitcast(bits, ir.VectorType(_FLOAT, width))

    return VectorType(width)(array, types.intp), codegen


def _emit_store(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: _Values,
    rounding_offset: Callable[[ir.Value], ir.Value],
) -> None:
    """Store the call's third argument at `array[index]`.

    For bf16, `rounding_offset` maps the numbers' fp32 bits to what is added before their lower half is cut.
    """
    array = signature.args[0]
    width = _width(array)
    vector = _as_vector(context, builder, args[2], signature.args[2], width)
    if _holds_bf16(array):
        bits = builder.bitcast(vector, _int32_vector(width))
        rounded = builder.add(bits, rounding_offset(bits))
        upper_half = builder.lshr(rounded, _int32_constant(width, _BF16_SHIFT))
        vector = builder.trunc(upper_half, ir.VectorType(_INT16, width))
    builder.store(vector, _pointer(context, builder, signature, args), align=2)


@_intrinsic
def store(typingctx: Context, array: types.Array, index: types.Integer, value: types.Type) -> _Definition:
    """Write a vector, or a broadcast scalar, at `array[index]`. bf16 is rounded to nearest, ties to even."""
    width = _width(array)

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> None:
        def to_nearest_even(bits: ir.Value) -> ir.Value:
            upper_half = builder.lshr(bits, _int32_constant(width, _BF16_SHIFT))
            is_odd = builder.and_(upper_half, _int32_constant(width, 1))
            return builder.add(is_odd, _int32_constant(width, 0x7FFF))

        _emit_store(context, builder, signature, args, to_nearest_even)

    return types.none(array, types.intp, value), codegen


@_intrinsic
def store_stochastic(
    typingctx: Context,
    array: types.Array,
    index: types.Integer,
    value: types.Type,
    rounding_seed: types.Integer,
) -> _Definition:
    """As `store` for an array of rows, but bf16 is rounded stochastically, as `AdagradArgs` describes."""
    width = _width(array)

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> None:
        row = args[1]
        seed = args[3]

        def noise(bits: ir.Value) -> ir.Value:
            """(seed + DITHER·(row·width + column)) mod 2¹⁶."""
            row_noise = builder.add(builder.mul(row, row.type(width * DITHER)), seed)
            row_noise = _broadcast(builder, builder.trunc(row_noise, _INT32), width)
            column_noise = ir.Constant(bits.type, [(column * DITHER) & 0xFFFF for column in range(width)])
            return builder.and_(builder.add(row_noise, column_noise), _int32_constant(width, 0xFFFF))

        _emit_store(context, builder, signature, args, noise)

    return types.none(array, types.intp, value, types.intp), codegen


def _emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Of one cache line."""
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    for_reading = _INT32(0)
    locality = _INT32(2)  # on x86, as far as the L2 cache
    is_data = _INT32(1)
    builder.call(function, [address, for_reading, locality, is_data])


@_intrinsic
def prefetch(typingctx: Context, rows: types.Array, index: types.Integer) -> _Definition:
    """Ask for `rows[index]`, of an array of rows, to be brought into the cache. That row need not exist."""
    assert isinstance(rows.dtype, types.Record)
    row_bytes = rows.dtype.size

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> None:
        row = builder.bitcast(_pointer(context, builder, signature, args), cgutils.voidptr_t)
        for offset in range(0, row_bytes, _CACHE_LINE):
            _emit_prefetch(builder, builder.gep(row, [_INT32(offset)]))

    return types.none(rows, types.intp), codegen


@_intrinsic
def prefetch_matrix_row(typingctx: Context, matrix: types.Array, index: types.Integer) -> _Definition:
    """As `prefetch`, for an ordinary contiguous matrix of any dtype."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> None:
        array = context.make_array(matrix)(context, builder, args[0])
        row_bytes = builder.extract_value(array.strides, 0)
        data = builder.bitcast(array.data, cgutils.voidptr_t)
        row = builder.gep(data, [builder.mul(row_bytes, args[1])])
        integer = row_bytes.type
        with cgutils.for_range_slice(builder, integer(0), row_bytes, integer(_CACHE_LINE)) as (offset, _):
            _emit_prefetch(builder, builder.gep(row, [offset]))

    return types.none(matrix, types.intp), codegen


@_intrinsic
def zero_vector(typingctx: Context, array: types.Array) -> _Definition:
    """Zeros, as wide as the vectors that `load` gives for this array."""
    vector = VectorType(_width(array))

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        return ir.Constant(context.get_value_type(vector), None)

    return vector(array), codegen


@_intrinsic
def reduce_sum(typingctx: Context, vector: VectorType) -> _Definition:
    """The sum of a vector's numbers, in whatever order is fastest."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        function_type = ir.FunctionType(_FLOAT, [_FLOAT, args[0].type])
        name = f"llvm.vector.reduce.fadd.v{vector.width}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [_FLOAT(-0.0), args[0]], fastmath=("reassoc",))

    return types.float32(vector), codegen


@_intrinsic
def clamp_min(typingctx: Context, vector: VectorType, minimum: types.Type) -> _Definition:
    """The elementwise maximum of the two. NaN in `vector` stays NaN."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        floor = _as_vector(context, builder, args[1], minimum, vector.width)
        is_below = builder.fcmp_ordered("<", args[0], floor)
        return builder.select(is_below, floor, args[0])

    return vector(vector, minimum), codegen


@_intrinsic
def as_exponent(typingctx: Context, vector: VectorType) -> _Definition:
    """Shift each number's lowest bits into its exponent. If they hold n + 127, the result is 2ⁿ."""

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        bits = builder.bitcast(args[0], _int32_vector(vector.width))
        shifted = builder.shl(bits, _int32_constant(vector.width, _MANTISSA_BITS))
        return builder.bitcast(shifted, args[0].type)

    return vector(vector), codegen


@_intrinsic
def swap_pairs(typingctx: Context, vector: VectorType) -> _Definition:
    """[a, b, c, d] → [b, a, d, c]."""
    order = ir.Constant(_int32_vector(vector.width), [index ^ 1 for index in range(vector.width)])

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        return builder.shuffle_vector(args[0], args[0], order)

    return vector(vector), codegen


def _register_operator(operation: Callable[..., object], instruction: str) -> None:
    """Teach Numba `operation` with a vector on the left, and a vector or a scalar on the right."""

    def result_type(left: types.Type, right: types.Type) -> VectorType | None:
        return left if isinstance(left, VectorType) else None

    def codegen(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        left_type, right_type = signature.args
        right = _as_vector(context, builder, args[1], right_type, left_type.width)
        # "contract" lets a product and a sum fuse into one instruction. Nothing is reordered.
        return getattr(builder, instruction)(args[0], right, flags=("contract",))

    type_callable(operation)(lambda typingctx: result_type)
    lower_builtin(operation, VectorType, VectorType)(codegen)
    lower_builtin(operation, VectorType, types.Number)(codegen)


_register_operator(operator.add, "fadd")
_register_operator(operator.iadd, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.isub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.imul, "fmul")
