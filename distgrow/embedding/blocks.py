"""Which rows of a shard meet which queries, and how such ragged work is cut into padded tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import chunk_slices, containing, distinct, offsets_of, owners, ranges
from distgrow.distributed.transfer import upload

# The most numbers in a tile's logits, or in its rows. On a CPU they then stay in cache.
_CPU_TILE_NUMBERS = 1 << 19
_GPU_TILE_NUMBERS = 1 << 26
_MIN_QUERIES = 16  # a block is not cut into fewer: they would not pay for reading its rows
_GPU_MIN_LOG2_ROWS = 6
_GPU_MIN_LOG2_QUERIES = 2
_LOG2_LIMIT = 64  # no size reaches 2⁶⁴, so two logarithms pack into one key


@dataclass(frozen=True)
class Blocks:
    """Ragged work on a shard. A block is some consecutive rows, and the queries that meet them.

    Block b has the rows `start[b] : start[b] + size[b]`, and the queries whose ids are
    `order[first[b] : first[b] + count[b]]`.
    """

    start: np.ndarray  # [blocks]
    size: np.ndarray  # [blocks]
    first: np.ndarray  # [blocks]
    count: np.ndarray  # [blocks]
    order: np.ndarray  # [queries]

    @staticmethod
    def of(start: np.ndarray, size: np.ndarray) -> Blocks:
        """Gather the queries that meet the same rows. Query q meets `size[q]` rows from `start[q]`."""
        block_starts, order, count = distinct(start)
        first = offsets_of(count)[:-1]
        return Blocks(block_starts, size[order[first]], first, count, order)

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, which: slice | np.ndarray) -> Blocks:
        return Blocks(self.start[which], self.size[which], self.first[which], self.count[which], self.order)

    def rows(self) -> np.ndarray:
        """The rows of all blocks, end to end."""
        return ranges(self.start, self.size)

    def split_rows(self, max_rows: int) -> tuple[Blocks, np.ndarray]:
        """The same work in blocks of at most `max_rows` rows, and each one's number within its old block."""
        parts = -(-self.size // max_rows)
        repeated = self[owners(parts)]
        part_number = _part_numbers(parts)
        rows_before = part_number * max_rows
        size = np.minimum(max_rows, repeated.size - rows_before)
        return replace(repeated, start=repeated.start + rows_before, size=size), part_number

    def covering(self, rows: np.ndarray) -> Blocks:
        """These blocks, and one without queries for each of the sorted, distinct `rows` that lies in none."""
        # A row before the first block gets the index −1, and so the appended stop.
        stop = np.append(self.start + self.size, 0)
        uncovered = rows[rows >= stop[containing(self.start, rows)]]
        positions = np.searchsorted(self.start, uncovered)
        return Blocks(
            start=np.insert(self.start, positions, uncovered),
            size=np.insert(self.size, positions, 1),
            first=np.insert(self.first, positions, 0),
            count=np.insert(self.count, positions, 0),
            order=self.order,
        )


@dataclass(frozen=True)
class Tile:
    """A batch of blocks of like shape, padded to [blocks, queries, rows] for one matrix product."""

    blocks: Blocks
    block_ids: np.ndarray  # [blocks] their indices in the `Blocks` that the tile was cut from
    device: torch.device

    @cached_property
    def real_rows(self) -> np.ndarray:
        """[blocks, rows] False for padding."""
        padded_size = max(1, self.blocks.size.max())
        return np.arange(padded_size) < self.blocks.size[:, None]

    @cached_property
    def real_queries(self) -> np.ndarray:
        """[blocks, queries] False for padding."""
        return np.arange(self.blocks.count.max()) < self.blocks.count[:, None]

    @cached_property
    def queries(self) -> np.ndarray:
        """[blocks, queries] the queries' ids. Padding repeats a block's first query."""
        offsets = np.where(self.real_queries, np.arange(self.real_queries.shape[1]), 0)
        return self.blocks.order[self.blocks.first[:, None] + offsets]

    @cached_property
    def _row_ids(self) -> Tensor:
        """[blocks, rows] the rows in the shard. Padding is row 0."""
        rows = self.blocks.start[:, None] + np.arange(self.real_rows.shape[1])
        return self.upload(np.where(self.real_rows, rows, 0))

    def upload(self, array: np.ndarray) -> Tensor:
        """An array as a tensor on the tile's device."""
        return upload(array, self.device)

    def take(self, values: Tensor) -> Tensor:
        """Gather the tile's rows: [shard's rows, ...] → [blocks, rows, ...]. The result may be a view."""
        if len(self.blocks) == 1 and self.blocks.size[0] > 0:
            start = self.blocks.start[0]
            return values[None, start : start + self.blocks.size[0]]
        return values.index_select(0, self._row_ids.flatten()).unflatten(0, self._row_ids.shape)

    def take_scalars(self, values: Tensor, padding: float) -> Tensor:
        """Gather a number for each row: [shard's rows] → [blocks, 1, rows], with `padding` filled in."""
        is_padding = self.upload(~self.real_rows)
        return self.take(values).masked_fill(is_padding, padding)[:, None]

    def unpad(self, values: Tensor, real: np.ndarray) -> Tensor:
        """[blocks, n, ...] → [real entries, ...], where `real` is `real_rows` or `real_queries`."""
        # Indexing by the mask itself would make the host wait for the GPU to count the entries.
        positions = self.upload(np.flatnonzero(real))
        return values.flatten(0, 1).index_select(0, positions)


def tiles(blocks: Blocks, device: torch.device, dim: int, min_rows: int = 1) -> Iterator[Tile]:
    """Cut the blocks that have queries into tiles of bounded size. A block's rows are never cut.

    Blocks are planned as if they had at least `min_rows` rows. Workers that hold parts of one cluster pass
    the size of the whole, so that all cut their queries alike.
    """
    budget = _GPU_TILE_NUMBERS if device.type == "cuda" else _CPU_TILE_NUMBERS
    block_ids = np.flatnonzero(blocks.count)
    log2_rows = _log2_bucket(np.maximum(blocks.size[block_ids], min_rows), device, _GPU_MIN_LOG2_ROWS)

    # Cut each block whose logits would exceed the budget into parts with fewer queries.
    max_queries = np.maximum(_MIN_QUERIES, budget >> log2_rows)
    parts = -(-blocks.count[block_ids] // max_queries)
    block_ids = np.repeat(block_ids, parts)
    log2_rows = np.repeat(log2_rows, parts)
    max_queries = np.repeat(max_queries, parts)
    queries_before = _part_numbers(parts) * max_queries
    repeated = blocks[block_ids]
    count = np.minimum(max_queries, repeated.count - queries_before)
    cut = replace(repeated, first=repeated.first + queries_before, count=count)

    # Batch the parts that fall into the same bucket of shapes.
    log2_queries = _log2_bucket(cut.count, device, _GPU_MIN_LOG2_QUERIES)
    _, by_bucket, bucket_sizes = distinct(log2_rows * _LOG2_LIMIT + log2_queries)
    for bucket_start, bucket_size in zip(offsets_of(bucket_sizes)[:-1], bucket_sizes, strict=True):
        bucket = by_bucket[bucket_start : bucket_start + bucket_size]
        rows = 1 << log2_rows[bucket[0]]
        queries = 1 << log2_queries[bucket[0]]
        blocks_per_tile = max(1, budget // (rows * max(queries, dim)))
        for chunk in chunk_slices(len(bucket), blocks_per_tile):
            members = bucket[chunk]
            yield Tile(cut[members], block_ids[members], device)


def _part_numbers(parts: np.ndarray) -> np.ndarray:
    """[2, 3] → [0, 1, 0, 1, 2]."""
    return ranges(np.zeros_like(parts), parts)


def _log2_bucket(sizes: np.ndarray, device: torch.device, gpu_minimum: int) -> np.ndarray:
    """log₂ of the power of two that each size is rounded up to.

    A GPU minds launches more than padding, so it gets fewer buckets: powers of four, from 2^gpu_minimum.
    """
    log2 = np.ceil(np.log2(sizes)).astype(np.int64)
    if device.type != "cuda":
        return log2
    return np.maximum(log2 + log2 % 2, gpu_minimum)
