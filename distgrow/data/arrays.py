"""Index arithmetic on ragged arrays: flat arrays that are cut into runs, such as each user's events."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

CHUNK_SIZE = 1 << 22  # elements of a long array that are worked on at a time


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Where each run starts, and the last one ends: [2, 3] → [0, 2, 5]."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Several `arange`s, end to end: starts [10, 20] and sizes [2, 3] → [10, 11, 20, 21, 22]."""
    offsets = offsets_of(sizes)
    return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])


def owners(sizes: np.ndarray) -> np.ndarray:
    """The run of each element: sizes [2, 3] → [0, 0, 1, 1, 1]."""
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def containing(offsets: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The run that each index lies in: offsets [0, 2, 5] and indices [1, 2] → [0, 1]."""
    return np.searchsorted(offsets, indices, side="right") - 1


def split_by_sizes(values: np.ndarray, sizes: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    """A view of each run."""
    return np.split(values, np.cumsum(sizes)[:-1])


def chunk_slices(length: int, most: int | None = None) -> Iterator[slice]:
    """Slices of `most` elements, or of `CHUNK_SIZE`, that cover an array. The last may be shorter."""
    most = most or CHUNK_SIZE
    return (slice(start, min(length, start + most)) for start in range(0, length, most))


def runs_within(sizes: np.ndarray, most: int) -> list[slice]:
    """Chunks of whole runs, as slices of `sizes`. Without its last run, each has under `most` elements."""
    chunk_of_run = offsets_of(sizes)[:-1] // most
    firsts = np.flatnonzero(np.diff(chunk_of_run, prepend=-1)).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise([*firsts, len(sizes)])]


def largest(values: np.ndarray, most: int) -> np.ndarray:
    """The indices of the `most` largest values, in falling order. Among equal ones the first wins."""
    best = np.empty(0, np.int64)
    for span in chunk_slices(len(values), max(CHUNK_SIZE, 4 * most)):
        chunk = values[span]
        # A candidate beats the worst of a full list, and is among its own chunk's largest.
        worst_so_far = values[best[-1]] if 0 < most == len(best) else -np.inf
        chunk_threshold = np.partition(chunk, -most)[-most] if 0 < most < len(chunk) else -np.inf
        candidates = np.flatnonzero((chunk > worst_so_far) & (chunk >= chunk_threshold))
        best = np.append(best, candidates + span.start)
        best = best[np.argsort(-values[best], kind="stable")[:most]]
    return best


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of keys below 2³¹. Sorting key and index as one number is several times faster."""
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


def group_by(group: np.ndarray, groups: int) -> tuple[np.ndarray, list[slice]]:
    """A stable order that brings each of a few groups together, and each group's slice of that order."""
    offsets = offsets_of(np.bincount(group, minlength=groups)).tolist()
    order = np.argsort(group.astype(np.min_scalar_type(groups)), kind="stable")  # a radix sort, up to 16 bits
    return order, [slice(start, stop) for start, stop in itertools.pairwise(offsets)]
