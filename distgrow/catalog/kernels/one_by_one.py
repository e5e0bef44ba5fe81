"""Best-first search of a shard, one user at a time, which on a CPU opens no cluster in vain."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.catalog.kernels.lanes import STRIDE, load, rows_of, total
from distgrow.catalog.kernels.vectors import (
    HELPER,
    INLINE,
    KERNEL,
    Array,
    exponentiate,
    insert,
    logits_of,
    threads,
)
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


def along_paths(table: Table, top: Tensor, queries: Tensor, items: Array) -> Array:
    """Log probabilities [users, n] of items; −inf for an item of −1 or of another shard."""
    tree, scores = table.tree, np.full(items.shape, -np.inf, np.float32)
    _walk(
        rows_of(table.shard.weight), table.shard.bias.numpy(), table.low, table.high,
        tree.start, tree.row, tree.group, tree.parent, tree.top, tree.widest,
        top.numpy(), rows_of(queries.contiguous()), items.copy(), scores, min(len(top), threads()),
    )  # fmt: skip
    return scores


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
                    insert(best, best_rows, score, row)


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


@numba.njit(**HELPER)
def _walk_users(
    weight: Array, bias: Array, low: int, high: int,
    start: Array, row_of: Array, group_of: Array, parent: Array, top_of: Array, widest: int,
    top: Array, queries: Array, items: Array, scores: Array, part: int, parts: int,
) -> None:  # fmt: skip
    levels, logits = len(queries) // len(top), np.empty(widest + STRIDE, np.float32)
    opened, sums = np.empty(levels * items.shape[1], np.int64), np.empty(levels * items.shape[1], np.float32)
    for user in range(part, len(top), parts):
        count = 0
        for place, item in enumerate(items[user]):
            if item < 0 or not low <= row_of[item] < high:
                continue
            row, score = np.int64(row_of[item]), top[user, top_of[group_of[row_of[item]]]]
            for level in range(levels - 1, -1, -1):
                group, query, at = group_of[row], load(queries, user * levels + level), 0
                while at < count and opened[at] != group:
                    at += 1
                if at == count:
                    size = start[group + 1] - start[group]
                    peak = logits_of(query, weight, bias, start[group] - low, size, -1, logits)
                    opened[at], sums[at] = group, peak + np.log(exponentiate(logits, size, peak, logits))
                    count += 1
                score += total(load(weight, row - low) * query) + bias[row - low] - sums[at]
                row = parent[group]
            scores[user, place] = score


@numba.njit(parallel=True, **KERNEL)
def _walk(
    weight: Array, bias: Array, low: int, high: int,
    start: Array, row_of: Array, group_of: Array, parent: Array, top_of: Array, widest: int,
    top: Array, queries: Array, items: Array, scores: Array, parts: int,
) -> None:  # fmt: skip
    for part in numba.prange(parts):
        _walk_users(
            weight, bias, low, high, start, row_of, group_of, parent, top_of, widest,
            top, queries, items, scores, np.int64(part), parts,
        )  # fmt: skip
