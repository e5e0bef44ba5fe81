"""Best-first search of a shard, one user at a time, which on a CPU opens no cluster in vain."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.catalog.kernels.lanes import STRIDE, load, rows_of
from distgrow.catalog.kernels.vectors import HELPER, INLINE, KERNEL, Array, exponentiate, logits_of, threads
from distgrow.catalog.table import Table


def best_first(
    table: Table, top: Tensor, queries: Tensor, k: int, seen: Array, allowed: Array
) -> tuple[Tensor, Tensor]:
    """Scores and rows [users, k]. `seen` holds sorted keys of a user and a row."""
    tree = table.tree
    scores, rows = np.full((len(top), k), -np.inf, np.float32), np.zeros((len(top), k), np.int64)
    _search(
        rows_of(table.shard.weight), table.shard.bias.numpy(), table.low, table.high,
        tree.start, tree.level, tree.below, tree.top_groups, tree.widest,
        top.numpy(), rows_of(queries.contiguous()), seen, allowed, scores, rows, min(len(top), threads()),
    )  # fmt: skip
    return torch.from_numpy(scores), torch.from_numpy(rows)


@numba.njit(**INLINE)
def _insert(scores: Array, rows: Array, score: Any, row: int) -> None:
    place = len(scores)
    while place and (score > scores[place - 1] or (score == scores[place - 1] and row < rows[place - 1])):
        place -= 1
        if place + 1 < len(scores):
            scores[place + 1], rows[place + 1] = scores[place], rows[place]
    if place < len(scores):
        scores[place], rows[place] = score, row


@numba.njit(**INLINE)
def _holds(keys: Array, key: int) -> bool:
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low < len(keys) and keys[low] == key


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


@numba.njit(**HELPER)
def _search_users(
    weight: Array, bias: Array, low: int, high: int,
    start: Array, level: Array, below: Array, top_groups: Array, widest: int,
    top: Array, queries: Array, seen: Array, allowed: Array, scores: Array, rows: Array,
    part: int, parts: int,
) -> None:  # fmt: skip
    logits, scratch = np.empty(widest + STRIDE, np.float32), np.empty(widest + STRIDE, np.float32)
    bounds, groups = np.empty(len(level), np.float32), np.empty(len(level), np.int64)
    for user in range(part, len(top), parts):
        best, best_rows, count = scores[user], rows[user], np.int64(0)
        for number, group in enumerate(top_groups):
            if low <= start[group] < high:
                bound = np.float32(np.inf) if np.isnan(top[user, number]) else top[user, number]
                _push(bounds, groups, count, bound, group)
                count += 1
        while count and bounds[0] >= best[-1]:
            bound, group, count = bounds[0], groups[0], count - 1
            _pop(bounds, groups, count)
            first, size = start[group], start[group + 1] - start[group]
            query = load(queries, user * (len(queries) // len(top)) + level[group])
            peak = logits_of(query, weight, bias, first - low, size, -1, logits)
            log_mass = np.log(exponentiate(logits, size, peak, scratch))
            for column in range(size):
                row, score = first + column, logits[column] - peak - log_mass + bound
                if score < best[-1] or not allowed[row]:
                    continue
                score = np.float32(np.inf) if np.isnan(score) else score
                if below[row] >= 0:
                    _push(bounds, groups, count, score, np.int64(below[row]))
                    count += 1
                elif not _holds(seen, user << 32 | row):
                    _insert(best, best_rows, score, row)


@numba.njit(parallel=True, **KERNEL)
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
