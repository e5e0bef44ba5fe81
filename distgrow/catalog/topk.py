"""Exact top-k. No item is likelier than its cluster, so the best clusters are opened until the next one
is less likely than the k-th item found. Each worker searches its shard, and the lists are merged."""

import numpy as np
import torch

from distgrow.catalog.rounds import best, in_rounds, in_tiles
from distgrow.catalog.search import Search
from distgrow.catalog.table import Table
from distgrow.data.histories import Histories


def top_k(
    table: Table, search: Search, k: int, left_out: Histories | None, allowed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Items and their log probabilities [users, k], best first; −1 and −inf where a list is short.

    `left_out` has items for each user, and `allowed` is from `Tree.reaching`. NaN ranks first, as +inf.
    """
    seen = np.empty(0, np.int64)
    if left_out is not None:
        seen = np.sort(left_out.keys(table.tree.row))
    if search.one_by_one(table):
        from distgrow.catalog.kernels.one_by_one import best_first

        scores, rows = best_first(table, search.top, search.queries, k, seen, allowed)
    else:
        scores, rows = in_rounds(table, search, k, seen, allowed)
    if table.team.size > 1:
        scores, rows = (table.team.gather(x).transpose(0, 1).flatten(1) for x in (scores, rows))
        scores, rows = best(scores, rows, k)
    found = scores.cpu().numpy()
    return np.where(found > -np.inf, table.tree.item[rows.cpu().numpy()], -1), found


def log_probabilities(table: Table, search: Search, items: np.ndarray) -> np.ndarray:
    """Of given items [users, n]. An item of −1 gets −inf."""
    if search.one_by_one(table):
        from distgrow.catalog.kernels.one_by_one import along_paths

        found = along_paths(table, search.top, search.queries, items)
    else:
        found = in_tiles(table, search, items)
    return found if table.team.size == 1 else table.team.gather(torch.from_numpy(found)).amax(0).numpy()
