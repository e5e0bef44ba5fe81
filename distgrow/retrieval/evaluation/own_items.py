"""The rules that list a user's own items: by how often they came, or by how lately.

Of items that tie, the one with more training events comes first. Neither rule ever drops seen items.
"""

from collections.abc import Callable

import numba
import numpy as np

from distgrow.data.histories import Histories
from distgrow.jit.annotations import FloatArray, IntArray
from distgrow.jit.compiling import HELPER, kernel
from distgrow.jit.top_list import insert
from distgrow.retrieval.evaluation.baselines import scored_by_place
from distgrow.retrieval.evaluation.metrics import Ranking

_MOST_HALVINGS = 1000  # so that no weight becomes zero
_ITEM_BITS = 0xFFFFFFFF

# Fills `items` [histories, k] with each history's best items, given `counts` and a buffer of zeros like it.
_Search = Callable[[Histories, np.ndarray, np.ndarray, IntArray], None]


def by_frequency(half_life: float, counts: np.ndarray, filler: Ranking) -> Ranking:
    """Each event counts half for every `half_life` of its age, in seconds, or without a clock in visits."""

    def search(histories: Histories, counts: np.ndarray, weights: np.ndarray, items: IntArray) -> None:
        seconds_per_tick = histories.schema.seconds_per_tick or 0.0
        _most_frequent(*_log(histories), seconds_per_tick, half_life, counts, weights, items)

    return _ranking(search, counts, filler)


def by_recency(counts: np.ndarray, filler: Ranking) -> Ranking:
    """The items of the last visit, then those of the one before, and so on."""

    def search(histories: Histories, counts: np.ndarray, weights: np.ndarray, items: IntArray) -> None:
        _most_recent(*_log(histories), counts, weights, items)

    return _ranking(search, counts, filler)


def _log(histories: Histories) -> tuple[IntArray, np.ndarray, bool, IntArray, IntArray]:
    time = np.empty(0, np.int64) if histories.time is None else histories.time
    return histories.item, time, histories.schema.baskets, histories.start, histories.stop


def _ranking(search: _Search, counts: np.ndarray, filler: Ranking) -> Ranking:
    """`filler`'s unseen items complete a list that is short."""
    weights = np.zeros(len(counts))

    def rank(histories: Histories, k: int, drop_seen: bool) -> tuple[IntArray, FloatArray]:
        own = np.full((len(histories), k), -1)
        search(histories, counts, weights, own)
        both = np.concatenate([own, filler(histories, k, True)[0]], axis=1)
        order = np.argsort(both < 0, axis=1, kind="stable")
        return scored_by_place(np.take_along_axis(both, order[:, :k], axis=1))

    return rank


@kernel
def _most_frequent(
    events: IntArray,
    time: np.ndarray,
    baskets: bool,
    start: IntArray,
    stop: IntArray,
    seconds_per_tick: float,
    half_life: float,
    counts: np.ndarray,
    weights: np.ndarray,
    items: IntArray,
) -> None:
    for user in range(len(start)):
        last = stop[user] - 1
        age = 0.0
        weight = 1.0
        for event in range(last, start[user] - 1, -1):
            if event < last and not (baskets and time[event] == time[event + 1]):
                age = (time[last] - time[event]) * seconds_per_tick if seconds_per_tick else age + 1
                weight = 0.5 ** min(age / half_life, _MOST_HALVINGS)
            weights[events[event]] += weight
        _take_heaviest(events[start[user] : stop[user]], counts, weights, items[user])


@kernel
def _most_recent(
    events: IntArray,
    time: np.ndarray,
    baskets: bool,
    start: IntArray,
    stop: IntArray,
    counts: np.ndarray,
    weights: np.ndarray,
    items: IntArray,
) -> None:
    for user in range(len(start)):
        visit = 0
        for event in range(start[user], stop[user]):
            if event == start[user] or not (baskets and time[event] == time[event - 1]):
                visit += 1
            weights[events[event]] = visit
        _take_heaviest(events[start[user] : stop[user]], counts, weights, items[user])


@numba.njit(**HELPER)
def _take_heaviest(history: IntArray, counts: np.ndarray, weights: np.ndarray, items: IntArray) -> None:
    """Fill `items` [k] with the history's items by falling weight, and set their weights back to zero."""
    best_weights = np.zeros(len(items))
    best_keys = np.zeros(len(items), np.int64)
    for item in history[::-1]:
        if weights[item] > 0:
            key = (-np.int64(counts[item]) << 32) | np.int64(item)  # of equal weights, the lowest key wins
            insert(best_weights, best_keys, weights[item], key)
            weights[item] = 0
    for place in range(len(items)):
        if best_weights[place] > 0:
            items[place] = best_keys[place] & _ITEM_BITS
