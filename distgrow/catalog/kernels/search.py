"""Best-first search of a shard, one user at a time, which on a CPU opens no cluster in vain."""

import heapq

import numba
import numpy as np
import torch
from torch import Tensor

from distgrow.catalog.kernels.vectors import OPTIONS, exponentiate, largest, logits_of, follow_torch_threads
from distgrow.catalog.table import Table

Array = np.ndarray


def best_first(
    table: Table, top: Tensor, queries: Tensor, k: int, seen: Array, allowed: Array
) -> tuple[Tensor, Tensor]:
    """Scores and rows [users, k]. `seen` holds sorted keys of a user and a row."""
    tree = table.tree
    scores, rows = np.full((len(top), k), -np.inf, np.float32), np.zeros((len(top), k), np.int64)
    follow_torch_threads()
    _search(
        table.shard.weight.numpy(), table.shard.bias.numpy(), table.low, table.high,
        tree.start, tree.level, tree.below, tree.top_groups, tree.widest,
        top.numpy(), queries.contiguous().numpy(), seen, allowed, scores, rows,
    )  # fmt: skip
    return torch.from_numpy(scores), torch.from_numpy(rows)


@numba.njit(**OPTIONS)
def _insert(scores: Array, rows: Array, score: np.float32, row: int) -> None:
    place = len(scores)
    while place and (score > scores[place - 1] or (score == scores[place - 1] and row < rows[place - 1])):
        place -= 1
        if place + 1 < len(scores):
            scores[place + 1], rows[place + 1] = scores[place], rows[place]
    if place < len(scores):
        scores[place], rows[place] = score, row


@numba.njit(**OPTIONS)
def _search_user(
    weight: Array, bias: Array, low: int, high: int,
    start: Array, level: Array, below: Array, top_groups: Array, widest: int,
    top: Array, queries: Array, user: int, seen: Array, allowed: Array, scores: Array, rows: Array,
) -> None:  # fmt: skip
    frontier = [(np.float32(0), 0) for _ in range(0)]  # (−log probability, group)
    for number, group in enumerate(top_groups):
        if low <= start[group] < high:
            frontier.append((np.float32(-np.inf) if np.isnan(top[number]) else -top[number], group))
    heapq.heapify(frontier)
    logits, scratch = np.empty(widest, np.float32), np.empty(widest, np.float32)
    while frontier and -frontier[0][0] >= scores[-1]:
        cost, group = heapq.heappop(frontier)
        first, size = start[group], start[group + 1] - start[group]
        mine = slice(first - low, first - low + size)
        logits_of(queries[level[group]], weight[mine], bias[mine], logits)
        peak = largest(logits[:size])
        log_total = np.log(exponentiate(logits[:size], peak, scratch))
        for column in range(size):
            row, score = first + column, logits[column] - peak - log_total - cost
            if score < scores[-1] or not allowed[row]:
                continue
            score = np.float32(np.inf) if np.isnan(score) else score
            if below[row] >= 0:
                heapq.heappush(frontier, (-score, np.int64(below[row])))  # type: ignore[misc]
                continue
            place = np.searchsorted(seen, user << 32 | row)
            if place == len(seen) or seen[place] != user << 32 | row:
                _insert(scores, rows, score, row)


@numba.njit(parallel=True, **OPTIONS)
def _search(
    weight: Array, bias: Array, low: int, high: int,
    start: Array, level: Array, below: Array, top_groups: Array, widest: int,
    top: Array, queries: Array, seen: Array, allowed: Array, scores: Array, rows: Array,
) -> None:  # fmt: skip
    for number in numba.prange(len(top)):
        user = np.int64(number)
        own = seen[np.searchsorted(seen, user << 32) : np.searchsorted(seen, (user + 1) << 32)]
        _search_user(
            weight, bias, low, high, start, level, below, top_groups, widest,
            top[user], queries[user], user, own, allowed, scores[user], rows[user],
        )  # fmt: skip
