"""A top-k list inside a kernel: arrays of scores and rows [k], best first, equal scores by rising row."""

import numba
import numpy as np

from distgrow.jit.annotations import IntArray
from distgrow.jit.compiling import INLINE


@numba.njit(**INLINE)
def insert(scores: np.ndarray, rows: IntArray, score: float | np.floating, row: int) -> None:
    """Put a row into the list if it beats the last entry, which then drops out."""
    k = len(scores)
    position = k
    while position > 0:
        above = position - 1
        beats_above = score > scores[above] or (score == scores[above] and row < rows[above])
        if not beats_above:
            break
        if position < k:
            scores[position] = scores[above]
            rows[position] = rows[above]
        position = above
    if position < k:
        scores[position] = score
        rows[position] = row
