"""Each item's strongest neighbours and its statistics. They lie on the worker that holds the item's row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from distgrow.data.arrays import offsets_of, ranges
from distgrow.data.histories import Histories
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.partition.tree import Tree
from distgrow.rescoring import counting
from distgrow.rescoring.recipe import Decay, Recipe
from distgrow.rescoring.statistics import STATISTICS, count_statistics

CHUNK_ROWS = 1 << 18  # a shard of up to twice as many stays in one chunk, which is the quickest to read
PASS_EVENTS = 1 << 26  # one pass over the log indexes this many, or eight for each row if that is more


class TransitionChunk(NamedTuple):
    """The counts of the items in consecutive rows of the table. Each chunk is stored as one file."""

    row_start: int
    offsets: np.ndarray  # [rows + 1] into `entries`
    entries: np.ndarray  # as in `counting.Neighbours`
    late: np.ndarray  # [rows] likewise
    # What the recipe may add: neighbours by counts that fade, and [rows, STATISTICS].
    recent_offsets: np.ndarray | None = None
    recent_entries: np.ndarray | None = None
    statistics: np.ndarray | None = None

    @property
    def row_end(self) -> int:
        return self.row_start + len(self.late)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: field for name, field in self._asdict().items() if isinstance(field, np.ndarray)}

    def neighbours(self, recent: bool) -> tuple[np.ndarray, np.ndarray]:
        """The offsets and the entries."""
        if not recent:
            return self.offsets, self.entries
        assert self.recent_offsets is not None and self.recent_entries is not None
        return self.recent_offsets, self.recent_entries


def events_per_pass(rows: float) -> float:
    """How many events one pass over the log indexes, for a shard of this many rows."""
    return max(PASS_EVENTS, 8 * rows)


def counted(
    tree: Tree, row_start: int, row_end: int, training: Histories, recipe: Recipe, now: float | None
) -> Iterator[TransitionChunk]:
    """Count for these rows, a chunk at a time. Several chunks share one pass over the log."""
    for bounds in _passes(tree, row_start, row_end):
        pass_start = bounds[0][0]
        pass_end = bounds[-1][1]
        occurrences = counting.Occurrences.of(training, tree.row, pass_start, pass_end)
        decay: Decay | None = recipe.recent(now)
        recent_occurrences = None
        if decay is not None:
            recent_occurrences = counting.Occurrences.of(training, tree.row, pass_start, pass_end, decay)
        statistics = None
        if recipe.history:
            statistics = count_statistics(training, tree.row, pass_start, pass_end, recipe, now)

        for start, end in bounds:
            numbers = np.arange(start, end) - pass_start
            neighbours = counting.strongest(occurrences, numbers, tree)
            chunk = TransitionChunk(start, offsets_of(neighbours.sizes), neighbours.entries, neighbours.late)
            if recent_occurrences is not None:
                recent = counting.strongest(recent_occurrences, numbers, tree)
                chunk = chunk._replace(recent_offsets=offsets_of(recent.sizes), recent_entries=recent.entries)
            if statistics is not None:
                chunk = chunk._replace(statistics=statistics[numbers])
            yield chunk


def _passes(tree: Tree, row_start: int, row_end: int) -> Iterator[list[tuple[int, int]]]:
    """For each pass over the log, where its chunks' rows start and end."""
    rows = row_end - row_start
    chunk_rows = CHUNK_ROWS if rows > 2 * CHUNK_ROWS else 2 * CHUNK_ROWS
    bounds = list(itertools.pairwise([*range(row_start, row_end, chunk_rows), row_end]))
    chunk_events = [tree.count[start:end].sum(where=tree.item[start:end] >= 0) for start, end in bounds]
    events_before = offsets_of(np.array(chunk_events, np.int64))[:-1]
    pass_of_chunk = events_before // events_per_pass(rows)
    for pass_number in np.unique(pass_of_chunk):
        yield [bounds[chunk] for chunk in np.flatnonzero(pass_of_chunk == pass_number)]


@dataclass(frozen=True)
class Transitions:
    """The counts of every item, sharded like the table.

    Its methods are collectives: every worker asks for the same rows, and gets all of them.
    """

    table: ShardedEmbedding
    chunks: list[TransitionChunk]  # they cover this worker's shard, and may reach beyond it
    release_pages: Callable[[], None] | None = None  # of the files that the chunks are mapped from

    def __reduce__(self) -> tuple[type, tuple[ShardedEmbedding, list[TransitionChunk]]]:
        """A pickled copy holds its chunks in memory, so it has no pages to release."""
        return Transitions, (self.table, self.chunks)

    def entries(self, rows: np.ndarray, recent: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`entries, start, stop`: the neighbours of `rows[i]` are `entries[start[i]:stop[i]]`."""
        if self._is_one_local_chunk:
            offsets, entries = self.chunks[0].neighbours(recent)
            return entries, offsets[rows], offsets[rows + 1]

        distinct_rows, inverse = np.unique(rows, return_inverse=True)
        local_sizes = np.zeros(len(distinct_rows), np.int64)
        local_entries = [np.empty(0, np.int64)]
        for chunk, held, chunk_rows in self._local_rows(distinct_rows):
            offsets, entries = chunk.neighbours(recent)
            local_sizes[held] = offsets[chunk_rows + 1] - offsets[chunk_rows]
            local_entries.append(entries[ranges(offsets[chunk_rows], local_sizes[held])])

        offsets = offsets_of(self._all_reduce(local_sizes))
        entries = np.zeros(offsets[-1], np.int64)
        entries[ranges(offsets[:-1], local_sizes)] = np.concatenate(local_entries)
        return self._all_reduce(entries), offsets[inverse], offsets[inverse + 1]

    def late(self, rows: np.ndarray) -> np.ndarray:
        """Each row's events, each halved for every later event of its user."""
        return self._values("late", rows, ())

    def statistics(self, rows: np.ndarray) -> np.ndarray:
        """[..., STATISTICS]."""
        return self._values("statistics", rows, (STATISTICS,))

    def _values(self, name: str, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if self._is_one_local_chunk:
            return getattr(self.chunks[0], name).take(rows, axis=0)
        distinct_rows, inverse = np.unique(rows, return_inverse=True)
        values = np.zeros((len(distinct_rows), *shape), np.float32)
        for chunk, held, chunk_rows in self._local_rows(distinct_rows):
            values[held] = getattr(chunk, name)[chunk_rows]
        return self._all_reduce(values)[inverse]

    @property
    def _is_one_local_chunk(self) -> bool:
        return self.table.comm.world_size == 1 and len(self.chunks) == 1

    def _local_rows(self, rows: np.ndarray) -> Iterator[tuple[TransitionChunk, slice, np.ndarray]]:
        """Each chunk, the slice of the sorted `rows` that this worker holds in it, and their places there."""
        for chunk in self.chunks:
            row_start = max(chunk.row_start, self.table.row_start)
            row_end = min(chunk.row_end, self.table.row_end)
            first, last = np.searchsorted(rows, (row_start, row_end))
            if first < last:
                yield chunk, slice(first, last), rows[first:last] - chunk.row_start
                if self.release_pages:
                    self.release_pages()

    def _all_reduce(self, local: np.ndarray) -> np.ndarray:
        """Each worker has filled in its own rows and left zeros elsewhere, so the sum has every row."""
        return self.table.comm.all_reduce(torch.from_numpy(local)).numpy()
