"""What a search of the catalog starts from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from distgrow.distributed.transfer import upload
from distgrow.embedding.blocks import Tile
from distgrow.embedding.sharded import ShardedEmbedding

# log P(row | cluster, user) [blocks, queries, rows] on a tile, given each query's user and cluster.
WithinCluster = Callable[[Tile, np.ndarray, np.ndarray], Tensor]


@dataclass(frozen=True)
class Queries:
    """Some users' distributions over the catalog. It is the same on every worker."""

    top: Tensor  # [users, tops] log P(top cluster | user)
    queries: Tensor  # [users, levels, dim] for the levels that are a softmax
    within: WithinCluster | None = None  # by default, items are a softmax of the last query

    def __getitem__(self, users: np.ndarray) -> "Queries":
        which, within = upload(users, self.top.device), self.within
        renumbered = within and (lambda tile, some, clusters: within(tile, users[some], clusters))
        return Queries(self.top[which], self.queries[which], renumbered)

    def one_by_one(self, table: ShardedEmbedding) -> bool:
        """Whether the Numba kernels apply."""
        return self.within is None and table.kernel == "numba" and table.shard_group.world_size == 1

    def on_device(self, table: ShardedEmbedding) -> bool:
        """Whether Triton's kernel does."""
        return self.within is None and table.kernel == "triton" and table.shard_group.world_size == 1
