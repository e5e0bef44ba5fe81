"""A user's shortlist: the items that are rescored, and the evidence on each.

It starts with the network's `FROM_NETWORK` likeliest items. Each other source then adds its best candidates
that the list still lacks. No history may be empty, and everything here is a collective.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distgrow.data.histories import Histories
from distgrow.jit.annotations import FloatArray, IntArray
from distgrow.jit.compiling import kernel
from distgrow.model.known_items import KnownItems
from distgrow.rescoring import neighbours
from distgrow.rescoring.content import Content
from distgrow.rescoring.counting import KINDS, slot_of
from distgrow.rescoring.gate import Gate
from distgrow.rescoring.neighbours import LastEvents
from distgrow.rescoring.own_items import OWN_PLACES, Timeline
from distgrow.rescoring.recipe import Recipe
from distgrow.rescoring.repeats import repeat_scores
from distgrow.rescoring.statistics import statistics_evidence
from distgrow.rescoring.transitions import Transitions

# The places that each source gets.
FROM_NETWORK = 32
FROM_OWN = OWN_PLACES
FROM_TRENDING = 24
FROM_SIMILAR = 32
FROM_RECENT = 16
FROM_COUNTS = 24
MOST_PLACES = FROM_NETWORK + FROM_OWN + FROM_TRENDING + FROM_SIMILAR + FROM_RECENT + FROM_COUNTS

# Of the recent transitions' evidence: the last visit's counts, all shares, the strength and the links.
_RECENT_COLUMNS = np.r_[:KINDS, neighbours.SHARES : neighbours.LINKS + 1]
_SLOTS = 4096  # of a hash table: a power of two, well above a shortlist and its nominees


class Evidence(NamedTuple):
    """Some users' shortlisted items, and what the sources say of them."""

    items: IntArray  # [users, places], −1 where there is none
    # Groups of columns ≥ 0, as `gate.logs_of` takes them. Those of the transitions come first.
    columns: list[FloatArray]
    repeat_scores: FloatArray | None = None  # [users, places], if there is a repeat model


@dataclass(frozen=True)
class Sources:
    """All that a rescorer draws its candidates and its evidence from."""

    recipe: Recipe
    transitions: Transitions
    now: float | None = None  # the time of the newest event in the counts
    trending: IntArray | None = None  # [items], if the recipe has trends
    content: Content | None = None
    repeats: Gate | None = None  # the repeat model

    def shortlist(
        self, histories: Histories, known: KnownItems, likeliest: IntArray, keep_seen: bool
    ) -> Evidence:
        """`likeliest` [users, FROM_NETWORK] comes from the network."""
        recipe = self.recipe
        known_events = known.events_of(histories)
        seen = None if keep_seen else histories
        timeline = Timeline.of(histories, recipe) if recipe.history else None
        recent = LastEvents.of(self.transitions, known_events, recent=True) if recipe.trends else None

        items: IntArray = likeliest.astype(np.int64)
        if timeline is not None and keep_seen:
            items = _widened(items, FROM_OWN)
            timeline.nominate(items, items.shape[1] - FROM_OWN)
        if self.trending is not None:
            items = _with_nominees(items, self.trending[None], FROM_TRENDING, seen)
        if self.content is not None and timeline is not None:
            items = _with_nominees(items, self.content.nominees(timeline), FROM_SIMILAR, seen)
        if recent is not None:
            items = _widened(items, FROM_RECENT)
            recent.nominate(items, items.shape[1] - FROM_RECENT, keep_seen)
        items = _widened(items, FROM_COUNTS)
        of_all_time = LastEvents.of(self.transitions, known_events, recent=False)
        columns = [of_all_time.nominate(items, items.shape[1] - FROM_COUNTS, keep_seen)]

        known_items = known.or_none(items)
        columns.append(neighbours.item_evidence(self.transitions, known_events, known_items))
        if recent is not None:
            columns.append(recent.nominate(items, items.shape[1], keep_seen=False)[..., _RECENT_COLUMNS])
        if timeline is None:
            return Evidence(items, columns)

        statistics = self.transitions.statistics(known.tree.row[known_items])
        statistics[known_items < 0] = 0
        columns.append(statistics_evidence(statistics, recipe))
        of_users = timeline.user_evidence()
        columns.append(of_users[:, None])
        columns.append(timeline.staleness(known.contain(timeline.histories.item), recipe, self.now)[:, None])
        if self.content is not None:
            columns.append(self.content.evidence(timeline, items))
        if not keep_seen:
            return Evidence(items, columns)
        of_own_items = timeline.nominate(items, items.shape[1])
        columns.append(of_own_items)
        if self.repeats is None:
            return Evidence(items, columns)
        return Evidence(items, columns, repeat_scores(self.repeats, of_own_items, of_users))


def _widened(items: IntArray, places: int) -> IntArray:
    return np.hstack([items, np.full((len(items), places), -1)])


def _with_nominees(items: IntArray, nominees: IntArray, places: int, seen: Histories | None) -> IntArray:
    """With more `places`, for the first `nominees` [users or 1, n] that are neither listed nor `seen`."""
    items = _widened(items, places)
    if seen is None:
        seen = Histories.packed(np.empty(0, np.int32), np.zeros(len(items), np.int64))
    nominees = np.ascontiguousarray(nominees, np.int64)
    _append(items, items.shape[1] - places, nominees, seen.item, seen.start, seen.stop)
    return items


@kernel
def _append(
    items: IntArray, filled: int, nominees: IntArray, events: IntArray, start: IntArray, stop: IntArray
) -> None:
    keys = np.empty(_SLOTS, np.int32)
    is_taken = np.empty(_SLOTS, np.bool_)
    for user in range(len(items)):
        history = events[start[user] : stop[user]]
        # No more can be passed over than are listed or seen, unless nominees repeat.
        own_nominees = nominees[min(user, len(nominees) - 1), : 2 * items.shape[1] + len(history)]
        size = 2
        while size < 2 * len(own_nominees) + 1:
            size *= 2
        keys[:size] = -1
        is_taken[:size] = False
        for item in own_nominees:
            if item >= 0:
                keys[slot_of(keys, size, item)] = item
        # Marking a free slot does no harm, since no nominee's search ends there.
        for item in history:
            is_taken[slot_of(keys, size, np.int64(item))] = True
        for item in items[user, :filled]:
            is_taken[slot_of(keys, size, item)] = True

        place = filled
        for item in own_nominees:
            slot = slot_of(keys, size, item)
            if item >= 0 and not is_taken[slot] and place < items.shape[1]:
                is_taken[slot] = True
                items[user, place] = item
                place += 1
