"""Which events train the model, and which are held out to judge it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.config import RequestedSettings
from distgrow.data import leaks, outliers, time_selection
from distgrow.data.arrays import CHUNK_SIZE, containing, ranges, runs_within
from distgrow.data.histories import Histories
from distgrow.data.prepared import Prepared
from distgrow.data.visits import visit_starts
from distgrow.errors import UserError

# Where a split is free to choose, it holds out events of at most so many users, and this share of all events.
SAMPLED_USERS = 4000
MAX_HELD_OUT_SHARE = 0.05
# The end of a log that is held out is this share of its events, or more if that has few visits to ask about.
END_SHARES = (0.1, 0.15, 0.2)
ENOUGH_VISITS = 3000
MOST_VALIDATED_VISITS = 24_000
MOST_TESTED_VISITS = 10_000
MAX_HISTORY_READ = 1 << 26  # the length of one user's history, times their held-out events
REHEARSED_EVENTS = 8  # old events before a user's new ones, which a continued run learns again


@dataclass(frozen=True)
class Split:
    """A division of prepared data's events into training, validation and test.

    All arrays hold indices of events. User u trains on those from `train_start[u]` up to `train_stop[u]`.
    """

    train_stop: np.ndarray  # [users]
    valid: np.ndarray  # the targets
    test: np.ndarray
    train_start: np.ndarray | None = None  # [users]; None if all train from their first event on
    cut: np.ndarray | None = None  # [1] in seconds: the moment after which the test lies, if there is one

    def arrays(self) -> dict[str, np.ndarray]:
        """The fields to store, from which `Split(**arrays)` makes it again."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def training(self, data: Prepared) -> Histories:
        """Each user's training events."""
        start = data.offsets[:-1] if self.train_start is None else self.train_start
        return data.histories(start, self.train_stop)

    def learned(self, data: Prepared) -> Histories:
        """What batches are made of: all training events, or in a continued run the new and the rehearsed."""
        training = self.training(data)
        if data.new is None:
            return training
        new_events = np.flatnonzero(data.new)[::-1]  # so that each user's earliest is written last
        first_new = self.train_stop.copy()
        first_new[containing(data.offsets, new_events)] = new_events
        return with_rehearsal(training, first_new)


def with_rehearsal(training: Histories, first_new: np.ndarray) -> Histories:
    """Each user's events from `first_new` [users] on, and a few before. A user who has none gets none."""
    first_rehearsed = np.maximum(first_new - REHEARSED_EVENTS, training.start)
    return replace(training, start=np.where(first_new < training.stop, first_rehearsed, training.stop))


def nothing_held_out(data: Prepared) -> Split:
    """The split of a model that has caught up."""
    no_events = np.empty(0, np.int64)
    return _without_bots_past(data, Split(data.offsets[1:], valid=no_events, test=no_events))


def make_split(data: Prepared, settings: RequestedSettings) -> Split:
    """The split that `data.split` names."""
    kind = settings.data.split
    if "part" in data.events.column_names and kind != "given":
        raise UserError(f"The data comes with its own validation and test files; it has no {kind} split.")
    if settings.data.split_at is not None and kind != "time":
        raise UserError("--split-at goes with --split time.")
    if settings.data.holdout == "end" and not data.schema.has_clock:
        raise UserError("data.holdout=end needs real times. Name their column with --time-column.")
    split = _SPLITS[kind](data, settings, np.random.default_rng(settings.seed))
    valid = thinned(data, _askable(data, split.valid))
    test = thinned(data, _askable(data, split.test))
    split = _without_bots_past(data, replace(split, valid=valid, test=test))

    if not _is_usable(data, split):
        training_targets = np.maximum(split.training(data).lengths - 1, 0).sum()
        advice = "It needs more users with several events each."
        if data.schema.baskets:
            advice += " Events with equal times are one visit, unless you give --ties order."
        raise UserError(
            f"The log is too small for the {kind} split: its {len(data.item):,} events of "
            f"{len(data.users):,} users leave {training_targets:,} to train on, {len(valid):,} to validate "
            f"and {len(test):,} to test. {advice}"
        )
    return split


def _without_bots_past(data: Prepared, split: Split) -> Split:
    lengths = split.training(data).lengths
    capped = outliers.capped(lengths)
    if (capped < lengths).any():
        return replace(split, train_start=split.train_stop - capped)
    return split


def _askable(data: Prepared, events: np.ndarray) -> np.ndarray:
    """Those of a type to predict. A continued run is not judged on events that its parent has learned."""
    events = data.targets_among(events)
    return events if data.new is None else events[data.new[events]]


def thinned(data: Prepared, targets: np.ndarray) -> np.ndarray:
    """Each held-out visit is ranked against its whole history, so a huge user's are thinned out evenly."""
    visits, visit_of_target = np.unique(visit_starts(data, targets), return_inverse=True)
    user = containing(data.offsets, visits)
    users, first_visit, counts = np.unique(user, return_index=True, return_counts=True)
    history_read = counts * np.diff(data.offsets)[users]
    stride = (history_read + MAX_HISTORY_READ - 1) // MAX_HISTORY_READ
    position = np.arange(len(visits)) - np.repeat(first_visit, counts)
    is_kept = position % np.repeat(stride, counts) == 0
    return targets[is_kept[visit_of_target]]


def _last_visits(data: Prepared, histories: Histories) -> tuple[np.ndarray, np.ndarray]:
    """Where each history's last visit with an event to predict starts, and where the last such event ends.

    Both are the history's start if it has none.
    """
    last = histories.stop - 1
    if data.type is not None and data.schema.target_types:
        targets = np.append(-1, np.flatnonzero(data.schema.is_target(data.type)))
        last = targets[np.searchsorted(targets, histories.stop) - 1]
    has_one = last >= histories.start
    start = histories.start.copy()
    start[has_one] = np.maximum(visit_starts(data, last[has_one]), start[has_one])
    return start, np.where(has_one, last + 1, start)


class _LastTwo:
    """Each user's last visit with an event to predict, and the one before it."""

    def __init__(self, data: Prepared, histories: Histories) -> None:
        self._data = data
        self._first_event = histories.start
        self._last = _last_visits(data, histories)
        self._previous = _last_visits(data, replace(histories, stop=self._last[0]))

    def users_who_can_spare(self, visits: int) -> np.ndarray:
        """Those who have an event before their last one or two. In a continued run, those must be new."""
        spared = [self._last, self._previous][:visits]
        users = np.flatnonzero(spared[-1][0] > self._first_event)
        if self._data.new is not None:
            for _, stop in spared:
                users = users[self._data.new[stop[users] - 1]]
        return users

    def hold_out_two(self, users: np.ndarray) -> Split:
        train_stop = self._train_stop(users, self._previous)
        return Split(train_stop, valid=_events(self._previous, users), test=_events(self._last, users))

    def hold_out_one(self, users: np.ndarray) -> Split:
        """The users give their last visit to validation and to the test in turn."""
        valid = _events(self._last, np.sort(users[::2]))
        test = _events(self._last, np.sort(users[1::2]))
        return Split(self._train_stop(users, self._last), valid, test)

    def _train_stop(self, users: np.ndarray, visits: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        stop = self._data.offsets[1:].copy()
        stop[users] = visits[0][users]
        return stop


def _events(visits: tuple[np.ndarray, np.ndarray], users: np.ndarray) -> np.ndarray:
    start, stop = visits
    return ranges(start[users], stop[users] - start[users])


def _sample_size(data: Prepared, usual: Histories, visits_each: int) -> int:
    """How many users may each hold out this many visits."""
    events = int(usual.lengths.sum())
    if data.new is not None:
        events = min(events, int(np.count_nonzero(data.new)))
    return min(SAMPLED_USERS, max(1, int(MAX_HELD_OUT_SHARE * events / visits_each)))


def _default(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    """The log's end if it has real times, and visits there to ask about. Or else some users' last visits."""
    usual = outliers.usual_events(data, keep_bots=False)
    if data.schema.has_clock and settings.data.holdout != "last":
        split = _end_of_log(data, usual, rng)
        if settings.data.holdout == "end" or _is_usable(data, split):
            return split
    return _last_of_some_users(data, usual, rng)


def _is_usable(data: Prepared, split: Split) -> bool:
    return len(split.valid) > 0 and len(split.test) > 0 and bool((split.learned(data).lengths > 1).any())


def _end_of_log(data: Prepared, usual: Histories, rng: np.random.Generator) -> Split:
    """All events after a cut. Half of the users who come back after it validate, and the others test."""
    usual_events = outliers.events_of(data, usual)
    times = usual_events["time"].chunk(0)
    if data.new is not None and pc.any(pc.equal(usual_events["new"], 1)).as_py():
        times = times.filter(pc.equal(usual_events["new"].chunk(0), 1))

    for share in END_SHARES:
        cut = time_selection.nth(times, int(len(times) * (1 - share)))
        stop = _stop_before(data, pc.greater(data.time, cut))
        first_later = np.maximum(stop, usual.start)
        events = _askable(data, ranges(first_later, np.maximum(usual.stop - first_later, 0)))
        visit = visit_starts(data, events)
        user = containing(data.offsets, events)
        has_history = visit > data.offsets[user]
        if len(np.unique(visit[has_history])) >= ENOUGH_VISITS:
            break

    validating_users = rng.permutation(np.unique(user[has_history]))[::2]
    validates = np.isin(user, validating_users)
    valid = has_history & validates
    test = has_history & ~validates
    return Split(
        stop,
        valid=events[valid][_of_sampled_visits(visit[valid], MOST_VALIDATED_VISITS, rng)],
        test=events[test][_of_sampled_visits(visit[test], MOST_TESTED_VISITS, rng)],
        cut=_last_second(data, stop),
    )


def _of_sampled_visits(visit: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Given some events' visits, a mask of the events of at most so many."""
    return np.isin(visit, rng.permutation(np.unique(visit))[:most])


def _stop_before(data: Prepared, is_later: pa.Array) -> np.ndarray:
    """[users] where each one's events end that are not later than a moment."""
    return data.offsets[1:] - _count_by_user(data, is_later.to_numpy(zero_copy_only=False))


def _last_second(data: Prepared, stop: np.ndarray) -> np.ndarray | None:
    """[1] the time of the latest event before any user's `stop`."""
    last_events = stop[stop > data.offsets[:-1]] - 1
    if not data.schema.has_clock or not len(last_events):
        return None
    return data.whole_histories().seconds(last_events).max(keepdims=True)


def _last_of_some_users(data: Prepared, usual: Histories, rng: np.random.Generator) -> Split:
    """The last two visits of a sample of users."""
    last_two = _LastTwo(data, usual)
    size = _sample_size(data, usual, visits_each=2)
    with_two = last_two.users_who_can_spare(2)
    may_have_few = data.new is not None or data.schema.baskets or data.schema.target_types
    if may_have_few and len(with_two) < size:
        # Few users have two visits to spare. Those with one are taken if they give more questions.
        with_one = last_two.users_who_can_spare(1)
        if len(with_one) // 2 > len(with_two):
            return last_two.hold_out_one(rng.permutation(with_one)[: 2 * size])
    return last_two.hold_out_two(np.sort(rng.permutation(with_two)[:size]))


def _leave_one_out(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    """The last two events of every user who has three or more."""
    last_two = _LastTwo(data, data.whole_histories())
    return last_two.hold_out_two(last_two.users_who_can_spare(2))


def _by_time(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    """The events after a moment are the test.

    Validation takes a sample of users' last visits before the moment, so training keeps the freshest data.
    """
    if not data.has_times:
        raise UserError("The time split needs a time column. Name it with --time-column.")
    usual = outliers.usual_events(data)
    if settings.data.split_at is None:
        usual_times = outliers.events_of(data, usual)["time"].chunk(0)
        is_later = pc.greater(data.time, time_selection.nth(usual_times, len(usual_times) * 9 // 10))
    else:
        is_later = time_selection.after(data.time, settings.data.split_at)
    stop = _stop_before(data, is_later)
    cut = _last_second(data, stop)

    # A moment that the user names may lie among the stray times, and then it means them.
    test_stop = usual.stop if (usual.stop > stop).any() else data.offsets[1:]
    test_start = np.maximum(stop, usual.start)
    test_lengths = outliers.capped(np.maximum(test_stop - test_start, 0))
    test = ranges(test_stop - test_lengths, test_lengths)

    last_visits = _last_visits(data, replace(usual, stop=np.maximum(stop, usual.start)))
    eligible = np.flatnonzero(last_visits[0] > usual.start)
    validated = np.sort(rng.permutation(eligible)[: _sample_size(data, usual, visits_each=1)])
    stop[validated] = last_visits[0][validated]
    return Split(stop, valid=_events(last_visits, validated), test=test, cut=cut)


def _by_user(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    """The last event of a tenth of the users validates, and that of another tenth tests. Neither trains."""
    users = rng.permutation(np.flatnonzero(np.diff(data.offsets) >= 2))
    tenth = len(users) // 10
    held_out = users[: 2 * tenth]
    stop = data.offsets[1:].copy()
    last_events = stop[held_out] - 1
    stop[held_out] = data.offsets[held_out]
    return Split(stop, valid=np.sort(last_events[:tenth]), test=np.sort(last_events[tenth:]))


def _given(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    """A user's last event in the validation or test file is the target; all before it is history."""
    if "part" not in data.events.column_names:
        raise UserError("The given split needs --valid FILE and --test FILE.")
    part = data.events["part"].to_numpy()
    sizes = [_count_by_user(data, part == number) for number in range(3)]
    stops = data.offsets[:-1] + np.cumsum(sizes, axis=0)  # [3, users]
    leaks.check(data, stops)
    valid = stops[1][sizes[1] > 0] - 1
    test = stops[2][sizes[2] > 0] - 1
    return Split(stops[0], valid, test)


def _count_by_user(data: Prepared, mask: np.ndarray) -> np.ndarray:
    """[users]: how many of each one's events are in the mask."""
    counts = []
    # In chunks, since the sum makes an int64 copy of what it is given.
    for users in runs_within(np.diff(data.offsets), CHUNK_SIZE):
        offsets = data.offsets[users.start : users.stop + 1]
        chunk = mask[offsets[0] : offsets[-1]]
        counts.append(np.add.reduceat(chunk, offsets[:-1] - offsets[0], dtype=np.int64))
    return np.concatenate(counts)


_SPLITS: dict[str, Callable[[Prepared, RequestedSettings, np.random.Generator], Split]] = {
    "default": _default,
    "leave-one-out": _leave_one_out,
    "time": _by_time,
    "user": _by_user,
    "given": _given,
}
