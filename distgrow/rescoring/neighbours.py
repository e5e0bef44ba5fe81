"""Candidates and evidence from the transitions: the neighbours of a user's last events.

Where seen items may be recommended, the user's latest items are candidates here too.
"""

from dataclasses import dataclass

import numba
import numpy as np
import torch

from distgrow.data.histories import Histories
from distgrow.jit.annotations import FloatArray, IntArray
from distgrow.jit.compiling import HELPER, INLINE, parallel_kernel
from distgrow.jit.top_list import insert
from distgrow.rescoring.counting import CODE_SCALE, JUST_BEFORE, KINDS, NEIGHBOURS, slot_of
from distgrow.rescoring.statistics import RECENT
from distgrow.rescoring.transitions import Transitions

SOURCE_EVENTS = 10  # a user's last events, whose neighbours are candidates
REPEATABLE_EVENTS = 200  # a user's last events, whose own items are candidates

# The columns of the evidence. An event's age is 0 in the user's last visit, 1 for the one before, and so on.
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
SUMMED = EVENTS  # the columns before this one are sums over the user's events

_DECODED = np.expm1(np.arange(256) / CODE_SCALE).astype(np.float32)  # the count that a byte stands for
_SLOTS = 2048  # of a hash table: a power of two, well above a user's candidates
_NEIGHBOURS_AND_OWN = SOURCE_EVENTS * NEIGHBOURS + REPEATABLE_EVENTS


@dataclass(frozen=True)
class LastEvents:
    """Some users' last events, with their items' neighbours. Arrays are [users, events], newest last."""

    histories: Histories  # of known items alone; they may be empty
    entries: IntArray
    entry_start: IntArray
    entry_stop: IntArray
    popularity: FloatArray  # of the event's item, on the scale of the entries' counts
    age: IntArray

    @staticmethod
    def of(transitions: Transitions, histories: Histories, recent: bool) -> "LastEvents":
        """With the `recent` neighbours, or those of all time. This is a collective."""
        tree = transitions.table.tree
        places = histories.stop[:, None] + np.arange(-SOURCE_EVENTS, 0)
        is_real = places >= histories.start[:, None]
        rows = np.zeros(places.shape, np.int64)
        rows[is_real] = tree.row[histories.item[places[is_real]]]
        popularity = transitions.statistics(rows)[..., RECENT].copy() if recent else tree.count[rows]

        ends_visit = np.ones(places.shape, np.int64)
        if histories.schema.baskets and histories.time is not None and is_real.any():
            time = histories.time[places.clip(min=0)]
            ends_visit[:, :-1] = time[:, :-1] != time[:, 1:]
        age = ends_visit[:, ::-1].cumsum(axis=1)[:, ::-1] - 1
        return LastEvents(histories, *transitions.entries(rows, recent), popularity, age)

    def nominate(self, items: IntArray, filled: int, keep_seen: bool) -> FloatArray:
        """Fill the places of `items` [users, places] from `filled` on with the best other candidates.

        Returns the first `SUMMED` columns of the evidence for all places, [users, places, SUMMED].
        """
        evidence = np.zeros((*items.shape, SUMMED), np.float32)
        histories = self.histories
        _fill_in_threads(
            (histories.item, histories.start, histories.stop),
            (self.entries, self.entry_start, self.entry_stop, self.popularity, self.age),
            keep_seen,
            items,
            filled,
            evidence,
            min(len(items), torch.get_num_threads()),
        )
        return evidence


def item_evidence(transitions: Transitions, histories: Histories, items: IntArray) -> FloatArray:
    """[users, places, EVIDENCE − SUMMED] the other columns, for known `items` or −1. This is a collective."""
    tree = transitions.table.tree
    rows = tree.row[items]
    events = np.where(items >= 0, tree.count[rows], 0)
    late_share = (transitions.late(rows) + 0.3) / (events + 1)  # smoothed, for items with few events
    has_events = histories.lengths > 0
    last_events = np.zeros(len(items), np.float32)
    last_events[has_events] = tree.count[tree.row[histories.item[histories.stop[has_events] - 1]]]

    evidence = np.empty((*items.shape, EVIDENCE - SUMMED), np.float32)
    evidence[..., EVENTS - SUMMED] = events
    evidence[..., LATE - SUMMED] = np.where(items >= 0, late_share, 0)
    evidence[..., LAST_EVENTS - SUMMED] = last_events[:, None]
    evidence[..., LENGTH - SUMMED] = histories.lengths[:, None]
    return evidence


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
    histories: tuple[IntArray, ...],
    last_events: tuple[np.ndarray, ...],
    keep_seen: bool,
    items: IntArray,
    filled: int,
    evidence: FloatArray,
    thread: int,
    threads: int,
) -> None:
    """Complete `items` and fill `evidence`, for one thread's users."""
    events, start, stop = histories
    entries, entry_start, entry_stop, popularity, age = last_events
    most_candidates = _NEIGHBOURS_AND_OWN + filled
    keys = np.empty(_SLOTS, np.int32)
    indices = np.empty(_SLOTS, np.int32)
    candidates = np.empty(most_candidates, np.int64)
    sums = np.empty((most_candidates, SUMMED), np.float32)
    excluded = np.empty(most_candidates, np.bool_)
    best_scores = np.empty(items.shape[1] - filled, np.float32)

    for user in range(thread, len(start), threads):
        history = events[start[user] : stop[user]]
        found = np.int64(0)
        keys[:] = -1
        excluded[:] = False
        best_scores[:] = 0

        for back in range(1, 1 + min(SOURCE_EVENTS, len(history))):
            neighbours = entries[entry_start[user, -back] : entry_stop[user, -back]]
            found = _add_neighbours(
                keys, indices, candidates, sums, found, neighbours, age[user, -back], popularity[user, -back]
            )
        if keep_seen:
            found = _add_own_items(keys, indices, candidates, sums, found, history)
        elif len(best_scores):
            for seen in history:
                slot = slot_of(keys, _SLOTS, np.int64(seen))
                if keys[slot] >= 0:
                    excluded[indices[slot]] = True
        # The items that are on the shortlist already need evidence too.
        for item in items[user, :filled]:
            if item >= 0:
                index, found = _find_or_add(keys, indices, candidates, sums, found, item)
                excluded[index] = True

        best_items = items[user, filled:]
        for index in range(found):
            if not excluded[index]:
                score = sums[index, STRENGTH] + sums[index, LATELY_SEEN]
                insert(best_scores, best_items, score, candidates[index])

        for place, item in enumerate(items[user]):
            if item >= 0:
                index = indices[slot_of(keys, _SLOTS, item)]
                for column in range(SUMMED):
                    evidence[user, place, column] = sums[index, column]


@parallel_kernel
def _fill_in_threads(
    histories: tuple[IntArray, ...],
    last_events: tuple[np.ndarray, ...],
    keep_seen: bool,
    items: IntArray,
    filled: int,
    evidence: FloatArray,
    threads: int,
) -> None:
    for thread in numba.prange(threads):
        _fill_users(histories, last_events, keep_seen, items, filled, evidence, np.int64(thread), threads)
