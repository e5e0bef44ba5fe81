"""What a head gives the search of the catalog, and what the search shows it of the clusters it opens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from distgrow.distributed.sampling import draw_column
from distgrow.distributed.transfer import upload
from distgrow.embedding.blocks import Tile
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.jit.constants import MASKED

# From a tile, and each of its queries' user and cluster [blocks, queries], to
# log P(row | cluster, user) [blocks, queries, rows].
WithinCluster = Callable[[Tile, np.ndarray, np.ndarray], Tensor]


@dataclass(frozen=True)
class Queries:
    """Some users' distributions over the catalog. Every worker holds the same."""

    top: Tensor  # [users, tops] log P(top cluster | user)
    queries: Tensor  # [users, levels, dim] for the levels that are a softmax
    within: WithinCluster | None = None  # by default, a cluster's items are a softmax of the last query

    def __getitem__(self, users: np.ndarray) -> Queries:
        index = upload(users, self.top.device)
        within = None if self.within is None else partial(_within_for_users, self.within, users)
        return Queries(self.top[index], self.queries[index], within)


def _within_for_users(
    within: WithinCluster, chosen: np.ndarray, tile: Tile, users: np.ndarray, clusters: np.ndarray
) -> Tensor:
    return within(tile, chosen[users], clusters)


class OpenClusters:
    """The rows of a tile's clusters, with sums and draws that cover a whole cluster even where it is split.

    Values over the rows are [blocks, queries, rows]. A column [blocks, queries, 1] picks one row for each
    query, and is −1 on the workers that do not hold that row.
    """

    def __init__(self, table: ShardedEmbedding, tile: Tile, clusters: np.ndarray) -> None:
        self._tile = tile
        self._shard_group = table.shard_group
        self.vectors = tile.take(table.shard.weight).float()  # [blocks, rows, dim]
        self.bias = self.take(table.shard.bias, MASKED)  # [blocks, 1, rows]
        self.size = tile.upload(
            table.tree.size[clusters][..., None]
        )  # [blocks, queries, 1] of whole clusters
        last_row = table.tree.start[clusters + 1] - 1 - table.row_start
        # Of each cluster's last row. It lies outside the tile on a worker that does not hold that row.
        self.last_column = tile.upload((last_row - tile.blocks.start[:, None])[..., None])

    def take(self, values: Tensor, padding: float) -> Tensor:
        """[shard's rows] → [blocks, 1, rows]."""
        return self._tile.take_scalars(values, padding)

    def add_parts(self, values: Tensor) -> Tensor:
        """The sum of `values` over the parts of a split cluster."""
        return self._shard_group.all_reduce(values)

    def total(self, values: Tensor) -> Tensor:
        """[blocks, queries, rows] → [blocks, queries, 1]."""
        return self.add_parts(values.sum(2, keepdim=True))

    def draw(self, weights: Tensor, uniform: Tensor) -> Tensor:
        """A column, in proportion to `weights`."""
        return draw_column(self._shard_group, weights, uniform)

    def vectors_at(self, column: Tensor) -> Tensor:
        """[blocks, queries, dim]."""
        index = column.clamp_min(0).expand(-1, -1, self.vectors.shape[2])
        return self.add_parts(self.vectors.gather(1, index).masked_fill_(column < 0, 0))
