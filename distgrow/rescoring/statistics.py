"""What the training events say of each item by itself: how it repeats, how old it is, and its trends."""

import numpy as np

from distgrow.data.arrays import largest
from distgrow.data.histories import Histories
from distgrow.jit.annotations import FloatArray, IntArray
from distgrow.jit.compiling import kernel
from distgrow.rescoring.recipe import Recipe

# The columns. Ages are in paces.
USERS = 0  # who have an event of the item
REPEATS = 1  # events whose user has a later one of the item
TARGETS = 2  # events of a type to predict
INTERVALS = 3  # the sum of the times from each repeat to the user's next event of the item
FIRST_AGE = 4  # of its first event
LAST_AGE = 5  # and of its last
TRENDS = 6  # its users, each fading from their last event of it: so no single user makes a trend
HALF_LIVES = 4.0 ** np.arange(1, -5, -1)  # of those columns, in paces; each is a quarter of the one before
STATISTICS = TRENDS + len(HALF_LIVES)
_LONGEST_HALF_LIFE = float(HALF_LIVES[0])

_TRENDING_ITEMS = 100  # that a run keeps for each of these half-lives
_TRENDING_COLUMNS = (TRENDS + 2, TRENDS + 3, TRENDS + 4, TRENDS + 5)
RECENT = TRENDS + 2  # fades as the recent transitions do


def count_statistics(
    training: Histories, row_of: IntArray, row_start: int, row_end: int, recipe: Recipe, now: float | None
) -> FloatArray:
    """[rows, STATISTICS] of the items in these rows of the table. `now` is the newest event's time."""
    schema = training.schema
    statistics = np.zeros((row_end - row_start, STATISTICS), np.float32)
    time = np.empty(0) if training.time is None else training.time
    now_in_ticks = 0.0
    paces_per_tick = 0.0
    if recipe.trends and now is not None and schema.seconds_per_tick is not None:
        now_in_ticks = now / schema.seconds_per_tick
        paces_per_tick = schema.seconds_per_tick / recipe.pace
    types = np.empty(0, np.uint32) if training.type is None else training.type
    target_types = np.array(schema.target_types, np.uint32)
    log = (training.item, training.start, training.stop, time, now_in_ticks, paces_per_tick)
    _count(*log, types, target_types, row_of, row_start, statistics)
    return statistics


@kernel
def _count(
    events: IntArray,
    start: IntArray,
    stop: IntArray,
    time: np.ndarray,
    now: float,
    paces_per_tick: float,
    types: IntArray,
    target_types: IntArray,
    row_of: IntArray,
    row_start: int,
    statistics: FloatArray,
) -> None:
    later_event = np.full(len(statistics), -1, np.int64)  # of each item: the one that was read last
    later_dated_event = later_event.copy()  # likewise, of those whose time is not from a wrong clock
    for user in range(len(start)):
        for event in range(stop[user] - 1, start[user] - 1, -1):
            row = row_of[events[event]] - row_start
            if not 0 <= row < len(statistics):
                continue
            columns = statistics[row]
            is_repeat = event < later_event[row] < stop[user]
            later_event[row] = event
            columns[REPEATS if is_repeat else USERS] += 1
            for target_type in target_types:
                if types[event] == target_type:
                    columns[TARGETS] += 1

            if not paces_per_tick:
                continue
            age = (now - time[event]) * paces_per_tick
            if age < -1e-3:  # from a wrong clock
                continue
            age = max(age, 0.0)
            later = later_dated_event[row]
            later_dated_event[row] = event
            columns[FIRST_AGE] = max(columns[FIRST_AGE], age)
            columns[LAST_AGE] = age if later < 0 else min(columns[LAST_AGE], age)
            if event < later < stop[user]:
                columns[INTERVALS] += (time[later] - time[event]) * paces_per_tick
                continue
            weight = 0.5 ** (age / _LONGEST_HALF_LIFE)
            for column in range(TRENDS, STATISTICS):
                if weight < 1e-6:
                    break
                columns[column] += weight
                weight = (weight * weight) ** 2


class Trending:
    """The items that lead each trend, among the rows that it has been shown."""

    def __init__(self) -> None:
        self.leaders: list[list[tuple[float, int]]] = [[] for _ in _TRENDING_COLUMNS]  # counts and items

    def add(self, items: IntArray, statistics: FloatArray) -> None:
        for leaders, column in zip(self.leaders, _TRENDING_COLUMNS, strict=True):
            counts = statistics[:, column]
            candidates = np.flatnonzero(counts > 0)
            candidates = candidates[np.argsort(items[candidates])]  # so that ties do not depend on the shards
            best = candidates[largest(counts[candidates], _TRENDING_ITEMS)]
            leaders += zip(counts[best].tolist(), items[best].tolist(), strict=True)
            leaders[:] = _ranked(leaders)

    @staticmethod
    def merged(leaders_by_worker: list[list[list[tuple[float, int]]]]) -> list[int]:
        """Distinct items: the first of every trend, then the second of every trend, and so on."""
        places = []
        for lists in zip(*leaders_by_worker, strict=True):
            leaders = _ranked([leader for of_worker in lists for leader in of_worker])
            places += [(place, item) for place, (_, item) in enumerate(leaders)]
        return list(dict.fromkeys(item for _, item in sorted(places)))


def _ranked(leaders: list[tuple[float, int]]) -> list[tuple[float, int]]:
    return sorted(leaders, key=lambda leader: (-leader[0], leader[1]))[:_TRENDING_ITEMS]


def statistics_evidence(statistics: FloatArray, recipe: Recipe) -> FloatArray:
    """[..., columns] ≥ 0, from some items' `statistics` [..., STATISTICS]."""
    users = statistics[..., USERS]
    repeats = statistics[..., REPEATS]
    columns = [users, 20 * repeats / (users + 2), 20 * statistics[..., TARGETS] / (users + repeats + 2)]
    if recipe.trends:
        columns.append(20 * statistics[..., INTERVALS] / (repeats + 1))
        columns.append(200 * statistics[..., FIRST_AGE])
        columns.append(200 * statistics[..., LAST_AGE])
        columns += [4 * statistics[..., column] for column in range(TRENDS, STATISTICS)]
    return np.stack(columns, axis=-1)
