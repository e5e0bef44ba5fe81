"""Which events train the model, and which are held out to judge it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from distgrow.config import RequestedSettings
from distgrow.data import leaks, outliers, time_selection
from distgrow.data.arrays import CHUNK_SIZE, containing, ranges, runs_within
from distgrow.data.histories import Histories
from distgrow.data.prepared import Prepared
from distgrow.errors import UserError

# Where a split is free to choose, it holds out events of at most so many users, and this share of all events.
SAMPLED_USERS = 4000
MAX_HELD_OUT_SHARE = 0.05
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
        first_rehearsed = np.maximum(first_new - REHEARSED_EVENTS, training.start)
        start = np.where(first_new < self.train_stop, first_rehearsed, self.train_stop)
        return data.histories(start, self.train_stop)


def cases(data: Prepared, targets: np.ndarray) -> tuple[Histories, np.ndarray]:
    """For the indices of held-out events: all that their users did before, and the items to predict."""
    first_events = data.offsets[containing(data.offsets, targets)]
    return data.histories(first_events, targets), data.item[targets]


def make_split(data: Prepared, settings: RequestedSettings) -> Split:
    """The split that `data.split` names."""
    kind = settings.data.split
    if "part" in data.events.column_names and kind != "given":
        raise UserError(f"The data comes with its own validation and test files; it has no {kind} split.")
    if settings.data.split_at is not None and kind != "time":
        raise UserError("--split-at goes with --split time.")
    split = _SPLITS[kind](data, settings, np.random.default_rng(settings.seed))
    valid = _thinned(data, _only_new(data, split.valid))
    test = _thinned(data, _only_new(data, split.test))
    split = replace(split, valid=valid, test=test)

    lengths = split.training(data).lengths
    capped = outliers.capped(lengths)
    if (capped < lengths).any():
        split = replace(split, train_start=split.train_stop - capped)

    has_training_target = (split.learned(data).lengths > 1).any()
    if not (has_training_target and len(valid) and len(test)):
        training_targets = np.maximum(split.training(data).lengths - 1, 0).sum()
        raise UserError(
            f"The log is too small for the {kind} split: its {len(data.item):,} events of "
            f"{len(data.users):,} users leave {training_targets:,} to train on, {len(valid):,} to validate "
            f"and {len(test):,} to test. It needs more users with several events each."
        )
    return split


def _only_new(data: Prepared, targets: np.ndarray) -> np.ndarray:
    """A continued run must not be judged on events that its parent has learned."""
    return targets if data.new is None else targets[data.new[targets]]


def _thinned(data: Prepared, targets: np.ndarray) -> np.ndarray:
    """Each held-out event is ranked against its whole history, so a huge user's are thinned out evenly."""
    user = containing(data.offsets, targets)
    users, first_target, counts = np.unique(user, return_index=True, return_counts=True)
    history_read = counts * np.diff(data.offsets)[users]
    stride = (history_read + MAX_HISTORY_READ - 1) // MAX_HISTORY_READ
    position = np.arange(len(targets)) - np.repeat(first_target, counts)
    return targets[position % np.repeat(stride, counts) == 0]


def _users_who_can_spare(data: Prepared, histories: Histories, events: int) -> np.ndarray:
    """The users with more than this many events. In a continued run, their last so many must be new."""
    users = np.flatnonzero(histories.lengths > events)
    if data.new is None:
        return users
    last_events = histories.stop[users, None] - 1 - np.arange(events)
    return users[data.new[last_events].all(1)]


def _sample_size(data: Prepared, usual: Histories, events_each: int) -> int:
    """How many users may each hold out this many events."""
    events = int(usual.lengths.sum())
    if data.new is not None:
        events = min(events, int(np.count_nonzero(data.new)))
    return min(SAMPLED_USERS, max(1, int(MAX_HELD_OUT_SHARE * events / events_each)))


def _hold_out_last_two(data: Prepared, histories: Histories, users: np.ndarray) -> Split:
    stop = data.offsets[1:].copy()
    stop[users] = histories.stop[users] - 2
    return Split(stop, valid=stop[users], test=stop[users] + 1)


def _hold_out_last_one(data: Prepared, histories: Histories, users: np.ndarray) -> Split:
    """The users give their last event to validation and to the test in turn."""
    stop = data.offsets[1:].copy()
    stop[users] = histories.stop[users] - 1
    return Split(stop, valid=np.sort(stop[users[::2]]), test=np.sort(stop[users[1::2]]))


def _default(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    """The last two events of a sample of users."""
    usual = outliers.usual_events(data, keep_bots=False)
    size = _sample_size(data, usual, events_each=2)
    with_two = _users_who_can_spare(data, usual, 2)
    if data.new is not None and len(with_two) < size:
        # Few users have two new events. Those with one are taken if they give more targets.
        with_one = _users_who_can_spare(data, usual, 1)
        if len(with_one) // 2 > len(with_two):
            return _hold_out_last_one(data, usual, rng.permutation(with_one)[: 2 * size])
    return _hold_out_last_two(data, usual, np.sort(rng.permutation(with_two)[:size]))


def _leave_one_out(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    """The last two events of every user who has three or more."""
    everyone = data.histories(data.offsets[:-1], data.offsets[1:])
    return _hold_out_last_two(data, everyone, _users_who_can_spare(data, everyone, 2))


def _by_time(data: Prepared, settings: RequestedSettings, rng: np.random.Generator) -> Split:
    """The events after a moment are the test.

    Validation takes a sample of users' last events before the moment, so training keeps the freshest data.
    """
    if not data.has_times:
        raise UserError("The time split needs a time column. Name it with --time-column.")
    usual = outliers.usual_events(data)
    if settings.data.split_at is None:
        usual_times = outliers.events_of(data, usual)["time"].chunk(0)
        is_later = pc.greater(data.time, time_selection.nth(usual_times, len(usual_times) * 9 // 10))
    else:
        is_later = time_selection.after(data.time, settings.data.split_at)
    stop = data.offsets[1:] - _count_by_user(data, is_later.to_numpy(zero_copy_only=False))

    # A moment that the user names may lie among the stray times, and then it means them.
    test_stop = usual.stop if (usual.stop > stop).any() else data.offsets[1:]
    test_start = np.maximum(stop, usual.start)
    test_lengths = outliers.capped(np.maximum(test_stop - test_start, 0))
    test = ranges(test_stop - test_lengths, test_lengths)

    eligible = np.flatnonzero(stop - usual.start >= 2)
    validated = np.sort(rng.permutation(eligible)[: _sample_size(data, usual, events_each=1)])
    stop[validated] -= 1
    return Split(stop, valid=stop[validated], test=test)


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
