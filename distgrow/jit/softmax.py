"""The steps that the Numba kernels share: a softmax over consecutive rows, and a top-k list."""

from typing import Any

import numba
import numpy as np

from distgrow.jit.compiling import INLINE
from distgrow.jit.constants import MASKED
from distgrow.jit.simd import STRIDE, as_exponent, at_least, load, prefetch, store, total, zeros

Array = np.ndarray
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves round(x) + 127, a float's exponent, in the lowest bits


@numba.njit(**INLINE)
def logits_of(query: Any, rows: Array, bias: Array, low: int, size: int, skip: int, out: Array) -> Any:
    """out = rows·query + bias for `size` rows from `low`. Returns the largest. `out` needs `STRIDE` spare."""
    peak = np.float32(MASKED)
    for r in range(size):
        logit = np.float32(MASKED) if low + r == skip else total(load(rows, low + r) * query) + bias[low + r]
        out[r] = logit
        peak = logit if logit > peak else peak
    store(out, size, MASKED)
    return peak


@numba.njit(**INLINE)
def exponentiate(logits: Array, size: int, shift: Any, out: Array) -> Any:
    """out = exp(logits − shift), to 2e-7, for logits up to `shift`. Returns their sum."""
    sums = zeros(logits)
    for r in range(0, size, STRIDE):
        x = at_least((load(logits, r) - shift) * 1.4426950408889634, -80.0)
        rounded = x + _ROUNDER
        f = x - (rounded - _ROUNDER)
        series = ((f * 1.5403530e-4 + 1.3333558e-3) * f + 9.6181291e-3) * f + 5.5504109e-2  # of 2^f
        power = (((series * f + 2.4022651e-1) * f + 6.9314718e-1) * f + 1.0) * as_exponent(rounded)
        store(out, r, power)
        sums += power
    return total(sums)


@numba.njit(**INLINE)
def combine(coefficients: Array, rows: Array, low: int, size: int, ahead: int) -> Any:
    """coefficients·rows, in two sums so that neither waits for the other. Prefetches rows from `ahead`."""
    even, odd = zeros(rows), zeros(rows)
    for r in range(0, size - 1, 2):
        if ahead >= 0:
            prefetch(rows, ahead + r)
            prefetch(rows, ahead + r + 1)
        even += load(rows, low + r) * coefficients[r]
        odd += load(rows, low + r + 1) * coefficients[r + 1]
    if size % 2:
        even += load(rows, low + size - 1) * coefficients[size - 1]
    return even + odd


@numba.njit(**INLINE)
def insert(scores: Array, rows: Array, score: Any, row: int) -> None:
    """Offer a row to a list that is kept best first, equal scores in the order of their rows."""
    place = len(scores)
    while place and (score > scores[place - 1] or (score == scores[place - 1] and row < rows[place - 1])):
        place -= 1
        if place + 1 < len(scores):
            scores[place + 1], rows[place + 1] = scores[place], rows[place]
    if place < len(scores):
        scores[place], rows[place] = score, row
