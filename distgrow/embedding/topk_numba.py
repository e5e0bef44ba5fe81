"""`TopKBackend` in Numba: a best-first search down the tree for one user at a time, with a heap of groups.

Reading a cluster's rows takes far longer than scoring them. So where there are many users, most clusters are
deferred, and then opened for all their users at once, while their rows are in cache.

The compiled functions share these arguments:

    weight, bias        [shard's rows]      the shard, which holds the rows from `row_start` to `row_end`
    group_start         [groups + 1]        `Tree.start`
    group_level         [groups]            `Tree.level`
    group_below         [rows]              `Tree.below`
    top_groups, widest                      as in `Tree`
    top_scores          [users, tops]       `Queries.top`
    queries             [users·levels]      `Queries.queries`
    seen, allowed                           as in `TopKBackend.top_k`
"""

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import stable_order
from distgrow.embedding.queries import Queries
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.jit.annotations import BoolArray, FloatArray, IntArray, RowArray, Vector
from distgrow.jit.compiling import HELPER, INLINE, parallel_kernel
from distgrow.jit.rows import rows_of
from distgrow.jit.simd import VECTOR_WIDTH, load
from distgrow.jit.softmax import NO_ROW, compute_logits, exp_and_sum
from distgrow.jit.top_list import insert

_MIN_USERS_TO_DEFER = 512
# A user's first clusters are opened at once, and set the score that the others must reach.
_OPENED_AT_ONCE = 10
_MAX_DEFERRED = 200  # clusters of one user
_END_OF_LIST = -1
_USER, _NEXT = range(2)  # the columns of an entry in a linked list of users


class NumbaTopK:
    """The search of a table on a CPU, whose clusters each lie whole in one shard."""

    def __init__(self, table: ShardedEmbedding) -> None:
        self.table = table

    def top_k(self, users: Queries, k: int, seen: np.ndarray, allowed: np.ndarray) -> tuple[Tensor, Tensor]:
        """See `TopKBackend.top_k`."""
        table = self.table
        tree = table.tree
        best_scores = np.full((len(users.top), k), -np.inf, np.float32)
        best_rows = np.zeros(best_scores.shape, np.int64)
        _search_kernel(
            rows_of(table.shard.weight),
            table.shard.bias.numpy(),
            table.row_start,
            table.row_end,
            tree.start,
            tree.level,
            tree.below,
            tree.top_groups,
            tree.widest,
            users.top.numpy(),
            rows_of(users.queries.contiguous()),
            seen,
            allowed,
            best_scores,
            best_rows,
            _threads_for(users),
        )
        return torch.from_numpy(best_scores), torch.from_numpy(best_rows)

    def log_probabilities(self, users: Queries, items: np.ndarray) -> np.ndarray:
        """See `TopKBackend.log_probabilities`. Each is a sum of one term for each step of the item's path."""
        table = self.table
        tree = table.tree
        item_rows = tree.row[items]
        is_here = (items >= 0) & (item_rows >= table.row_start) & (item_rows < table.row_end)
        user, column = np.nonzero(is_here)
        tops, path_rows = tree.paths(items[user, column])  # [wanted] and [wanted, depth]

        query_ids = user[:, None] * tree.depth + np.arange(tree.depth)
        groups = tree.group[path_rows.ravel()]
        terms = np.empty(path_rows.shape, np.float32)
        _log_softmax_kernel(
            rows_of(table.shard.weight),
            table.shard.bias.numpy(),
            table.row_start,
            tree.start,
            tree.widest,
            rows_of(users.queries.contiguous()),
            query_ids.ravel(),
            groups,
            path_rows.ravel(),
            stable_order(groups),
            terms.ravel(),
            _threads_for(users),
        )
        scores = np.full(items.shape, -np.inf, np.float32)
        scores[user, column] = users.top.numpy()[user, tops] + np.einsum("nl->n", terms)
        return scores


def _threads_for(users: Queries) -> int:
    return min(len(users.top), torch.get_num_threads())


@numba.njit(**INLINE)
def _search_sorted(keys: IntArray, key: int) -> int:
    """`np.searchsorted`, which Numba is slow to compile."""
    low = 0
    high = len(keys)
    while low < high:
        middle = (low + high) // 2
        is_below = keys[middle] < key
        low = middle + 1 if is_below else low
        high = high if is_below else middle
    return low


@numba.njit(**INLINE)
def _heap_push(bounds: FloatArray, groups: IntArray, size: int, bound: np.float32, group: int) -> None:
    """Add a group to a max-heap of `size` entries. Numba's own `heapq` takes seconds to compile."""
    hole = size
    while hole > 0:
        parent = (hole - 1) // 2
        if not bounds[parent] < bound:
            break
        bounds[hole] = bounds[parent]
        groups[hole] = groups[parent]
        hole = parent
    bounds[hole] = bound
    groups[hole] = group


@numba.njit(**INLINE)
def _heap_pop(bounds: FloatArray, groups: IntArray, new_size: int) -> None:
    """Remove the heap's first entry. The hole sinks to a leaf, from where the last entry rises."""
    hole = np.int64(0)
    while 2 * hole + 1 < new_size:
        left = 2 * hole + 1
        right_is_higher = left + 1 < new_size and bounds[left + 1] > bounds[left]
        child = left + int(right_is_higher)  # a branch would be mispredicted half the time
        bounds[hole] = bounds[child]
        groups[hole] = groups[child]
        hole = child
    _heap_push(bounds, groups, hole, bounds[new_size], groups[new_size])


@numba.njit(**INLINE)
def _nan_to_inf(score: np.float32) -> np.float32:
    return np.float32(np.inf) if np.isnan(score) else score


@numba.njit(**INLINE)
def _logits_and_lse(
    query: Vector,
    weight: RowArray,
    bias: FloatArray,
    start: int,
    size: int,
    logits: FloatArray,
    scratch: FloatArray,
) -> np.float32:
    """Fill `logits` for `size` rows of the shard from `start`, and return their log-sum-exp."""
    max_logit = compute_logits(query, weight, bias, start, size, NO_ROW, logits)
    return max_logit + np.log(exp_and_sum(logits, size, max_logit, scratch))


@numba.njit(**HELPER)
def _offer_items(
    logits: FloatArray,
    shift: np.float32,
    first_row: int,
    size: int,
    allowed: BoolArray,
    seen: IntArray,
    user: int,
    best_scores: FloatArray,
    best_rows: IntArray,
) -> None:
    """Offer a cluster's rows, whose scores are `logits` + `shift`, to one user's list [k]."""
    for i in range(size):
        row = first_row + i
        score = logits[i] + shift
        if score < best_scores[-1] or not allowed[row]:  # NaN passes
            continue
        key = (user << 32) | row
        position = _search_sorted(seen, key)
        if position == len(seen) or seen[position] != key:
            insert(best_scores, best_rows, _nan_to_inf(score), row)


@parallel_kernel
def _search_kernel(
    weight: RowArray,
    bias: FloatArray,
    row_start: int,
    row_end: int,
    group_start: IntArray,
    group_level: IntArray,
    group_below: IntArray,
    top_groups: IntArray,
    widest: int,
    top_scores: FloatArray,
    queries: RowArray,
    seen: IntArray,
    allowed: BoolArray,
    best_scores: FloatArray,
    best_rows: IntArray,
    threads: int,
) -> None:
    """Fill `best_scores` and `best_rows` [users, k], which start as −inf and 0."""
    for thread in numba.prange(threads):
        _search_thread(
            weight,
            bias,
            row_start,
            row_end,
            group_start,
            group_level,
            group_below,
            top_groups,
            widest,
            top_scores,
            queries,
            seen,
            allowed,
            best_scores,
            best_rows,
            np.int64(thread),
            threads,
        )


@numba.njit(**HELPER)
def _search_thread(
    weight: RowArray,
    bias: FloatArray,
    row_start: int,
    row_end: int,
    group_start: IntArray,
    group_level: IntArray,
    group_below: IntArray,
    top_groups: IntArray,
    widest: int,
    top_scores: FloatArray,
    queries: RowArray,
    seen: IntArray,
    allowed: BoolArray,
    best_scores: FloatArray,
    best_rows: IntArray,
    thread: int,
    threads: int,
) -> None:
    """Search for every `threads`-th user."""
    users = len(top_scores)
    groups = len(group_level)
    levels = len(queries) // users
    logits = np.empty(widest + VECTOR_WIDTH, np.float32)
    scratch = np.empty(widest + VECTOR_WIDTH, np.float32)
    heap_bounds = np.empty(groups, np.float32)
    heap_groups = np.empty(groups, np.int64)
    seen_range = np.empty((users, 2), np.int64)  # each user's part of `seen`

    # Each cluster has a linked list of the users who deferred it, with their bounds.
    may_defer = users >= _MIN_USERS_TO_DEFER
    capacity = _MAX_DEFERRED * (users // threads + 1) if may_defer else 0
    list_heads = np.full(groups if may_defer else 0, _END_OF_LIST)
    entries = np.empty((capacity, 2), np.int64)
    entry_bounds = np.empty(capacity, np.float32)
    entry_count = np.int64(0)

    # First pass: go down the tree for each user, always into the group with the highest bound.
    for user in range(thread, users, threads):
        user_scores = best_scores[user]
        seen_range[user, 0] = _search_sorted(seen, user << 32)
        seen_range[user, 1] = _search_sorted(seen, (user + 1) << 32)
        heap_size = np.int64(0)
        for top, group in enumerate(top_groups):
            if row_start <= group_start[group] < row_end:
                _heap_push(heap_bounds, heap_groups, heap_size, _nan_to_inf(top_scores[user, top]), group)
                heap_size += 1

        clusters_reached = 0
        while heap_size > 0 and heap_bounds[0] >= user_scores[-1]:
            bound = heap_bounds[0]
            group = heap_groups[0]
            heap_size -= 1
            _heap_pop(heap_bounds, heap_groups, heap_size)

            holds_items = group_level[group] == levels - 1
            if holds_items:
                clusters_reached += 1
                is_deferrable = _OPENED_AT_ONCE < clusters_reached <= _OPENED_AT_ONCE + _MAX_DEFERRED
                list_is_full = user_scores[-1] > -np.inf
                if may_defer and is_deferrable and list_is_full:
                    entries[entry_count, _USER] = user
                    entries[entry_count, _NEXT] = list_heads[group]
                    entry_bounds[entry_count] = bound
                    list_heads[group] = entry_count
                    entry_count += 1
                    continue

            first_row = group_start[group]
            size = group_start[group + 1] - first_row
            query = load(queries, user * levels + group_level[group])
            shift = bound - _logits_and_lse(query, weight, bias, first_row - row_start, size, logits, scratch)
            if holds_items:
                user_seen = seen[seen_range[user, 0] : seen_range[user, 1]]
                user_rows = best_rows[user]
                _offer_items(logits, shift, first_row, size, allowed, user_seen, user, user_scores, user_rows)
                continue
            for i in range(size):
                score = logits[i] + shift
                if score < user_scores[-1] or not allowed[first_row + i]:  # NaN passes
                    continue
                child = np.int64(group_below[first_row + i])
                _heap_push(heap_bounds, heap_groups, heap_size, _nan_to_inf(score), child)
                heap_size += 1

    # Second pass: open each deferred cluster for all its users.
    for group in range(len(list_heads)):
        first_row = group_start[group]
        size = group_start[group + 1] - first_row
        entry = list_heads[group]
        while entry != _END_OF_LIST:
            user = entries[entry, _USER]
            bound = entry_bounds[entry]
            entry = entries[entry, _NEXT]
            if bound < best_scores[user, -1]:
                continue
            query = load(queries, user * levels + levels - 1)
            shift = bound - _logits_and_lse(query, weight, bias, first_row - row_start, size, logits, scratch)
            user_seen = seen[seen_range[user, 0] : seen_range[user, 1]]
            user_scores = best_scores[user]
            user_rows = best_rows[user]
            _offer_items(logits, shift, first_row, size, allowed, user_seen, user, user_scores, user_rows)


@parallel_kernel
def _log_softmax_kernel(
    weight: RowArray,
    bias: FloatArray,
    row_start: int,
    group_start: IntArray,
    widest: int,
    queries: RowArray,
    query_ids: IntArray,
    groups: IntArray,
    rows: IntArray,
    order: IntArray,
    out: FloatArray,
    threads: int,
) -> None:
    """out[n] = log P(rows[n] | groups[n], queries[query_ids[n]]).

    In `order`, entries with the same group and query are neighbours, and they share one softmax.
    """
    for thread in numba.prange(threads):
        logits = np.empty(widest + VECTOR_WIDTH, np.float32)
        scratch = np.empty(widest + VECTOR_WIDTH, np.float32)
        lse = np.float32(0)
        previous = np.int64(-1)
        begin = len(order) * np.int64(thread) // threads
        end = len(order) * (np.int64(thread) + 1) // threads
        for n in order[begin:end]:
            first_row = group_start[groups[n]]
            size = group_start[groups[n] + 1] - first_row
            if previous < 0 or groups[n] != groups[previous] or query_ids[n] != query_ids[previous]:
                query = load(queries, query_ids[n])
                lse = _logits_and_lse(query, weight, bias, first_row - row_start, size, logits, scratch)
            out[n] = logits[rows[n] - first_row] - lse
            previous = n
