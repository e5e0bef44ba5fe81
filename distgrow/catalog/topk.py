"""Exact top-k. No item is likelier than its cluster, so the best clusters are opened until the next one
is less likely than the k-th item found. Each worker searches its shard, and the lists are merged."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distgrow.catalog.blocks import MASKED, Tile, tiles
from distgrow.catalog.table import Table
from distgrow.catalog.team import upload
from distgrow.data.arrays import owners, ranges
from distgrow.data.histories import Histories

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


def top_k(
    table: Table, search: Search, k: int, left_out: Histories | None, allowed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Items and their log probabilities [users, k], best first; −1 and −inf where a list is short.

    `left_out` has items for each user, and `allowed` is from `Tree.reaching`. NaN ranks first, as +inf.
    """
    seen = np.empty(0, np.int64)
    if left_out is not None:
        seen = np.sort(owners(left_out.lengths).astype(np.int64) << 32 | table.tree.row[left_out.events()])
    if search.one_by_one(table):
        from distgrow.catalog.kernels.search import best_first

        scores, rows = best_first(table, search.top, search.queries, k, seen, allowed)
    else:
        scores, rows = _in_rounds(table, search, k, seen, allowed)
    if table.team.size > 1:
        scores, rows = (table.team.gather(x).transpose(0, 1).flatten(1) for x in (scores, rows))
        scores, rows = _best(scores, rows, k)
    found = scores.cpu().numpy()
    return np.where(found > -np.inf, table.tree.item[rows.cpu().numpy()], -1), found


def log_probabilities(table: Table, search: Search, items: np.ndarray) -> np.ndarray:
    """Of given items [users, n]. An item of −1 gets −inf."""
    if search.one_by_one(table):
        from distgrow.catalog.kernels.search import along_paths

        found = along_paths(table, search.top, search.queries, items)
    else:
        found = _in_tiles(table, search, items)
    return found if table.team.size == 1 else table.team.gather(torch.from_numpy(found)).amax(0).numpy()


def _best(scores: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k best, equal scores in the order of their rows."""
    rows, order = rows.sort(1)
    scores, order = scores.gather(1, order).sort(dim=1, descending=True, stable=True)
    return scores[:, :k], rows.gather(1, order[:, :k])


def _softmax(table: Table, queries: Tensor) -> WithinCluster:
    def within(tile: Tile, users: np.ndarray, clusters: np.ndarray) -> Tensor:
        bias = tile.take_scalars(table.shard.bias, MASKED)
        logits = torch.baddbmm(bias, queries[tile.up(users)], tile.take(table.shard.weight).mT)
        return logits.sub_(table.span.gather(logits.logsumexp(2, keepdim=True)).logsumexp(0))

    return within


def _cluster_scores(table: Table, search: Search, allowed: np.ndarray | None) -> tuple[np.ndarray, Tensor]:
    """This shard's item clusters, and log P(cluster | user) [users, clusters]."""
    tree, device = table.tree, table.device
    mine = (tree.start[:-1] >= table.low) & (tree.start[:-1] < table.high) | (tree.rank == 1)
    groups = np.flatnonzero(mine & (tree.level == 0))
    scores = search.top[:, upload(tree.top[groups], device)]
    for level in range(tree.depth - 1):
        rows = tree.rows_of(groups)
        local, parent = upload(rows - table.low, device), upload(owners(tree.size[groups]), device).long()
        logits = torch.addmm(table.shard.bias[local], search.queries[:, level], table.shard.weight[local].T)
        peak = torch.full_like(scores, MASKED).scatter_reduce_(1, parent.expand_as(logits), logits, "amax")
        logits -= peak[:, parent]
        scores = logits.add_(
            (scores - torch.zeros_like(scores).index_add_(1, parent, logits.exp()).log())[:, parent]
        )
        if allowed is not None:
            scores.masked_fill_(upload(~allowed[rows], device), -torch.inf)
        groups = tree.below[rows]
    return groups, _nan_first(scores)


def _nan_first(scores: Tensor) -> Tensor:
    return scores.nan_to_num_(torch.inf, torch.inf, -torch.inf)


def _opened(
    table: Table, search: Search, user: np.ndarray, cluster: np.ndarray
) -> Iterator[tuple[Tile, Tensor]]:
    """log P(row | cluster, user) for pairs of a user and a cluster, which are the tiles' queries."""
    within = search.within or _softmax(table, search.queries[:, -1])
    width = int(table.tree.size[0]) if table.span.size > 1 else 1
    for tile in tiles(table.blocks(cluster), table.device, table.dim, width):
        yield tile, within(tile, user[tile.queries], cluster[tile.queries])


def _in_tiles(table: Table, search: Search, items: np.ndarray) -> np.ndarray:
    tree, device, (groups, bounds) = table.tree, table.device, _cluster_scores(table, search, None)
    place = np.full(len(tree.size), -1)
    place[groups] = np.arange(len(groups))
    asked = np.flatnonzero((items >= 0) & (place[tree.group[tree.row[items]]] >= 0))
    user, row = asked // items.shape[1], tree.row[items.flat[asked]]
    pairs, pair = np.unique(user << 32 | tree.group[row], return_inverse=True)
    scores = torch.full((items.size,), -torch.inf, device=device)
    for tile, values in _opened(table, search, pairs >> 32, pairs & 0xFFFFFFFF):
        slot = np.full(len(pairs), -1)
        slot[tile.queries[tile.real_queries]] = np.flatnonzero(tile.real_queries)
        here = np.flatnonzero((slot[pair] >= 0) & (row >= table.low) & (row < table.high))
        column = row[here] - np.maximum(tree.start[tree.group[row[here]]], table.low)
        bound = bounds[tile.up(user[here]), tile.up(place[tree.group[row[here]]])]
        scores[tile.up(asked[here])] = (
            values.flatten(0, 1)[tile.up(slot[pair[here]]), tile.up(column)] + bound
        )
    return scores.view(items.shape).cpu().numpy()


def _in_rounds(
    table: Table, search: Search, k: int, seen: np.ndarray, allowed: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Best-first search for many users at once: each round opens twice as many clusters as the last."""
    device, users = table.device, len(search.top)
    scores = torch.full((users, k), -torch.inf, device=device)
    rows = torch.zeros(users, k, dtype=torch.int64, device=device)
    groups, bounds = _cluster_scores(table, search, allowed)
    barred = upload(~np.resize(allowed[table.low : table.high], len(table.shard.bias)), device)
    active, opened = torch.arange(users, device=device), 0
    while opened < len(groups) and len(active):
        beam = min(len(groups) - opened, max(32 if device.type == "cuda" else 4, opened))
        bound, choice = bounds.topk(beam, dim=1)
        bounds.scatter_(1, choice, -torch.inf)
        worth = (bound >= scores[active, -1:]) & (bound > -torch.inf)
        pairs = worth.flatten().nonzero()[:, 0]
        user, cluster = active[pairs // beam].cpu().numpy(), groups[choice.flatten()[pairs].cpu().numpy()]
        bound = bound.flatten()[pairs]
        new_scores = torch.full((len(active) * beam, k), -torch.inf, device=device)
        new_rows = torch.zeros_like(new_scores, dtype=torch.int64)
        for tile, values in _opened(table, search, user, cluster):
            queries = tile.up(tile.queries)
            values.add_(bound[queries][..., None])
            _nan_first(values).masked_fill_(tile.take_scalars(barred, True), -torch.inf)
            first = tile.blocks.start[:, None] + table.low
            _drop_seen(values, tile, user[tile.queries] << 32 | first, seen)
            best, column = values.topk(min(k, values.shape[2]), dim=2)
            places = pairs[tile.unpad(queries, tile.real_queries)]
            new_scores[places, : best.shape[2]] = tile.unpad(best, tile.real_queries)
            new_rows[places, : best.shape[2]] = tile.unpad(
                column + tile.up(first)[..., None], tile.real_queries
            )
        new_scores, order = new_scores.view(len(active), -1).topk(k, dim=1)
        new_rows = new_rows.view(len(active), -1).gather(1, order).masked_fill_(new_scores == -torch.inf, 0)
        merged = torch.cat([scores[active], new_scores], 1), torch.cat([rows[active], new_rows], 1)
        scores[active], rows[active] = _best(*merged, k)
        active, bounds, opened = active[worth[:, -1]], bounds[worth[:, -1]], opened + beam
    return scores, rows


def _drop_seen(values: Tensor, tile: Tile, first: np.ndarray, seen: np.ndarray) -> None:
    """`seen` and `first` (each query's first row) are keys of a user and a row."""
    low, high = (np.searchsorted(seen, edge.ravel()) for edge in (first, first + tile.blocks.size[:, None]))
    query = owners(high - low).astype(np.int64)
    column = seen[ranges(low, high - low)] - first.ravel()[query]
    values.view(-1).index_fill_(0, tile.up(query * values.shape[2] + column), -torch.inf)
