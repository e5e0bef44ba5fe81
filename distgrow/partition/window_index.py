"""Which windows each item is in: a sparse matrix of items by windows, and its two products in Numba."""

import numba
import numpy as np
import torch

from distgrow.data.arrays import offsets_of, owners, ranges
from distgrow.data.histories import Histories
from distgrow.jit.annotations import IntArray
from distgrow.jit.compiling import parallel_kernel
from distgrow.jit.simd import prefetch_matrix_row

_PREFETCH_DISTANCE = 12  # windows whose vectors are on their way to the cache


class WindowIndex:
    """An inverted index of one worker's windows, with an entry for each item that is in any of them.

    Entry n says that `items[n]` is in the windows `_windows[_offsets[n] : _offsets[n + 1]]`.
    """

    def __init__(self, chunks: list[Histories]) -> None:
        """Each history in `chunks` is a window. The list is emptied, to free its memory early."""
        keys = np.empty(sum(int(chunk.lengths.sum()) for chunk in chunks), np.int64)  # item << 32 | window
        filled = 0
        self.window_count = 0
        while chunks:
            chunk = chunks.pop()
            chunk_keys = chunk.events().astype(np.int64) << 32
            chunk_keys |= owners(chunk.lengths) + self.window_count
            keys[filled : filled + len(chunk_keys)] = chunk_keys
            filled += len(chunk_keys)
            self.window_count += len(chunk)
        keys.sort()

        windows, items = keys.view(np.int32).reshape(-1, 2).T  # the lower half of a key comes first
        is_boundary = np.ones(len(items) + 1, bool)
        is_boundary[1:-1] = items[1:] != items[:-1]
        self._offsets = np.flatnonzero(is_boundary)
        self._windows = windows.copy()
        self.items = items[self._offsets[:-1]]

    def sum_windows(self, entries: np.ndarray, window_vectors: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` [entries, width] with the sum of each entry's `window_vectors` [windows, width]."""
        windows, offsets = self._select(entries)
        _gather_kernel(window_vectors, windows, offsets, out, torch.get_num_threads())

    def add_to_windows(self, entries: np.ndarray, vectors: np.ndarray, window_vectors: np.ndarray) -> None:
        """Add each entry's row of `vectors` [entries, width] to its `window_vectors` [windows, width]."""
        windows, offsets = self._select(entries)
        _scatter_kernel(vectors, windows, offsets, window_vectors, torch.get_num_threads())

    def _select(self, entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The windows of some entries, end to end, and the offsets among them [entries + 1]."""
        sizes = self._offsets[entries + 1] - self._offsets[entries]
        are_consecutive = len(entries) > 0 and (np.diff(entries) == 1).all()
        if are_consecutive:  # a view will do
            windows = self._windows[self._offsets[entries[0]] : self._offsets[entries[-1] + 1]]
        else:
            windows = self._windows[ranges(self._offsets[entries], sizes)]
        return windows, offsets_of(sizes)


@parallel_kernel
def _gather_kernel(
    window_vectors: IntArray, windows: IntArray, offsets: IntArray, out: IntArray, threads: int
) -> None:
    """out[n] = Σ window_vectors[windows[offsets[n] : offsets[n + 1]]]. Each thread takes a range of n."""
    for thread in numba.prange(threads):
        begin = len(out) * np.int64(thread) // threads
        end = len(out) * (np.int64(thread) + 1) // threads
        for entry in range(begin, end):
            total = out[entry]
            for column in range(len(total)):
                total[column] = 0
            for position in range(offsets[entry], offsets[entry + 1]):
                upcoming = min(position + _PREFETCH_DISTANCE, len(windows) - 1)
                prefetch_matrix_row(window_vectors, windows[upcoming])
                window_vector = window_vectors[windows[position]]
                for column in range(len(total)):
                    total[column] += window_vector[column]


@parallel_kernel
def _scatter_kernel(
    vectors: IntArray, windows: IntArray, offsets: IntArray, window_vectors: IntArray, threads: int
) -> None:
    """window_vectors[windows[offsets[n] : offsets[n + 1]]] += vectors[n], for every n.

    Each thread takes a range of the windows, so that no two write to the same one.
    """
    for thread in numba.prange(threads):
        begin = len(window_vectors) * np.int64(thread) // threads
        end = len(window_vectors) * (np.int64(thread) + 1) // threads

        # List this thread's pairs of a window and an entry. A branch here would be mispredicted often, so
        # every pair is written, and the next one overwrites it if it is another thread's.
        pairs = np.empty((len(windows) + 1, 2), np.int32)
        pair_count = 0
        for entry in range(len(vectors)):
            for position in range(offsets[entry], offsets[entry + 1]):
                window = windows[position]
                pairs[pair_count, 0] = window
                pairs[pair_count, 1] = entry
                is_own = (begin <= window) & (window < end)
                pair_count += int(is_own)

        for pair in range(pair_count):
            upcoming = min(pair + _PREFETCH_DISTANCE, pair_count - 1)
            prefetch_matrix_row(window_vectors, pairs[upcoming, 0])
            window_vector = window_vectors[pairs[pair, 0]]
            vector = vectors[pairs[pair, 1]]
            for column in range(len(vector)):
                window_vector[column] += vector[column]
