"""A user's shortlist: the network's likeliest items, then the memory's, with what the counts say of each."""

from typing import Any

import numba
import numpy as np
import torch

from distgrow.data.histories import Histories
from distgrow.jit.compiling import HELPER, INLINE, parallel_kernel
from distgrow.jit.softmax import Array, insert
from distgrow.rescoring.counting import CODE_SCALE, KINDS, NEIGHBOURS, slot_of
from distgrow.rescoring.transitions import Transitions

FROM_NETWORK, FROM_MEMORY = 32, 24
RECALLED = 10  # last events, whose neighbours are read
REPEATED = 200  # last events, which may come again
# Columns of the evidence. Counts and shares have one for each kind, at each of three ages of an event.
COUNTS, SHARES = 0, 3 * KINDS
STRENGTH, LINKS, TIMES_SEEN, LATELY_SEEN, EVENTS, LATE, LAST_EVENTS, LENGTH, EVIDENCE = range(
    6 * KINDS, 6 * KINDS + 9
)
_DECODED = np.expm1(np.arange(256) / CODE_SCALE).astype(np.float32)
_SLOTS = 2048  # of a hash table: a power of two, well above the items that one user brings


def shortlist(
    transitions: Transitions, histories: Histories, likeliest: Array, keep_seen: bool
) -> tuple[Array, Array]:
    """Items [users, places], −1 where there is none, and their evidence [users, places, EVIDENCE] ≥ 0."""
    tree, (last, _) = transitions.table.tree, histories.latest(RECALLED)
    items = np.full((len(last), FROM_NETWORK + FROM_MEMORY), -1)
    items[:, :FROM_NETWORK] = likeliest
    evidence = np.zeros((*items.shape, EVIDENCE), np.float32)
    _shortlists(
        histories.item, histories.start, histories.stop, *transitions.fetch(tree.row[last]),
        tree.row, tree.count, keep_seen, items, evidence, min(len(last), torch.get_num_threads()),
    )  # fmt: skip
    evidence[..., LATE] = (
        (transitions.late(tree.row[items]) + 0.3) / (evidence[..., EVENTS] + 1) * (items >= 0)
    )
    return items, evidence


@numba.njit(**INLINE)
def _entered(keys: Array, numbers: Array, met: Array, sums: Array, found: int, item: int) -> Any:
    """An item's row of `sums`, and how many rows are now in use."""
    slot = slot_of(keys, _SLOTS, item)
    if keys[slot] < 0:
        keys[slot], numbers[slot], met[found], sums[found] = item, found, item, 0
        found += 1
    return numbers[slot], found


@numba.njit(**HELPER)
def _shortlist_users(
    item: Array, start: Array, stop: Array, entries: Array, low: Array, high: Array,
    row: Array, count: Array, keep_seen: bool, items: Array, evidence: Array,
    part: int, parts: int,
) -> None:  # fmt: skip
    most = RECALLED * NEIGHBOURS + REPEATED + FROM_NETWORK
    keys, numbers = np.empty(_SLOTS, np.int32), np.empty(_SLOTS, np.int32)
    met, sums = np.empty(most, np.int64), np.empty((most, EVENTS), np.float32)
    barred, scores = np.empty(most, np.bool_), np.empty(FROM_MEMORY, np.float32)
    for user in range(part, len(start), parts):
        history, found = item[start[user] : stop[user]], np.int64(0)
        keys[:], barred[:], scores[:] = -1, False, 0
        for age in range(min(RECALLED, len(history))):
            share, column = 1 / (count[row[history[-1 - age]]] + 2), min(age, 2) * KINDS
            weight, pull = 0.8 ** max(age - 2, 0), 5000 * 0.7**age * share
            for entry in entries[low[user, -1 - age] : high[user, -1 - age]]:
                at, found = _entered(keys, numbers, met, sums, found, entry >> 32)
                sums[at, LINKS] += 1
                for kind in range(KINDS):
                    times = _DECODED[entry >> 8 * kind & 255]
                    sums[at, COUNTS + column + kind] += weight * times
                    sums[at, SHARES + column + kind] += 1000 * share * weight * times
                    sums[at, STRENGTH] += pull * times / (1 + kind // 2)
        for age in range(keep_seen * min(REPEATED, len(history))):
            at, found = _entered(keys, numbers, met, sums, found, np.int64(history[-1 - age]))
            sums[at, TIMES_SEEN] += 1
            sums[at, LATELY_SEEN] += 1000 / (1 + age)
        for seen in history[keep_seen * len(history) :]:
            slot = slot_of(keys, _SLOTS, np.int64(seen))
            if keys[slot] >= 0:
                barred[numbers[slot]] = True
        for likely in items[user, :FROM_NETWORK]:
            at, found = _entered(keys, numbers, met, sums, found, max(likely, 0))
            barred[at] |= likely >= 0
        nominees = items[user, FROM_NETWORK:]
        for at in range(found):
            if not barred[at]:
                insert(scores, nominees, sums[at, STRENGTH] + sums[at, LATELY_SEEN], met[at])
        for place, listed in enumerate(items[user]):
            if listed >= 0:
                facts, at = evidence[user, place], numbers[slot_of(keys, _SLOTS, listed)]
                for column in range(EVENTS):
                    facts[column] = sums[at, column]
                facts[EVENTS] = count[row[listed]]
                facts[LAST_EVENTS], facts[LENGTH] = count[row[history[-1]]], len(history)


@parallel_kernel
def _shortlists(
    item: Array, start: Array, stop: Array, entries: Array, low: Array, high: Array,
    row: Array, count: Array, keep_seen: bool, items: Array, evidence: Array, parts: int,
) -> None:  # fmt: skip
    for part in numba.prange(parts):
        _shortlist_users(
            item, start, stop, entries, low, high, row, count, keep_seen, items, evidence,
            np.int64(part), parts,
        )  # fmt: skip
