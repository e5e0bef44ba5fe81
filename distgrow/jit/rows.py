"""A tensor as an array of rows, whose width is part of its type.

LLVM does not vectorise loops over short rows of unknown width well. So kernels get a matrix as a NumPy array
of records, one for each row. Numba then compiles a kernel for each width, and `simd.load` reads a whole row
as one vector.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numba import types

from distgrow.jit.annotations import RowArray

ROW_FIELD = "row_values"  # a record's only field


@functools.cache
def _row_dtype(element: np.dtype, width: int) -> np.dtype:
    return np.dtype([(ROW_FIELD, element, (width,))])


def rows_of(tensor: torch.Tensor) -> RowArray:
    """A contiguous fp32 or bf16 tensor [..., width] as a flat array of rows, in the same memory."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.int16)  # NumPy has no bf16
    array = tensor.numpy()
    return np.frombuffer(array, _row_dtype(array.dtype, array.shape[-1]))


@contextmanager
def rows_named_by_width() -> Iterator[None]:
    """Make Numba's symbols name a row's type by its element and width. Use it under Numba's compiler lock.

    Numba names a record by a number that each process gives out anew. Helpers that two processes have
    cached for two widths could then share a symbol, and a process that loads both would run the wrong one.
    """
    original = vars(types.Record)["mangling_args"]

    def mangling_args(record: types.Record) -> tuple[str, tuple[object, ...]]:
        if ROW_FIELD not in record.fields:
            return original.fget(record)
        row = record.typeof(ROW_FIELD)
        assert isinstance(row, types.NestedArray)
        return "Row", (row.dtype, *row.shape)

    types.Record.mangling_args = property(mangling_args)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        types.Record.mangling_args = original  # type: ignore[method-assign]
