"""Index arithmetic on runs of consecutive numbers, which ragged histories and clusters both need."""

import numpy as np


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """[2, 3] → [0, 2, 5]."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Starts [10, 20] and sizes [2, 3] → [10, 11, 20, 21, 22]."""
    offsets = offsets_of(sizes)
    return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])


def owners(sizes: np.ndarray) -> np.ndarray:
    """[2, 3] → [0, 0, 1, 1, 1]."""
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def containing(offsets: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The run that each place lies in."""
    return np.searchsorted(offsets, places, side="right") - 1


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of keys below 2³¹. Sorting key and place as one number is several times faster."""
    packed = keys.astype(np.int64)
    packed <<= 32
    packed |= np.arange(len(keys), dtype=np.uint32)
    packed.sort()
    packed &= 0xFFFFFFFF
    return packed


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group equal keys. Returns the sorted distinct keys, the keys' stable order, and each group's size."""
    order = stable_order(keys)
    ordered = keys[order]
    starts = np.flatnonzero(np.diff(ordered, prepend=-1))
    return ordered[starts], order, np.diff(starts, append=len(keys))
