"""Index arithmetic on runs of consecutive numbers, which ragged histories and clusters both need."""

from collections.abc import Iterator

import numpy as np

CHUNK_SIZE = 1 << 22  # elements of a long array that are worked on at a time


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


def chunk_slices(length: int, most: int | None = None) -> Iterator[slice]:
    most = most or CHUNK_SIZE
    return (slice(at, min(length, at + most)) for at in range(0, length, most))


def runs_within(sizes: np.ndarray, most: int) -> list[slice]:
    """Consecutive runs, gathered so that all but the last of each gathering fit in `most`."""
    firsts = np.flatnonzero(np.diff(offsets_of(sizes)[:-1] // most, prepend=-1)).tolist()
    return [slice(first, last) for first, last in zip(firsts, [*firsts[1:], len(sizes)], strict=False)]


def largest(values: np.ndarray, most: int) -> np.ndarray:
    """The places of the largest values, in falling order; equal ones in the order of their places."""
    best = np.empty(0, np.int64)
    for stretch in chunk_slices(len(values), max(CHUNK_SIZE, 4 * most)):
        least = values[best[-1]] if len(best) == most > 0 else -np.inf
        some = values[stretch]
        bar = np.partition(some, -most)[-most] if 0 < most < len(some) else -np.inf
        best = np.append(best, np.flatnonzero((some > least) & (some >= bar)) + stretch.start)
        best = best[np.argsort(-values[best], kind="stable")[:most]]
    return best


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
