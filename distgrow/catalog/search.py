"""What a search of the catalog starts from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from distgrow.catalog.blocks import Tile
from distgrow.catalog.table import Table
from distgrow.catalog.team import upload

# log P(row | cluster, user) [blocks, queries, rows] on a tile, given each query's user and cluster.
WithinCluster = Callable[[Tile, np.ndarray, np.ndarray], Tensor]


@dataclass(frozen=True)
class Search:
    """Some users' distributions over the catalog. It is the same on every worker."""

    top: Tensor  # [users, tops] log P(top cluster | user)
    queries: Tensor  # [users, levels, dim] for the levels that are a softmax
    within: WithinCluster | None = None  # by default, items are a softmax of the last query

    def __getitem__(self, users: np.ndarray) -> "Search":
        which, within = upload(users, self.top.device), self.within
        renumbered = within and (lambda tile, some, clusters: within(tile, users[some], clusters))
        return Search(self.top[which], self.queries[which], renumbered)

    def one_by_one(self, table: Table) -> bool:
        """Whether the Numba kernels apply."""
        return self.within is None and table.kernel == "numba" and table.span.size == 1

    def on_device(self, table: Table) -> bool:
        """Whether Triton's kernel does."""
        return self.within is None and table.kernel == "triton" and table.span.size == 1
