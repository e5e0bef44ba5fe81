"""Exact top-k over the whole catalog, and the log probabilities of given items.

No item is likelier than its cluster, so a cluster's log probability is a bound on its items'. A search opens
the best clusters first, and ends when the next one is less likely than the k-th item found. Each worker
searches its own shard, and their lists are merged.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from distgrow.data.histories import Histories
from distgrow.embedding.queries import Queries
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.embedding.topk_batched import TiledTopK, select_best
from distgrow.embedding.topk_triton import TritonTopK


class TopKBackend(Protocol):
    """A search of one worker's shard. Rows are numbered as in the whole table."""

    def top_k(self, users: Queries, k: int, seen: np.ndarray, allowed: np.ndarray) -> tuple[Tensor, Tensor]:
        """The shard's best log probabilities and their rows [users, k]. A short list ends in −inf.

        `seen` holds the sorted keys `user << 32 | row` that are left out, and `allowed` is a mask [rows].
        """
        ...

    def log_probabilities(self, users: Queries, items: np.ndarray) -> np.ndarray:
        """Of given items [users, n]. An item of −1, or of another shard, gets −inf."""
        ...


def _backend(table: ShardedEmbedding, users: Queries) -> TopKBackend:
    # Only tiles take a head's own scores within a cluster, or a cluster that is spread over workers.
    needs_tiles = users.within is not None or table.shard_group.world_size > 1
    if needs_tiles or table.kernel == "torch":
        return TiledTopK(table)
    if table.kernel == "triton":
        return TritonTopK(table)
    from distgrow.embedding.topk_numba import NumbaTopK  # a GPU machine need not have Numba

    return NumbaTopK(table)


def top_k(
    table: ShardedEmbedding, users: Queries, k: int, left_out: Histories | None, allowed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Items and their log probabilities [users, k], best first. A short list ends in −1 and −inf.

    Every worker calls this, and gets the same result. `left_out` has items for each user, and `allowed`
    [rows] is from `Tree.reaching`. NaN ranks first, as +inf.
    """
    seen = np.empty(0, np.int64)
    if left_out is not None:
        seen = np.sort(left_out.keys(table.tree.row))
    scores, rows = _backend(table, users).top_k(users, k, seen, allowed)
    if table.comm.world_size > 1:
        # [workers, users, k] → [users, workers·k]
        all_scores = table.comm.all_gather(scores).transpose(0, 1).flatten(1)
        all_rows = table.comm.all_gather(rows).transpose(0, 1).flatten(1)
        scores, rows = select_best(all_scores, all_rows, k)
    best_scores = scores.cpu().numpy()
    items = table.tree.item[rows.cpu().numpy()]
    return np.where(best_scores > -np.inf, items, -1), best_scores


def log_probabilities(table: ShardedEmbedding, users: Queries, items: np.ndarray) -> np.ndarray:
    """log P(item | user) for given items [users, n]. An item of −1 gets −inf. Every worker calls this."""
    scores = _backend(table, users).log_probabilities(users, items)
    if table.comm.world_size == 1:
        return scores
    return table.comm.all_gather(torch.from_numpy(scores)).amax(0).numpy()
