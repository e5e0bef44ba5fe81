"""Each item's strongest neighbours. They lie on the worker that holds the item's row of the table."""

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

PIECE_ROWS = 1 << 18  # up to twice as many stay in one piece, which is the quickest to read
PASS_EVENTS = 1 << 26  # one pass over the log lists this many, or eight for each row if that is more


class Piece(NamedTuple):
    low: int  # its first row
    offsets: np.ndarray  # [rows + 1] into `entries`
    entries: np.ndarray  # as `counting.strongest` gives them
    late: np.ndarray  # [rows] an item's events, each halved for every later one of its user


def counted(tree: Tree, low: int, high: int, training: Histories) -> Iterator[Piece]:
    edges = [*range(low, high, PIECE_ROWS if high - low > 2 * PIECE_ROWS else 2 * PIECE_ROWS), high]
    events = [tree.count[a:b].sum(where=tree.item[a:b] >= 0) for a, b in itertools.pairwise(edges)]
    passes = offsets_of(np.array(events, np.int64))[:-1] // max(PASS_EVENTS, 8 * (high - low))
    for number in np.unique(passes):
        spans = [(edges[n], edges[n + 1]) for n in np.flatnonzero(passes == number)]
        first = spans[0][0]
        occurrences = counting.Occurrences.of(training, tree.row, first, spans[-1][1])
        for a, b in spans:
            yield _piece(a, *counting.strongest(occurrences, np.arange(a, b) - first, tree))


def _piece(low: int, sizes: np.ndarray, entries: np.ndarray, late: np.ndarray) -> Piece:
    return Piece(low, offsets_of(sizes), entries, late)


@dataclass(frozen=True)
class Transitions:
    """Every worker asks for the same rows, and gets all of them."""

    table: ShardedEmbedding
    pieces: list[Piece]  # they cover this shard
    release: Callable[[], None] | None = None  # of the pages that a request has read

    def __reduce__(self) -> tuple[type, tuple[ShardedEmbedding, list[Piece]]]:
        """A copy holds its pieces in memory, so it has no pages to release."""
        return Transitions, (self.table, self.pieces)

    def _held(self, rows: np.ndarray) -> Iterator[tuple[Piece, slice, np.ndarray]]:
        """Each piece, the stretch of the sorted `rows` that this worker holds in it, and their places."""
        for piece in self.pieces:
            span = max(piece.low, self.table.row_start), min(piece.low + len(piece.late), self.table.row_end)
            first, last = np.searchsorted(rows, span)
            if first < last:
                yield piece, slice(first, last), rows[first:last] - piece.low
                if self.release:
                    self.release()

    def _whole(self, mine: np.ndarray) -> np.ndarray:
        return self.table.comm.all_reduce(torch.from_numpy(mine)).numpy()

    @property
    def _at_hand(self) -> bool:
        return self.table.comm.world_size == len(self.pieces) == 1

    def fetch(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Entries, and where those of each row start and stop."""
        if self._at_hand:
            return self.pieces[0].entries, self.pieces[0].offsets[rows], self.pieces[0].offsets[rows + 1]
        wanted, places = np.unique(rows, return_inverse=True)
        sizes, found = np.zeros(len(wanted), np.int64), [np.empty(0, np.int64)]
        for piece, which, at in self._held(wanted):
            sizes[which] = piece.offsets[at + 1] - piece.offsets[at]
            found.append(piece.entries[ranges(piece.offsets[at], sizes[which])])
        offsets = offsets_of(self._whole(sizes))
        entries = np.zeros(offsets[-1], np.int64)
        entries[ranges(offsets[:-1], sizes)] = np.concatenate(found)
        return self._whole(entries), offsets[places], offsets[places + 1]

    def late(self, rows: np.ndarray) -> np.ndarray:
        if self._at_hand:
            return self.pieces[0].late[rows]
        wanted, places = np.unique(rows, return_inverse=True)
        late = np.zeros(len(wanted), np.float32)
        for piece, which, at in self._held(wanted):
            late[which] = piece.late[at]
        return self._whole(late)[places]
