"""Search and scoring for many users at once, in torch or Triton: any head, any device, any rank."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import chunk_slices, owners, ranges
from distgrow.distributed.transfer import upload
from distgrow.embedding.blocks import Tile, tiles
from distgrow.embedding.queries import Queries, WithinCluster
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.jit.constants import MASKED

if TYPE_CHECKING:
    from distgrow.embedding.triton_backend import TritonEmbedding

_ROWS = 1 << 28  # the most that are scored in one go
_BOUNDS = 1 << 25  # pairs of a user and a cluster that are held at a time


def best(scores: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k best, equal scores in the order of their rows."""
    rows, order = rows.sort(1)
    scores, order = scores.gather(1, order).sort(dim=1, descending=True, stable=True)
    return scores[:, :k], rows.gather(1, order[:, :k])


def _softmax(table: ShardedEmbedding, queries: Tensor) -> WithinCluster:
    def within(tile: Tile, users: np.ndarray, clusters: np.ndarray) -> Tensor:
        bias = tile.take_scalars(table.shard.bias, MASKED)
        logits = torch.baddbmm(bias, queries[tile.up(users)], tile.take(table.shard.weight).float().mT)
        return logits.sub_(table.shard_group.all_gather(logits.logsumexp(2, keepdim=True)).logsumexp(0))

    return within


def _cluster_scores(
    table: ShardedEmbedding, search: Queries, allowed: np.ndarray | None
) -> tuple[np.ndarray, Tensor]:
    """This shard's item clusters, and log P(cluster | user) [users, clusters]."""
    tree, device = table.tree, table.device
    mine = (tree.start[:-1] >= table.row_start) & (tree.start[:-1] < table.row_end) | (tree.clusters == 1)
    groups = np.flatnonzero(mine & (tree.level == 0))
    scores = search.top[:, upload(tree.top[groups], device)]
    for level in range(tree.depth - 1):
        rows = tree.rows_of(groups)
        local, parent = (
            upload(rows - table.row_start, device),
            upload(owners(tree.size[groups]), device).long(),
        )
        logits = torch.addmm(
            table.shard.bias[local], search.queries[:, level], table.shard.weight[local].float().T
        )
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
    table: ShardedEmbedding, search: Queries, user: np.ndarray, cluster: np.ndarray
) -> Iterator[tuple[Tile, Tensor]]:
    """log P(row | cluster, user) for pairs of a user and a cluster, which are the tiles' queries."""
    within = search.within or _softmax(table, search.queries[:, -1])
    width = int(table.tree.size[0]) if table.shard_group.world_size > 1 else 1
    for tile in tiles(table.blocks(cluster), table.device, table.dim, width):
        yield tile, within(tile, user[tile.queries], cluster[tile.queries])


def _few_at_a_time(table: ShardedEmbedding, search: Queries) -> Iterator[tuple[slice, Queries]]:
    """Every user gets a bound for every cluster of the shard."""
    clusters = int(np.ptp(np.searchsorted(table.tree.start, [table.row_start, table.row_end]))) + 1
    for users in chunk_slices(
        len(search.top), max(1, _BOUNDS // clusters) if table.tree.clusters > 1 else None
    ):
        yield users, search[np.arange(users.start, users.stop)]


def in_tiles(table: ShardedEmbedding, search: Queries, items: np.ndarray) -> np.ndarray:
    return np.concatenate(
        [_in_tiles(table, some, items[users]) for users, some in _few_at_a_time(table, search)]
    )


def in_rounds(
    table: ShardedEmbedding, search: Queries, k: int, seen: np.ndarray, allowed: np.ndarray
) -> tuple[Tensor, Tensor]:
    parts = [
        _in_rounds(table, some, k, seen - (users.start << 32), allowed)
        for users, some in _few_at_a_time(table, search)
    ]
    return torch.cat([scores for scores, _ in parts]), torch.cat([rows for _, rows in parts])


def _in_tiles(table: ShardedEmbedding, search: Queries, items: np.ndarray) -> np.ndarray:
    tree, device, (groups, bounds) = table.tree, table.device, _cluster_scores(table, search, None)
    place = np.full(len(tree.size), -1)
    place[groups] = np.arange(len(groups))
    asked = np.flatnonzero((items >= 0) & (place[tree.group[tree.row[items]]] >= 0))
    user, row = asked // items.shape[1], tree.row[items.flat[asked]]
    scores, cluster = torch.full((items.size,), -torch.inf, device=device), tree.group[row].astype(np.int64)
    bound = bounds[upload(user, device), upload(place[cluster], device)]
    column = row - np.maximum(tree.start[cluster], table.row_start)
    if search.on_device(table):
        asking = search.queries[:, -1], upload(user, device), upload(cluster, device), bound
        values, first, _ = cast("TritonEmbedding", table).log_softmaxes(*asking)
        scores[upload(asked, device)] = values[first[:-1] + upload(column, device)]
        return scores.view(items.shape).cpu().numpy()
    pairs, pair = np.unique(user << 32 | cluster, return_inverse=True)
    for tile, values in _opened(table, search, pairs >> 32, pairs & 0xFFFFFFFF):
        slot = np.full(len(pairs), -1)
        slot[tile.queries[tile.real_queries]] = np.flatnonzero(tile.real_queries)
        here = np.flatnonzero((slot[pair] >= 0) & (row >= table.row_start) & (row < table.row_end))
        found = values.flatten(0, 1)[tile.up(slot[pair[here]]), tile.up(column[here])]
        scores[tile.up(asked[here])] = found + bound[tile.up(here)]
    return scores.view(items.shape).cpu().numpy()


def _in_rounds(
    table: ShardedEmbedding, search: Queries, k: int, seen: np.ndarray, allowed: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Best-first search for many users at once: each round opens as many clusters as all before it."""
    device, users, most = table.device, len(search.top), _ROWS // table.tree.widest + 1
    scores = torch.full((users, k), -torch.inf, device=device)
    rows = torch.zeros(users, k, dtype=torch.int64, device=device)
    groups, bounds = _cluster_scores(table, search, allowed)
    barred = upload(~np.resize(allowed[table.row_start : table.row_end], len(table.shard.bias)), device)
    active, opened, groups_here = torch.arange(users, device=device), 0, upload(groups, device)
    while opened < len(groups) and len(active):
        beam = min(len(groups) - opened, opened or k + 2)  # a chain settles on one item of each cluster
        bound, choice = bounds.topk(beam, dim=1)
        bounds.scatter_(1, choice, -torch.inf)
        worth = (bound >= scores[active, -1:]) & (bound > -torch.inf)
        pairs = worth.nonzero(as_tuple=True)
        user, cluster, bound = active[pairs[0]], groups_here[choice[pairs]], bound[pairs]
        for first in range(0, len(user), most):
            part = user[first : first + most], cluster[first : first + most], bound[first : first + most]
            if search.on_device(table):
                found = _rows_on_device(table, search, *part, scores[:, -1], seen, barred)
            else:
                found = _rows_in_tiles(table, search, *part, k, seen, barred)
            _admit(scores, rows, *found)
        active, bounds, opened = active[worth[:, -1]], bounds[worth[:, -1]], opened + beam
    return scores, rows


def _admit(scores: Tensor, rows: Tensor, user: Tensor, row: Tensor, score: Tensor) -> None:
    """Merge candidates into their users' lists."""
    good = torch.nonzero((score >= scores[user, -1]) & (score > -torch.inf))[:, 0]
    order = good[row[good].argsort()]
    order = order[score[order].argsort(descending=True, stable=True)]
    user, by_user = user[order].sort(stable=True)
    place = torch.arange(len(user), device=user.device) - torch.searchsorted(user, user)
    kept = torch.nonzero(place < scores.shape[1])[:, 0]
    more, theirs, order = torch.full_like(scores, -torch.inf), torch.zeros_like(rows), order[by_user[kept]]
    more[user[kept], place[kept]], theirs[user[kept], place[kept]] = score[order], row[order]
    scores[:], rows[:] = best(torch.cat([scores, more], 1), torch.cat([rows, theirs], 1), scores.shape[1])


def _rows_on_device(
    table: ShardedEmbedding, search: Queries, user: Tensor, cluster: Tensor, bound: Tensor,
    least: Tensor, seen: np.ndarray, barred: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Users, rows and scores from pairs of a user and a cluster: all that reach the user's `least`."""
    values, first, start = cast("TritonEmbedding", table).log_softmaxes(
        search.queries[:, -1], user, cluster, bound
    )
    pair = torch.repeat_interleave(first.diff(), output_size=len(values))
    good = torch.nonzero(_nan_first(values) >= least[user][pair])[:, 0]
    user, row = user[pair[good]], good + (start - first[:-1])[pair[good]]
    keys, known = user << 32 | row + table.row_start, upload(np.append(seen, 2**62), table.device)
    left_out = barred[row] | (known[torch.searchsorted(known, keys)] == keys)
    return user, row + table.row_start, values[good].masked_fill_(left_out, -torch.inf)


def _rows_in_tiles(
    table: ShardedEmbedding, search: Queries, users: Tensor, cluster: Tensor, bound: Tensor,
    k: int, seen: np.ndarray, barred: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The same, but the k best of each pair."""
    user, scores = users.cpu().numpy(), torch.full((len(users), k), -torch.inf, device=table.device)
    rows = torch.zeros_like(scores, dtype=torch.int64)
    for tile, values in _opened(table, search, user, cluster.cpu().numpy()):
        queries, first = tile.up(tile.queries), tile.blocks.start[:, None] + table.row_start
        _nan_first(values.add_(bound[queries][..., None])).masked_fill_(
            tile.take_scalars(barred, True), -torch.inf
        )
        _drop_seen(values, tile, user[tile.queries] << 32 | first, seen)
        highest, column = values.topk(min(k, values.shape[2]), dim=2)
        places, width = tile.unpad(queries, tile.real_queries), highest.shape[2]
        scores[places, :width] = tile.unpad(highest, tile.real_queries)
        rows[places, :width] = tile.unpad(column + tile.up(first)[..., None], tile.real_queries)
    return users.repeat_interleave(k), rows.flatten(), scores.flatten()


def _drop_seen(values: Tensor, tile: Tile, first: np.ndarray, seen: np.ndarray) -> None:
    """`seen` and `first` (each query's first row) are keys of a user and a row."""
    low, high = (np.searchsorted(seen, edge.ravel()) for edge in (first, first + tile.blocks.size[:, None]))
    query = owners(high - low).astype(np.int64)
    column = seen[ranges(low, high - low)] - first.ravel()[query]
    values.view(-1).index_fill_(0, tile.up(query * values.shape[2] + column), -torch.inf)
