"""The inner loops of a softmax over consecutive rows, which the table's kernels and attention share.

Logits live in a flat buffer that is read and written a vector at a time. So a buffer for `size` rows needs
`size + VECTOR_WIDTH` numbers.
"""

import numba
import numpy as np

from distgrow.jit.annotations import FloatArray, RowArray, Vector
from distgrow.jit.compiling import INLINE
from distgrow.jit.constants import MASKED
from distgrow.jit.simd import (
    VECTOR_WIDTH,
    as_exponent,
    clamp_min,
    load,
    prefetch,
    reduce_sum,
    store,
    zero_vector,
)

NO_ROW = -1  # for `skip` and `prefetch_start`
_LOG2_E = 1.4426950408889634
_MIN_EXPONENT = -80.0  # keeps powers of two far from the subnormal numbers
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves round(x) + 127, a float's exponent, in the lowest bits


@numba.njit(**INLINE)
def compute_logits(
    query: Vector, rows: RowArray, bias: FloatArray, start: int, size: int, skip: int, out: FloatArray
) -> np.float32:
    """out[i] = rows[start + i]·query + bias[start + i] for i < size. Returns the largest.

    The row `skip` gets `MASKED`, and so does the padding after the last row.
    """
    max_logit = np.float32(MASKED)
    for i in range(size):
        row = start + i
        logit = np.float32(MASKED) if row == skip else reduce_sum(load(rows, row) * query) + bias[row]
        out[i] = logit
        # In this form it compiles to one instruction. A branch would often be mispredicted.
        max_logit = logit if logit > max_logit else max_logit
    store(out, size, MASKED)
    return max_logit


@numba.njit(**INLINE)
def exp_and_sum(logits: FloatArray, size: int, shift: np.float32, out: FloatArray) -> np.float32:
    """out[i] = exp(logits[i] − shift) for i < size. Returns their sum. `out` may be `logits`.

    No logit may exceed `shift`. The relative error is 2e-7.
    """
    sums = zero_vector(logits)
    for i in range(0, size, VECTOR_WIDTH):
        # exp(x) = 2^exponent = 2^round(exponent) · 2^fraction
        exponent = clamp_min((load(logits, i) - shift) * _LOG2_E, _MIN_EXPONENT)
        rounded = exponent + _ROUNDER
        fraction = exponent - (rounded - _ROUNDER)
        # Taylor's series of 2^fraction, by Horner's rule.
        series = fraction * 1.5403530e-4 + 1.3333558e-3
        series = series * fraction + 9.6181291e-3
        series = series * fraction + 5.5504109e-2
        series = series * fraction + 2.4022651e-1
        series = series * fraction + 6.9314718e-1
        series = series * fraction + 1.0
        exponential = series * as_exponent(rounded)
        store(out, i, exponential)
        sums += exponential
    return reduce_sum(sums)


@numba.njit(**INLINE)
def weighted_sum(weights: FloatArray, rows: RowArray, start: int, size: int, prefetch_start: int) -> Vector:
    """Σ weights[i]·rows[start + i] over i < size. Meanwhile it prefetches the rows from `prefetch_start`."""
    # Two sums, so that neither addition waits for the one before it.
    even = zero_vector(rows)
    odd = zero_vector(rows)
    for i in range(0, size - 1, 2):
        if prefetch_start >= 0:
            prefetch(rows, prefetch_start + i)
            prefetch(rows, prefetch_start + i + 1)
        even += load(rows, start + i) * weights[i]
        odd += load(rows, start + i + 1) * weights[i + 1]
    if size % 2:
        even += load(rows, start + size - 1) * weights[size - 1]
    return even + odd
