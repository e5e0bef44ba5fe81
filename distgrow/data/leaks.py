"""Refuse a given split whose figures would mean nothing."""

import numpy as np
import pyarrow.compute as pc

from distgrow.data import columns
from distgrow.data.arrays import CHUNK_SIZE, owners, ranges, runs_within
from distgrow.data.prepared import Prepared
from distgrow.errors import UserError
from distgrow.messages import logger

_PART_NAMES = ("training", "validation", "test")
_HISTORY_NAMES = ("history", "hist", "seq", "sequence", "itemseq", "itemlist", "itemidlist", "histitemid")
# Without times, a match is no chance if this share of the users have it, and at least this many.
_LEAK_SHARE = 0.9
_LEAK_MIN_USERS = 5


def check(data: Prepared, stops: np.ndarray) -> None:
    """`stops` [3, users] says where each user's training, validation and test events end."""
    for part in (1, 2):
        start = stops[part - 1]
        stop = stops[part]
        has_target = stop > start
        has_history = start > data.offsets[:-1]
        users = np.flatnonzero(has_target & has_history)
        if data.has_times:
            leaked = _with_equal_event(data, users, start, stop)
        else:
            leaked = _with_equal_ending(data, users, [stops[0], start], stop)
        if len(leaked):
            raise UserError(
                f"Held-out events are in the {' or '.join(_PART_NAMES[:part])} file too: the "
                f"{_PART_NAMES[part]} targets of {len(leaked):,} users, such as {data.user_ids[leaked[0]]}. "
                "Take them out of it."
            )
    _check_histories(data, stops)


def _with_equal_event(data: Prepared, users: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """The users whose target, the event before `stop`, has the item and the time of one before `start`."""
    found = [users[:0]]
    lengths = start[users] - data.offsets[users]
    for chunk in runs_within(lengths, CHUNK_SIZE):
        earlier = ranges(data.offsets[users[chunk]], lengths[chunk])
        user = users[chunk][owners(lengths[chunk])]
        same_item = data.item[earlier] == data.item[stop[user] - 1]
        earlier = earlier[same_item]
        user = user[same_item]
        same_time = pc.equal(data.time.take(earlier), data.time.take(stop[user] - 1))
        found.append(np.unique(user[same_time.to_numpy(zero_copy_only=False)]))
    return np.concatenate(found)


def _with_equal_ending(
    data: Prepared, users: np.ndarray, earlier_stops: list[np.ndarray], stop: np.ndarray
) -> np.ndarray:
    """The users whose events in an earlier file end in their target, if nearly all users' do.

    Without times, a repeat may be a new event. But it cannot be so for nearly every user.
    """
    for end in earlier_stops:
        # Those who repeat themselves anyway say nothing.
        long_enough = users[end[users] - data.offsets[users] >= 3]
        varied = long_enough[data.item[end[long_enough] - 2] != data.item[end[long_enough] - 3]]
        leaked = varied[data.item[end[varied] - 1] == data.item[stop[varied] - 1]]
        if len(leaked) >= max(_LEAK_MIN_USERS, _LEAK_SHARE * len(varied)):
            return leaked
    return users[:0]


def _check_histories(data: Prepared, stops: np.ndarray) -> None:
    """Test events need histories. Some formats have each in a column of its row, which is not read."""
    is_tested = stops[2] > stops[1]
    has_history = stops[2] - data.offsets[:-1] > 1
    if (is_tested & has_history).any():
        return
    for name in data.notes["names"]:
        if columns.normalized(name) in _HISTORY_NAMES:
            raise UserError(
                f"No test event has a history, since the column {name!r} is not read. "
                "Give each event of a history a row of its own."
            )
    logger.warning("No test event has an earlier event of its user, so the test will measure popular items.")
