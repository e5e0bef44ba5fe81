"""A user's shortlist: the items that are rescored, and the evidence that the counts give on each.

It holds the network's `FROM_NETWORK` likeliest items, and then the `FROM_COUNTS` best other *candidates*:
neighbours of the user's last events and, where seen items may be recommended, the user's own items.
"""

import numba
import numpy as np
import torch

from distgrow.data.histories import Histories
from distgrow.jit.annotations import FloatArray, IntArray
from distgrow.jit.compiling import HELPER, INLINE, parallel_kernel
from distgrow.jit.top_list import insert
from distgrow.rescoring.counting import CODE_SCALE, JUST_BEFORE, KINDS, NEIGHBOURS, slot_of
from distgrow.rescoring.transitions import Transitions

FROM_NETWORK = 32
FROM_COUNTS = 24
SOURCE_EVENTS = 10  # a user's last events, whose neighbours are candidates
REPEATABLE_EVENTS = 200  # a user's last events, whose own items are candidates

# The columns of the evidence. An event's age is 0 for the user's last, 1 for the one before, and so on.
_AGE_GROUPS = 3  # ages 0, 1, and all others
COUNTS = 0  # [age groups × kinds] how often the item was a neighbour of the user's events
SHARES = COUNTS + _AGE_GROUPS * KINDS  # [age groups × kinds] the same, relative to those events' popularity
STRENGTH = SHARES + _AGE_GROUPS * KINDS  # all shares in one number, fading with age
LINKS = STRENGTH + 1  # how many of the user's events have the item as a neighbour
TIMES_SEEN = STRENGTH + 2  # the user's own events on the item
LATELY_SEEN = STRENGTH + 3  # the same, fading with age
EVENTS = STRENGTH + 4  # the item's training events
LATE = STRENGTH + 5  # the share of those that came late in their users' histories
LAST_EVENTS = STRENGTH + 6  # the training events of the user's last item
LENGTH = STRENGTH + 7  # of the user's history
EVIDENCE = STRENGTH + 8  # the number of columns
_SUMMED = EVENTS  # the columns before this one are sums over the user's events

_DECODED = np.expm1(np.arange(256) / CODE_SCALE).astype(np.float32)  # the count that a byte stands for
_MOST_CANDIDATES = SOURCE_EVENTS * NEIGHBOURS + REPEATABLE_EVENTS + FROM_NETWORK
_SLOTS = 2048  # of a hash table: a power of two, well above `_MOST_CANDIDATES`


def shortlist(
    transitions: Transitions, histories: Histories, likeliest: IntArray, keep_seen: bool
) -> tuple[IntArray, FloatArray]:
    """Items [users, places], −1 where there is none, and their evidence [users, places, EVIDENCE] ≥ 0.

    `likeliest` [users, FROM_NETWORK] comes from the network. No history may be empty. This is a collective.
    """
    tree = transitions.table.tree
    users = len(histories)
    items = np.full((users, FROM_NETWORK + FROM_COUNTS), -1)
    items[:, :FROM_NETWORK] = likeliest
    evidence = np.zeros((*items.shape, EVIDENCE), np.float32)

    last_items, _ = histories.latest(SOURCE_EVENTS)
    entries, entry_start, entry_stop = transitions.entries(tree.row[last_items])
    _fill_in_threads(
        histories.item,
        histories.start,
        histories.stop,
        entries,
        entry_start,
        entry_stop,
        tree.row,
        tree.count,
        keep_seen,
        items,
        evidence,
        min(users, torch.get_num_threads()),
    )

    late_events = transitions.late(tree.row[items])
    late_share = (late_events + 0.3) / (evidence[..., EVENTS] + 1)  # smoothed, for items with few events
    evidence[..., LATE] = np.where(items >= 0, late_share, 0)
    return items, evidence


# The kernels below keep one user's candidates in four arrays. `candidates` lists their items and `sums` their
# summed evidence. `keys` and `indices` are a hash table from an item to its index in those two.


@numba.njit(**INLINE)
def _find_or_add(
    keys: IntArray, indices: IntArray, candidates: IntArray, sums: FloatArray, found: int, item: int
) -> tuple[int, int]:
    """An item's index among the candidates, and how many candidates there now are."""
    slot = slot_of(keys, _SLOTS, item)
    if keys[slot] < 0:
        keys[slot] = item
        indices[slot] = found
        candidates[found] = item
        sums[found] = 0
        found += 1
    return indices[slot], found


@numba.njit(**INLINE)
def _add_neighbours(
    keys: IntArray,
    indices: IntArray,
    candidates: IntArray,
    sums: FloatArray,
    found: int,
    entries: IntArray,
    age: int,
    popularity: float,
) -> int:
    """Add the neighbours of one event, whose item has `popularity` training events. Returns `found`."""
    share = 1 / (popularity + 2)
    first_column = min(age, _AGE_GROUPS - 1) * KINDS
    weight = 0.8 ** max(age - (_AGE_GROUPS - 1), 0)  # within the last age group
    strength_scale = 5000 * 0.7**age * share
    for entry in entries:
        index, found = _find_or_add(keys, indices, candidates, sums, found, entry >> 32)
        sums[index, LINKS] += 1
        for kind in range(KINDS):
            count = _DECODED[(entry >> (8 * kind)) & 255]
            discount = 2 if kind >= JUST_BEFORE else 1
            sums[index, COUNTS + first_column + kind] += weight * count
            sums[index, SHARES + first_column + kind] += 1000 * share * weight * count
            sums[index, STRENGTH] += strength_scale * count / discount
    return found


@numba.njit(**INLINE)
def _add_own_items(
    keys: IntArray, indices: IntArray, candidates: IntArray, sums: FloatArray, found: int, history: IntArray
) -> int:
    """Add the items of the user's last events. Returns `found`."""
    for age in range(min(REPEATABLE_EVENTS, len(history))):
        index, found = _find_or_add(keys, indices, candidates, sums, found, np.int64(history[-1 - age]))
        sums[index, TIMES_SEEN] += 1
        sums[index, LATELY_SEEN] += 1000 / (1 + age)
    return found


@numba.njit(**HELPER)
def _fill_users(
    events: IntArray,
    start: IntArray,
    stop: IntArray,
    entries: IntArray,
    entry_start: IntArray,
    entry_stop: IntArray,
    row_of: IntArray,
    row_events: FloatArray,
    keep_seen: bool,
    items: IntArray,
    evidence: FloatArray,
    thread: int,
    threads: int,
) -> None:
    """Complete `items`, and fill every column of `evidence` but `LATE`, for one thread's users."""
    keys = np.empty(_SLOTS, np.int32)
    indices = np.empty(_SLOTS, np.int32)
    candidates = np.empty(_MOST_CANDIDATES, np.int64)
    sums = np.empty((_MOST_CANDIDATES, _SUMMED), np.float32)
    excluded = np.empty(_MOST_CANDIDATES, np.bool_)
    best_scores = np.empty(FROM_COUNTS, np.float32)

    for user in range(thread, len(start), threads):
        history = events[start[user] : stop[user]]
        found = np.int64(0)
        keys[:] = -1
        excluded[:] = False
        best_scores[:] = 0

        for age in range(min(SOURCE_EVENTS, len(history))):
            neighbours = entries[entry_start[user, -1 - age] : entry_stop[user, -1 - age]]
            popularity = row_events[row_of[history[-1 - age]]]
            found = _add_neighbours(keys, indices, candidates, sums, found, neighbours, age, popularity)
        if keep_seen:
            found = _add_own_items(keys, indices, candidates, sums, found, history)
        else:
            for seen in history:
                slot = slot_of(keys, _SLOTS, np.int64(seen))
                if keys[slot] >= 0:
                    excluded[indices[slot]] = True
        # The network's items need evidence too, but are on the shortlist already.
        for item in items[user, :FROM_NETWORK]:
            if item >= 0:
                index, found = _find_or_add(keys, indices, candidates, sums, found, item)
                excluded[index] = True

        best_items = items[user, FROM_NETWORK:]
        for index in range(found):
            if not excluded[index]:
                score = sums[index, STRENGTH] + sums[index, LATELY_SEEN]
                insert(best_scores, best_items, score, candidates[index])

        for place, item in enumerate(items[user]):
            if item >= 0:
                index = indices[slot_of(keys, _SLOTS, item)]
                columns = evidence[user, place]
                for column in range(_SUMMED):
                    columns[column] = sums[index, column]
                columns[EVENTS] = row_events[row_of[item]]
                columns[LAST_EVENTS] = row_events[row_of[history[-1]]]
                columns[LENGTH] = len(history)


@parallel_kernel
def _fill_in_threads(
    events: IntArray,
    start: IntArray,
    stop: IntArray,
    entries: IntArray,
    entry_start: IntArray,
    entry_stop: IntArray,
    row_of: IntArray,
    row_events: FloatArray,
    keep_seen: bool,
    items: IntArray,
    evidence: FloatArray,
    threads: int,
) -> None:
    for thread in numba.prange(threads):
        _fill_users(
            events,
            start,
            stop,
            entries,
            entry_start,
            entry_stop,
            row_of,
            row_events,
            keep_seen,
            items,
            evidence,
            np.int64(thread),
            threads,
        )
