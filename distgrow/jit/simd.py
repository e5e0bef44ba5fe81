"""A row of floats as one Numba value, which lives in vector registers.

LLVM does not vectorise loops over short rows of unknown width well. `rows_of` puts the width into an array's
type, and `load` then gives a value that takes +, − and ·, and that LLVM maps onto any CPU's vector unit.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from distgrow.jit.constants import DITHER

STRIDE = 16  # the lanes that `load` and `store` move in a flat array of floats


@functools.cache
def _record(kind: np.dtype, width: int) -> np.dtype:
    return np.dtype([("lanes", kind, (width,))])


@contextmanager
def rows_named_by_width() -> Iterator[None]:
    """While a kernel compiles, under Numba's compiler lock.

    Numba names a record by a number that each process gives out anew. Helpers that two processes have
    cached for two widths could then share a symbol, and a process that loads both would run the wrong one.
    """
    numbered = vars(types.Record)["mangling_args"]

    def symbol_of(record: types.Record) -> tuple[str, tuple[Any, ...]]:
        if "lanes" not in record.fields:
            return numbered.fget(record)
        lanes: Any = record.typeof("lanes")
        return "Row", (lanes.dtype, *lanes.shape)

    types.Record.mangling_args = property(symbol_of)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        types.Record.mangling_args = numbered  # type: ignore[method-assign]


def rows_of(tensor: torch.Tensor) -> np.ndarray:
    """A flat view of a contiguous fp32 or bf16 tensor, with one element for each run of its last axis."""
    array = (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
    return np.frombuffer(array, _record(array.dtype, array.shape[-1]))


class Lanes(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes({count})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(ir.FloatType(), kind.count))


def _layout(array: Any) -> tuple[int, bool]:
    """How many lanes an array moves at a time, and whether it holds bf16."""
    if array.dtype == types.float32:
        return STRIDE, False
    row = array.dtype.typeof("lanes")
    return row.shape[0], row.dtype == types.int16


def _integers(bits: int, count: int, value: int = 0) -> Any:
    return ir.Constant(ir.VectorType(ir.IntType(bits), count), [value] * count)


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    count, half = _layout(signature.args[0])
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    stored = ir.VectorType(ir.IntType(16) if half else ir.FloatType(), count)
    return builder.bitcast(builder.gep(data, [values[1]]), stored.as_pointer())


def _spread(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    """A number in every lane. Lanes are returned as they are."""
    if isinstance(kind, Lanes):
        return value
    return _splat(builder, context.cast(builder, value, kind, types.float32), lanes.count)


def _splat(builder: Any, value: Any, count: int) -> Any:
    blank = ir.Constant(ir.VectorType(value.type, count), None)
    return builder.shuffle_vector(
        builder.insert_element(blank, value, ir.IntType(32)(0)), blank, _integers(32, count)
    )


def _intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(function)  # callers pass no typing context, which a type checker cannot know


@_intrinsic
def load(typing: Any, array: Any, place: Any) -> Any:
    count, half = _layout(array)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = builder.load(_address(context, builder, signature, values), align=2)
        if not half:
            return value
        shift = _integers(32, count, 16)
        wide = builder.shl(builder.zext(value, shift.type), shift)
        return builder.bitcast(wide, context.get_value_type(signature.return_type))

    return Lanes(count)(array, types.intp), emit


def _storing(context: Any, builder: Any, signature: Any, values: Any, carry: Callable[[Any], Any]) -> None:
    """`carry` gives what is added to the bits of floats before they are cut to bf16."""
    count, half = _layout(signature.args[0])
    stored = _spread(context, builder, values[2], signature.args[2], Lanes(count))
    if half:
        bits = builder.bitcast(stored, _integers(32, count).type)
        bits = builder.lshr(builder.add(bits, carry(bits)), _integers(32, count, 16))
        stored = builder.trunc(bits, _integers(16, count).type)
    builder.store(stored, _address(context, builder, signature, values), align=2)


@_intrinsic
def store(typing: Any, array: Any, place: Any, value: Any) -> Any:
    """`value` may be a number, for every lane. bf16 is rounded to nearest, ties to even."""
    count = _layout(array)[0]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def carry(bits: Any) -> Any:
            odd = builder.and_(builder.lshr(bits, _integers(32, count, 16)), _integers(32, count, 1))
            return builder.add(odd, _integers(32, count, 0x7FFF))

        _storing(context, builder, signature, values, carry)

    return types.none(array, types.intp, value), emit


@_intrinsic
def store_dithered(typing: Any, array: Any, place: Any, value: Any, rounding_seed: Any) -> Any:
    """bf16 is rounded as `RowStep` says."""
    count = _layout(array)[0]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def carry(bits: Any) -> Any:
            first = builder.add(builder.mul(values[1], values[1].type(count * DITHER)), values[3])
            steps = ir.Constant(bits.type, [lane * DITHER & 0xFFFF for lane in range(count)])
            every = _splat(builder, builder.trunc(first, ir.IntType(32)), count)
            return builder.and_(builder.add(every, steps), _integers(32, count, 0xFFFF))

        _storing(context, builder, signature, values, carry)

    return types.none(array, types.intp, value, types.intp), emit


def _hint(builder: Any, address: Any) -> None:
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(hint, [address, word(0), word(2), word(1)])


@_intrinsic
def prefetch(typing: Any, array: Any, place: Any) -> Any:
    """Ask for a row to be brought into the cache. The place need not exist."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        row = builder.bitcast(_address(context, builder, signature, values), cgutils.voidptr_t)
        for line in range(0, array.dtype.size, 64):
            _hint(builder, builder.gep(row, [ir.IntType(32)(line)]))

    return types.none(array, types.intp), emit


@_intrinsic
def prefetch_row(typing: Any, matrix: Any, place: Any) -> Any:
    """The same for a plain matrix."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        held = context.make_array(matrix)(context, builder, values[0])
        size = builder.extract_value(held.strides, 0)
        row = builder.gep(builder.bitcast(held.data, cgutils.voidptr_t), [builder.mul(size, values[1])])
        with cgutils.for_range_slice(builder, size.type(0), size, size.type(64)) as (line, _):
            _hint(builder, builder.gep(row, [line]))

    return types.none(matrix, types.intp), emit


@_intrinsic
def zeros(typing: Any, array: Any) -> Any:
    """As many lanes as `load` gives for this array."""
    lanes = Lanes(_layout(array)[0])
    return lanes(array), lambda context, *_: ir.Constant(context.get_value_type(lanes), None)


@_intrinsic
def total(typing: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), values[0].type])
        add = cgutils.get_or_insert_function(
            builder.module, kind, f"llvm.vector.reduce.fadd.v{lanes.count}f32"
        )
        return builder.call(add, [ir.FloatType()(-0.0), values[0]], fastmath=("reassoc",))

    return types.float32(lanes), emit


@_intrinsic
def at_least(typing: Any, lanes: Any, least: Any) -> Any:
    """NaN stays NaN."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        floor = _spread(context, builder, values[1], least, lanes)
        return builder.select(builder.fcmp_ordered("<", values[0], floor), floor, values[0])

    return lanes(lanes, least), emit


@_intrinsic
def as_exponent(typing: Any, lanes: Any) -> Any:
    """Move each float's lowest bits into its exponent."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shift = _integers(32, lanes.count, 23)
        return builder.bitcast(builder.shl(builder.bitcast(values[0], shift.type), shift), values[0].type)

    return lanes(lanes), emit


@_intrinsic
def swap_pairs(typing: Any, lanes: Any) -> Any:
    order = ir.Constant(_integers(32, lanes.count).type, [lane ^ 1 for lane in range(lanes.count)])
    return lanes(lanes), lambda _, builder, __, values: builder.shuffle_vector(values[0], values[0], order)


def _define(operation: Any, instruction: str) -> None:
    """Lanes on the left; lanes or a number on the right. Products may fuse, but nothing is reordered."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        right = _spread(context, builder, values[1], signature.args[1], signature.args[0])
        return getattr(builder, instruction)(values[0], right, flags=("contract",))

    type_callable(operation)(lambda _: lambda left, right: left if isinstance(left, Lanes) else None)
    for right in (Lanes, types.Number):
        lower_builtin(operation, Lanes, right)(emit)


for _name in ("add", "sub", "mul"):
    _define(getattr(operator, _name), f"f{_name}")
    _define(getattr(operator, f"i{_name}"), f"f{_name}")
