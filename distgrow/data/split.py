"""Which events train the model, and which are held out to judge it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from distgrow.config import RequestedSettings
from distgrow.data import leaks, outliers, times
from distgrow.data.arrays import CHUNK_SIZE, containing, ranges, runs_within
from distgrow.data.histories import Histories
from distgrow.data.prepared import Prepared
from distgrow.errors import UserError

SAMPLED_USERS = 4000
MOST_HISTORY_READ = 1 << 26  # the length of one user's history, times their held-out events
REPLAYED = 8  # events before a user's new ones
MOST_HELD_OUT = 0.05  # of the events, where the split is free to choose


@dataclass(frozen=True)
class Split:
    """User u trains on the events from `train_start[u]` to `train_stop[u]`.

    `valid` and `test` are the places of targets.
    """

    train_stop: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    train_start: np.ndarray | None = None  # where some user does not train from their first event on

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def training(self, data: Prepared) -> Histories:
        start = data.offsets[:-1] if self.train_start is None else self.train_start
        return Histories(data.item, start, self.train_stop)

    def learned(self, data: Prepared) -> Histories:
        """What batches are made of. A run that continues another learns the new events, and a few before."""
        if data.new is None:
            return self.training(data)
        places, start = np.flatnonzero(data.new)[::-1], self.train_stop.copy()
        start[containing(data.offsets, places)] = places  # the earliest is written last
        replayed = np.maximum(start - REPLAYED, self.training(data).start)
        start = np.where(start < self.train_stop, replayed, self.train_stop)
        return Histories(data.item, start, self.train_stop)


def cases(data: Prepared, places: np.ndarray) -> tuple[Histories, np.ndarray]:
    """For held-out events: everything that their users did before, and the items to predict."""
    return Histories(data.item, data.offsets[containing(data.offsets, places)], places), data.item[places]


def make_split(data: Prepared, settings: RequestedSettings) -> Split:
    kind = settings.data.split
    if "part" in data.events.column_names and kind != "given":
        raise UserError(f"The data comes with its own validation and test files; it has no {kind} split.")
    if settings.data.split_at is not None and kind != "time":
        raise UserError("--split-at goes with --split time.")
    split = _SPLITS[kind](data, settings, np.random.default_rng(settings.seed))
    valid, test = (_affordable(data, _unlearned(data, each)) for each in (split.valid, split.test))
    split = replace(split, valid=valid, test=test)
    lengths = split.training(data).lengths
    if ((capped := outliers.capped(lengths)) < lengths).any():
        split = replace(split, train_start=split.train_stop - capped)
    if not (len(split.valid) and len(split.test) and (split.learned(data).lengths > 1).any()):
        raise UserError(
            f"The log is too small for the {kind} split: its {len(data.item):,} events of "
            f"{len(data.users):,} users leave {np.maximum(split.training(data).lengths - 1, 0).sum():,} to "
            f"train on, {len(split.valid):,} to validate and {len(split.test):,} to test. "
            "It needs more users with several events each."
        )
    return split


def _unlearned(data: Prepared, places: np.ndarray) -> np.ndarray:
    return places if data.new is None else places[data.new[places]]


def _affordable(data: Prepared, places: np.ndarray) -> np.ndarray:
    """Each held-out event is ranked against its whole history, so a huge user's are thinned out evenly."""
    users, first, count = np.unique(containing(data.offsets, places), return_index=True, return_counts=True)
    every = -(-count * np.diff(data.offsets)[users] // MOST_HISTORY_READ)
    return places[(np.arange(len(places)) - np.repeat(first, count)) % np.repeat(every, count) == 0]


def _ending_anew(data: Prepared, histories: Histories, events: int) -> np.ndarray:
    """The users with more than this many events. In a continued run, their last so many must be new."""
    users = np.flatnonzero(histories.lengths > events)
    if data.new is None:
        return users
    return users[data.new[histories.stop[users, None] - 1 - np.arange(events)].all(1)]


def _sample_size(data: Prepared, usual: Histories, events_each: int) -> int:
    events = int(usual.lengths.sum())
    if data.new is not None:
        events = min(events, int(np.count_nonzero(data.new)))
    return min(SAMPLED_USERS, max(1, int(MOST_HELD_OUT * events / events_each)))


def _last_two(data: Prepared, histories: Histories, users: np.ndarray) -> Split:
    stop = data.offsets[1:].copy()
    stop[users] = histories.stop[users] - 2
    return Split(stop, stop[users], stop[users] + 1)


def _default(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    usual = outliers.usual_events(data, keep_heavy=False)
    most = _sample_size(data, usual, 2)
    users = _ending_anew(data, usual, 2)
    if (
        data.new is None
        or len(users) >= most
        or len(singles := _ending_anew(data, usual, 1)) < 2 * len(users) + 2
    ):
        return _last_two(data, usual, np.sort(rng.permutation(users)[:most]))
    # Few users have two new events, so some give their last to validation and others theirs to the test.
    users = rng.permutation(singles)[: 2 * most]
    stop = data.offsets[1:].copy()
    stop[users] = usual.stop[users] - 1
    return Split(stop, np.sort(stop[users[::2]]), np.sort(stop[users[1::2]]))


def _leave_one_out(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    everyone = Histories(data.item, data.offsets[:-1], data.offsets[1:])
    return _last_two(data, everyone, _ending_anew(data, everyone, 2))


def _by_time(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    """Validation takes a sample of last events before the moment, so training keeps the freshest data."""
    if "time" not in data.events.column_names:
        raise UserError("The time split needs a time column. Name it with --time-column.")
    usual = outliers.usual_events(data)
    if settings.data.split_at is None:
        counted = outliers.events_of(data, usual)["time"].chunk(0)
        later = pc.greater(data.time, times.nth(counted, len(counted) * 9 // 10))
    else:
        later = times.after(data.time, settings.data.split_at)
    stop = data.offsets[1:] - _count(data, later.to_numpy(zero_copy_only=False))
    # A moment that the user names may lie among the stray times, and then it means them.
    end = usual.stop if (usual.stop > stop).any() else data.offsets[1:]
    tested = outliers.capped(np.maximum(end - np.maximum(stop, usual.start), 0))
    users = np.flatnonzero(stop - usual.start >= 2)
    users = np.sort(rng.permutation(users)[: _sample_size(data, usual, 1)])
    stop[users] -= 1
    return Split(stop, stop[users], ranges(end - tested, tested))


def _by_user(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    users = rng.permutation(np.flatnonzero(np.diff(data.offsets) >= 2))
    tenth = len(users) // 10
    stop = data.offsets[1:].copy()
    valid, test = np.sort(stop[users[:tenth]] - 1), np.sort(stop[users[tenth : 2 * tenth]] - 1)
    stop[users[: 2 * tenth]] = data.offsets[users[: 2 * tenth]]
    return Split(stop, valid, test)


def _given(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    """A user's last event in the validation or test file is the target; all before it is history."""
    if "part" not in data.events.column_names:
        raise UserError("The given split needs --valid FILE and --test FILE.")
    part = data.events["part"].to_numpy()
    sizes = [_count(data, part == number) for number in range(3)]
    stops = data.offsets[:-1] + np.cumsum(sizes, axis=0)
    valid, test = (stops[number][sizes[number] > 0] - 1 for number in (1, 2))
    leaks.check(data, stops)
    return Split(stops[0], valid, test)


def _count(data: Prepared, marked: np.ndarray) -> np.ndarray:
    counts = []
    for users in runs_within(
        np.diff(data.offsets), CHUNK_SIZE
    ):  # the sum makes a wide copy of what it is given
        edges = data.offsets[users.start : users.stop + 1]
        counts.append(np.add.reduceat(marked[edges[0] : edges[-1]], edges[:-1] - edges[0], dtype=np.int64))
    return np.concatenate(counts)


_SPLITS: dict[str, Callable[[Prepared, RequestedSettings, np.random.Generator], Split]] = {
    "default": _default,
    "leave-one-out": _leave_one_out,
    "time": _by_time,
    "user": _by_user,
    "given": _given,
}
