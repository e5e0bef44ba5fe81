"""The types of kernels' arguments. They are for readers and mypy: Numba infers its own."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
IntArray = NDArray[np.integer]
BoolArray = NDArray[np.bool_]
RowArray = NDArray[np.void]  # from `rows.rows_of`: each element is a whole row of fp32 or bf16 numbers


class Vector(Protocol):
    """Some fp32 numbers in SIMD registers, as `simd.load` returns them. It exists only inside a kernel.

    Arithmetic is elementwise. The right operand may be a scalar, and the left one may not.
    """

    def __add__(self, other: Vector | float | np.float32) -> Vector: ...

    def __sub__(self, other: Vector | float | np.float32) -> Vector: ...

    def __mul__(self, other: Vector | float | np.float32) -> Vector: ...
