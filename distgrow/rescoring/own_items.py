"""Candidates and evidence from the user's own history: how often, how lately and how regularly items came."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numba
import numpy as np
import torch

from distgrow.data.arrays import owners
from distgrow.data.histories import Histories
from distgrow.jit.annotations import FloatArray, IntArray
from distgrow.jit.compiling import INLINE, kernel
from distgrow.jit.top_list import insert
from distgrow.rescoring.counting import slot_of
from distgrow.rescoring.recipe import Recipe

READ_EVENTS = 1000  # a user's last
OWN_PLACES = 40  # of a shortlist

# The columns of the evidence. Ages count back from the user's last event, in paces or in visits.
VISITS = 0  # that have the item
_BY_VISITS = 1  # the same, fading at each of these half-lives
_VISIT_HALF_LIVES = np.array([1.0, 4.0, 16.0, 64.0], np.float32)
_BY_TIME = _BY_VISITS + len(_VISIT_HALF_LIVES)  # and at each of these
_TIME_HALF_LIVES = np.array([1 / 256, 1 / 4, 1.0, 4.0], np.float32)
_LAST_AGE = _BY_TIME + len(_TIME_HALF_LIVES)  # of its last event
_FIRST_AGE = _LAST_AGE + 1
_LAST_VISIT = _LAST_AGE + 2  # the same two in visits
_FIRST_VISIT = _LAST_AGE + 3
_LAST_INTERVAL = _LAST_AGE + 4  # between its last two visits
_MEAN_INTERVAL = _LAST_AGE + 5
_CYCLES = _LAST_AGE + 6  # how many mean intervals have passed since its last event
_RECENCY = _LAST_AGE + 7  # falls with the number of other items since then
_RETURNS = _LAST_AGE + 8  # how often the user came to it from another item
_DWELL = _LAST_AGE + 9  # from its last event to the user's next
_BASKET_SHARES = _LAST_AGE + 10  # its share of each of its visits, fading
_TARGETS = _LAST_AGE + 11  # its events of a type to predict
_LAST_IS_TARGET = _LAST_AGE + 12
_LAST_WEIGHT = _LAST_AGE + 13  # of its last event's type
_WEIGHTS = _LAST_AGE + 14  # of all its events' types, fading
_COLUMNS = _LAST_AGE + 15

_AGE_SCALE = 2000.0  # the gate takes log(1 + x), so this sets the shortest age that it tells from none
_MOST_HALF_LIVES = 60  # smaller weights would be denormal numbers, which are slow
_SLOTS = 4096  # of a hash table: a power of two, well above `READ_EVENTS`


@dataclass(frozen=True)
class Timeline:
    """The last events of some users, end to end, unknown items among them. No history is empty."""

    histories: Histories
    age: np.ndarray  # [events] in paces, from the user's last event
    visit_age: IntArray  # [events] in visits
    visit_size: IntArray  # [events]
    is_target: np.ndarray  # [events]
    type_weight: np.ndarray  # [events]

    @staticmethod
    def of(histories: Histories, recipe: Recipe) -> Timeline:
        recent = histories.tail(READ_EVENTS).compact()
        events = np.arange(len(recent.item))
        last = (recent.stop - 1)[owners(recent.lengths)]

        starts_visit = np.ones(len(events), bool)
        if recent.schema.baskets and recent.time is not None:
            starts_visit[1:] = recent.time[1:] != recent.time[:-1]
            starts_visit[recent.start] = True
        visit = np.cumsum(starts_visit) - 1
        clock = recent.seconds(events) if recent.schema.has_clock else visit
        is_target = np.ones(len(events), bool)
        type_weight = np.zeros(len(events))
        if recent.type is not None and recipe.type_weights:
            is_target = recent.schema.is_target(recent.type)
            type_weight = recipe.weights_of(recent.type)
        age = np.maximum(clock[last] - clock, 0) / recipe.pace
        return Timeline(recent, age, visit[last] - visit, np.bincount(visit)[visit], is_target, type_weight)

    @cached_property
    def _fading(self) -> FloatArray:
        """[events, half-lives] each event's weight at the half-lives in visits, and then at those in time."""
        by_visits = self.visit_age.astype(np.float32)[:, None] / _VISIT_HALF_LIVES
        by_time = self.age.astype(np.float32)[:, None] / _TIME_HALF_LIVES
        half_lives = torch.from_numpy(np.hstack([by_visits, by_time])).clamp_max_(_MOST_HALF_LIVES)
        return half_lives.neg_().exp2_().mul_(10).numpy()

    def nominate(self, items: IntArray, filled: int) -> FloatArray:
        """Fill the places of `items` [users, places] from `filled` on with the users' best other items.

        Returns the evidence for all places, [users, places, columns] ≥ 0.
        """
        evidence = np.zeros((*items.shape, _COLUMNS), np.float32)
        histories = self.histories
        columns = (self.age, self.visit_age, self.visit_size, self.is_target, self.type_weight, self._fading)
        _fill_users(histories.item, histories.start, histories.stop, columns, items, filled, evidence)
        return evidence

    def user_evidence(self) -> FloatArray:
        """[users, columns] ≥ 0, of each history as a whole."""
        histories = self.histories
        first = histories.start
        last = histories.stop - 1
        visits = self.visit_age[first] + 1
        previous_visit = np.maximum(last - self.visit_size[last], first)
        keys = np.sort(histories.keys())
        repeats = np.bincount(keys[1:][keys[1:] == keys[:-1]] >> 32, minlength=len(histories))
        columns = [
            visits,
            self.visit_size[last],
            _AGE_SCALE * self.age[first] / visits,
            _AGE_SCALE * self.age[previous_visit],
            10 * repeats / histories.lengths,
            self.is_target[last],
            10 * self.type_weight[last],
        ]
        return np.stack(columns, axis=1).astype(np.float32)

    def staleness(self, is_known: np.ndarray, recipe: Recipe, now: float | None) -> FloatArray:
        """[users, columns] ≥ 0: how far each history has gone past the model. `is_known` is [events]."""
        histories = self.histories
        last = histories.stop - 1
        last_known = np.maximum.reduceat(np.where(is_known, np.arange(len(is_known)), -1), histories.start)
        columns = [last - np.maximum(last_known, histories.start - 1)]
        if recipe.trends and now is not None:
            lead = 50 * (histories.seconds(last) - now) / recipe.pace
            # No gate has learned from a lead of much more than a pace.
            columns += [lead.clip(0, 100), (-lead).clip(0, None)]
        return np.stack(columns, axis=1).astype(np.float32)


@numba.njit(**INLINE)
def _add_event(
    sums: FloatArray, columns: tuple[np.ndarray, ...], event: int, stop: int, other_items: int
) -> None:
    """Add an event to its item's `sums`. A user's events come newest first."""
    ages, visit_ages, visit_sizes, is_target, type_weights, fading = columns
    age = _AGE_SCALE * ages[event]
    visit_age = visit_ages[event]
    if sums[VISITS] == 0:
        sums[_LAST_AGE] = age
        sums[_LAST_VISIT] = visit_age
        sums[_RECENCY] = 100 / (1 + other_items) ** 2
        sums[_LAST_IS_TARGET] = is_target[event]
        sums[_LAST_WEIGHT] = 10 * type_weights[event]
        if event + 1 < stop:
            sums[_DWELL] = 10 * max(age - _AGE_SCALE * ages[event + 1], 0)
    sums[_TARGETS] += is_target[event]
    sums[_WEIGHTS] += 10 * type_weights[event] / (1 + visit_age / 8)
    if sums[VISITS] > 0 and sums[_FIRST_VISIT] == visit_age:  # twice in one basket
        return

    if sums[VISITS] == 1:
        sums[_LAST_INTERVAL] = max(age - sums[_LAST_AGE], 0)
    if sums[VISITS] == 0 or visit_age > sums[_FIRST_VISIT] + 1:
        sums[_RETURNS] += 1
    sums[VISITS] += 1
    sums[_FIRST_AGE] = age
    sums[_FIRST_VISIT] = visit_age
    sums[_BASKET_SHARES] += 100 / (visit_sizes[event] * (1 + visit_age / 16))
    for index in range(_LAST_AGE - _BY_VISITS):
        sums[_BY_VISITS + index] += fading[event, index]


@kernel
def _fill_users(
    events: IntArray,
    start: IntArray,
    stop: IntArray,
    columns: tuple[np.ndarray, ...],
    items: IntArray,
    filled: int,
    evidence: FloatArray,
) -> None:
    # `keys` and `indices` are a hash table from an item to its index in `own` and `sums`, by recency.
    keys = np.empty(_SLOTS, np.int32)
    indices = np.empty(_SLOTS, np.int32)
    own = np.empty(READ_EVENTS, np.int64)
    sums = np.empty((READ_EVENTS, _COLUMNS), np.float32)
    is_listed = np.empty(READ_EVENTS, np.bool_)
    best_scores = np.empty(items.shape[1] - filled, np.float32)
    best = np.empty(len(best_scores), np.int64)

    for user in range(len(start)):
        size = 2
        while size < 2 * (stop[user] - start[user]):
            size *= 2
        keys[:size] = -1
        found = 0
        for event in range(stop[user] - 1, start[user] - 1, -1):
            slot = slot_of(keys, size, np.int64(events[event]))
            if keys[slot] < 0:
                keys[slot] = events[event]
                indices[slot] = found
                own[found] = events[event]
                sums[found] = 0
                is_listed[found] = False
                found += 1
            _add_event(sums[indices[slot]], columns, event, stop[user], indices[slot])

        for item in items[user, :filled]:
            slot = slot_of(keys, size, item)
            if item >= 0 and keys[slot] >= 0:
                is_listed[indices[slot]] = True
        best_scores[:] = -1
        for index in range(found):
            if not is_listed[index]:
                score = sums[index, _BY_VISITS + 2] + sums[index, _BY_TIME + 3] + sums[index, _RECENCY]
                insert(best_scores, best, score, index)
        for place, score in enumerate(best_scores):
            if score >= 0:
                items[user, filled + place] = own[best[place]]

        for place, item in enumerate(items[user]):
            slot = slot_of(keys, size, item)
            if item >= 0 and keys[slot] >= 0:
                row = evidence[user, place]
                row[:] = sums[indices[slot]]
                if row[VISITS] > 1:
                    row[_MEAN_INTERVAL] = max(row[_FIRST_AGE] - row[_LAST_AGE], 0) / (row[VISITS] - 1)
                    row[_CYCLES] = 5 * row[_LAST_AGE] / (row[_MEAN_INTERVAL] + 1)
