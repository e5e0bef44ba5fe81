"""Which rows of a shard meet which queries, and how such ragged work is cut into padded tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import distinct, offsets_of, owners, ranges
from distgrow.distributed.transfer import upload


@dataclass(frozen=True)
class Blocks:
    """Block b is rows `start[b]` + range(`size[b]`) against queries `order[first[b]` + range(`count[b]`)]."""

    start: np.ndarray
    size: np.ndarray
    first: np.ndarray
    count: np.ndarray
    order: np.ndarray

    @staticmethod
    def of(start: np.ndarray, size: np.ndarray) -> Blocks:
        """Gather the queries that ask for the same rows. Arguments are [queries]."""
        starts, order, count = distinct(start)
        first = offsets_of(count)[:-1]
        return Blocks(starts, size[order[first]], first, count, order)

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, which: slice | np.ndarray) -> Blocks:
        return Blocks(self.start[which], self.size[which], self.first[which], self.count[which], self.order)

    def rows(self) -> np.ndarray:
        return ranges(self.start, self.size)

    def slabs(self, widest: int) -> tuple[Blocks, np.ndarray]:
        """The same work in blocks of at most `widest` rows, and each one's number within its old block."""
        pieces = -(-self.size // widest)
        whole, number = self[owners(pieces)], ranges(np.zeros_like(pieces), pieces)
        size = np.minimum(widest, whole.size - number * widest)
        return replace(whole, start=whole.start + number * widest, size=size), number

    def covering(self, rows: np.ndarray) -> Blocks:
        """These blocks, and one without queries for each of the sorted `rows` that lies in none."""
        stop = np.append(self.start + self.size, 0)
        rows = rows[rows >= stop[np.searchsorted(self.start, rows, side="right") - 1]]
        places = np.searchsorted(self.start, rows)
        start, size = np.insert(self.start, places, rows), np.insert(self.size, places, 1)
        return Blocks(
            start, size, np.insert(self.first, places, 0), np.insert(self.count, places, 0), self.order
        )


@dataclass(frozen=True)
class Tile:
    """Blocks of like shape, padded to [blocks, queries, rows]."""

    blocks: Blocks
    which: np.ndarray  # their places among all blocks
    device: torch.device

    @cached_property
    def real_rows(self) -> np.ndarray:
        return np.arange(max(1, self.blocks.size.max())) < self.blocks.size[:, None]

    @cached_property
    def real_queries(self) -> np.ndarray:
        return np.arange(self.blocks.count.max()) < self.blocks.count[:, None]

    @cached_property
    def queries(self) -> np.ndarray:
        """[blocks, queries]; padding repeats a block's first query."""
        return self.blocks.order[
            self.blocks.first[:, None] + self.real_queries * np.arange(self.blocks.count.max())
        ]

    @cached_property
    def _rows(self) -> Tensor:
        return self.up((self.blocks.start[:, None] + np.arange(self.real_rows.shape[1])) * self.real_rows)

    def up(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)

    def take(self, values: Tensor) -> Tensor:
        """[shard's rows, ...] → [blocks, rows, ...]."""
        if len(self.blocks) == 1 and self.blocks.size[0]:
            return values[None, self.blocks.start[0] : self.blocks.start[0] + self.blocks.size[0]]
        return values.index_select(0, self._rows.flatten()).unflatten(0, self._rows.shape)

    def take_scalars(self, values: Tensor, padding: float) -> Tensor:
        """[shard's rows] → [blocks, 1, rows]."""
        return self.take(values).masked_fill(self.up(~self.real_rows), padding)[:, None]

    def unpad(self, values: Tensor, real: np.ndarray) -> Tensor:
        """The entries that `real_rows` or `real_queries` marks, found on the host so that no GPU waits."""
        return values.flatten(0, 1).index_select(0, self.up(np.flatnonzero(real)))


def tiles(blocks: Blocks, device: torch.device, dim: int, width: int = 1) -> Iterator[Tile]:
    """Tiles of bounded size. Shards of one cluster pass its `width`, so that all cut their queries alike."""
    budget = 1 << (26 if device.type == "cuda" else 19)
    which = np.flatnonzero(blocks.count)
    rows = _power(np.maximum(blocks.size[which], width), device, 6)
    most = np.maximum(16, budget >> rows)  # fewer queries than this would not pay for reading the rows
    pieces = -(-blocks.count[which] // most)
    which, rows, most = (np.repeat(array, pieces) for array in (which, rows, most))
    done, whole = ranges(np.zeros_like(pieces), pieces) * most, blocks[which]
    cut = replace(whole, first=whole.first + done, count=np.minimum(most, whole.count - done))
    shapes, order, sizes = distinct(rows * 64 + _power(cut.count, device, 2))
    for shape, members in zip(shapes, np.split(order, np.cumsum(sizes)[:-1]), strict=False):
        together = max(1, (budget >> shape // 64) // max(1 << shape % 64, dim))
        for at in range(0, len(members), together):
            yield Tile(cut[members[at : at + together]], which[members[at : at + together]], device)


def _power(values: np.ndarray, device: torch.device, least: int) -> np.ndarray:
    """The power of two that values are padded to. A GPU minds launches more than padding."""
    power = np.ceil(np.log2(values)).astype(np.int64)
    return np.maximum(power + power % 2, least) if device.type == "cuda" else power
