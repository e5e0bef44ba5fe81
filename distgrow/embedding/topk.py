"""Exact top-k. No item is likelier than its cluster, so the best clusters are opened until the next one
is less likely than the k-th item found. Each worker searches its shard, and the lists are merged."""

import numpy as np
import torch

from distgrow.data.histories import Histories
from distgrow.embedding.queries import Queries
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.embedding.topk_batched import best, in_rounds, in_tiles


def top_k(
    table: ShardedEmbedding, search: Queries, k: int, left_out: Histories | None, allowed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Items and their log probabilities [users, k], best first; −1 and −inf where a list is short.

    `left_out` has items for each user, and `allowed` is from `Tree.reaching`. NaN ranks first, as +inf.
    """
    seen = np.empty(0, np.int64)
    if left_out is not None:
        seen = np.sort(left_out.keys(table.tree.row))
    if search.one_by_one(table):
        from distgrow.embedding.kernels.topk_numba import best_first

        scores, rows = best_first(table, search.top, search.queries, k, seen, allowed)
    else:
        scores, rows = in_rounds(table, search, k, seen, allowed)
    if table.comm.world_size > 1:
        scores, rows = (table.comm.all_gather(x).transpose(0, 1).flatten(1) for x in (scores, rows))
        scores, rows = best(scores, rows, k)
    found = scores.cpu().numpy()
    return np.where(found > -np.inf, table.tree.item[rows.cpu().numpy()], -1), found


def log_probabilities(table: ShardedEmbedding, search: Queries, items: np.ndarray) -> np.ndarray:
    """Of given items [users, n]. An item of −1 gets −inf."""
    if search.one_by_one(table):
        from distgrow.embedding.kernels.topk_numba import along_paths

        found = along_paths(table, search.top, search.queries, items)
    else:
        found = in_tiles(table, search, items)
    return (
        found
        if table.comm.world_size == 1
        else table.comm.all_gather(torch.from_numpy(found)).amax(0).numpy()
    )
