"""Search and scoring of a shard in Numba, a user and a cluster at a time.

Reading a cluster's rows takes far longer than scoring them. So where there are many users, most of the work
is done in the order of the clusters, each while it is in cache.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import stable_order
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.jit.compiling import HELPER, INLINE, parallel_kernel
from distgrow.jit.simd import STRIDE, load, rows_of
from distgrow.jit.softmax import Array, exponentiate, insert, logits_of

_MANY = 512  # users
_AT_ONCE, _PUT_OFF = 10, 200  # clusters of one user: the first set the bar that the others must reach


def best_first(
    table: ShardedEmbedding, top: Tensor, queries: Tensor, k: int, seen: Array, allowed: Array
) -> tuple[Tensor, Tensor]:
    """Scores and rows [users, k]. `seen` holds sorted keys of a user and a row."""
    tree = table.tree
    scores, rows = np.full((len(top), k), -np.inf, np.float32), np.zeros((len(top), k), np.int64)
    _search(
        rows_of(table.shard.weight), table.shard.bias.numpy(), table.row_start, table.row_end,
        tree.start, tree.level, tree.below, tree.top_groups, tree.widest,
        top.numpy(), rows_of(queries.contiguous()), seen, allowed, scores, rows,
        min(len(top), torch.get_num_threads()),
    )  # fmt: skip
    return torch.from_numpy(scores), torch.from_numpy(rows)


def along_paths(table: ShardedEmbedding, top: Tensor, queries: Tensor, items: Array) -> Array:
    """Log probabilities [users, n] of items; −inf for an item of −1 or of another shard."""
    tree, scores = table.tree, np.full(items.shape, -np.inf, np.float32)
    row = tree.row[items]
    asked = np.nonzero((items >= 0) & (row >= table.row_start) & (row < table.row_end))
    tops, rows = tree.paths(items[asked])
    query, group = (asked[0][:, None] * tree.depth + np.arange(tree.depth)).ravel(), tree.group[rows.ravel()]
    steps = np.empty(rows.shape, np.float32)
    _steps(
        rows_of(table.shard.weight), table.shard.bias.numpy(), table.row_start, tree.start, tree.widest,
        rows_of(queries.contiguous()), query, group, rows.ravel(), stable_order(group), steps.ravel(),
        min(len(top), torch.get_num_threads()),
    )  # fmt: skip
    scores[asked] = top.numpy()[asked[0], tops] + np.einsum("nl->n", steps)
    return scores


@numba.njit(**INLINE)
def _place(keys: Array, key: int) -> int:
    """`searchsorted`, which Numba is slow to compile."""
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@numba.njit(**INLINE)
def _push(bounds: Array, groups: Array, count: int, bound: Any, group: int) -> None:
    """Add to a max-heap of `count` entries. Numba's own `heapq` takes seconds to compile."""
    while count and bounds[(count - 1) // 2] < bound:
        bounds[count], groups[count] = bounds[(count - 1) // 2], groups[(count - 1) // 2]
        count = (count - 1) // 2
    bounds[count], groups[count] = bound, group


@numba.njit(**INLINE)
def _pop(bounds: Array, groups: Array, count: int) -> None:
    """Take the first entry away, which leaves `count`."""
    hole = np.int64(0)
    while 2 * hole + 1 < count:
        child = 2 * hole + 1 + (2 * hole + 2 < count and bounds[2 * hole + 2] > bounds[2 * hole + 1])
        bounds[hole], groups[hole], hole = bounds[child], groups[child], child
    _push(bounds, groups, hole, bounds[count], groups[count])


@numba.njit(**INLINE)
def _log_softmax(
    query: Any, weight: Array, bias: Array, low: int, size: int, logits: Array, scratch: Array
) -> Any:
    """Fills in the logits of a group, and returns their log-sum-exp."""
    peak = logits_of(query, weight, bias, low, size, -1, logits)
    return peak + np.log(exponentiate(logits, size, peak, scratch))


@numba.njit(**HELPER)
def _offer(
    logits: Array,
    shift: Any,
    first: int,
    size: int,
    allowed: Array,
    seen: Array,
    user: int,
    best: Array,
    rows: Array,
) -> None:
    """A cluster's items, to a user's list."""
    for column in range(size):
        row, score = first + column, logits[column] + shift
        if not score < best[-1] and allowed[row]:
            at = _place(seen, user << 32 | row)
            if at == len(seen) or seen[at] != user << 32 | row:
                insert(best, rows, np.float32(np.inf) if np.isnan(score) else score, row)


@numba.njit(**HELPER)
def _search_users(
    weight: Array, bias: Array, low: int, high: int,
    start: Array, level: Array, below: Array, top_groups: Array, widest: int,
    top: Array, queries: Array, seen: Array, allowed: Array, scores: Array, rows: Array,
    part: int, parts: int,
) -> None:  # fmt: skip
    logits, scratch = np.empty(widest + STRIDE, np.float32), np.empty(widest + STRIDE, np.float32)
    bounds, groups = np.empty(len(level), np.float32), np.empty(len(level), np.int64)
    levels, edges = len(queries) // len(top), np.empty((len(top), 2), np.int64)
    # Clusters that were put off: for each, a linked list of its users and their bounds.
    most, put_off = _PUT_OFF * (len(top) >= _MANY), np.int64(0)
    latest, room = np.full(len(level) * (most > 0), -1), most * (len(top) // parts + 1)
    links, their_bounds = np.empty((room, 2), np.int64), np.empty(room, np.float32)
    for user in range(part, len(top), parts):
        best, count, opened = scores[user], np.int64(0), 0
        edges[user, 0], edges[user, 1] = _place(seen, user << 32), _place(seen, user + 1 << 32)
        for number, group in enumerate(top_groups):
            if low <= start[group] < high:
                bound = np.float32(np.inf) if np.isnan(top[user, number]) else top[user, number]
                _push(bounds, groups, count, bound, group)
                count += 1
        while count and bounds[0] >= best[-1]:
            bound, group, count = bounds[0], groups[0], count - 1
            _pop(bounds, groups, count)
            leaf = level[group] == levels - 1
            opened += leaf
            if leaf and _AT_ONCE < opened <= _AT_ONCE + most and best[-1] > -np.inf:
                links[put_off, 0], links[put_off, 1], their_bounds[put_off] = user, latest[group], bound
                latest[group], put_off = put_off, put_off + 1
                continue
            first, size = start[group], start[group + 1] - start[group]
            query = load(queries, user * levels + level[group])
            shift = bound - _log_softmax(query, weight, bias, first - low, size, logits, scratch)
            if leaf:
                mine = seen[edges[user, 0] : edges[user, 1]]
                _offer(logits, shift, first, size, allowed, mine, user, best, rows[user])
                continue
            for column in range(size):
                score = logits[column] + shift
                if not score < best[-1] and allowed[first + column]:
                    score = np.float32(np.inf) if np.isnan(score) else score
                    _push(bounds, groups, count, score, np.int64(below[first + column]))
                    count += 1
    for group, link in enumerate(latest):
        first, size = start[group], start[group + 1] - start[group]
        while link >= 0:
            user, bound, link = int(links[link, 0]), their_bounds[link], int(links[link, 1])
            if bound >= scores[user, -1]:
                query = load(queries, (user + 1) * levels - 1)
                shift = bound - _log_softmax(query, weight, bias, first - low, size, logits, scratch)
                mine = seen[edges[user, 0] : edges[user, 1]]
                _offer(logits, shift, first, size, allowed, mine, user, scores[user], rows[user])


@parallel_kernel
def _search(
    weight: Array, bias: Array, low: int, high: int,
    start: Array, level: Array, below: Array, top_groups: Array, widest: int,
    top: Array, queries: Array, seen: Array, allowed: Array, scores: Array, rows: Array, parts: int,
) -> None:  # fmt: skip
    for part in numba.prange(parts):
        _search_users(
            weight, bias, low, high, start, level, below, top_groups, widest,
            top, queries, seen, allowed, scores, rows, np.int64(part), parts,
        )  # fmt: skip


@parallel_kernel
def _steps(
    weight: Array, bias: Array, low: int, start: Array, widest: int,
    queries: Array, query: Array, group: Array, row: Array, order: Array, steps: Array, parts: int,
) -> None:  # fmt: skip
    """log P(row | group, query). In `order`, those of one group and query are neighbours."""
    for part in numba.prange(parts):
        logits, scratch = np.empty(widest + STRIDE, np.float32), np.empty(widest + STRIDE, np.float32)
        lse, last = np.float32(0), np.int64(-1)
        for at in order[len(order) * np.int64(part) // parts : len(order) * (np.int64(part) + 1) // parts]:
            first, size = start[group[at]], start[group[at] + 1] - start[group[at]]
            if last < 0 or group[at] != group[last] or query[at] != query[last]:
                lse = _log_softmax(load(queries, query[at]), weight, bias, first - low, size, logits, scratch)
            steps[at], last = logits[row[at] - first] - lse, at
