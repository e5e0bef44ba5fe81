"""Refuse a given split whose figures would mean nothing."""

import numpy as np
import pyarrow.compute as pc

from distgrow.data import columns
from distgrow.data.arrays import CHUNK_SIZE, owners, ranges, runs_within
from distgrow.data.prepared import Prepared
from distgrow.errors import UserError
from distgrow.messages import logger

_PARTS = ("training", "validation", "test")
_HISTORY_NAMES = ("history", "hist", "seq", "sequence", "itemseq", "itemlist", "itemidlist", "histitemid")
_SURE = 0.9  # without times: the share of users for whom a match is no chance
_LEAST_USERS = 5


def check(data: Prepared, stops: np.ndarray) -> None:
    """`stops` [3, users] says where each user's training, validation and test events end."""
    for part in (1, 2):
        users = np.flatnonzero((stops[part] > stops[part - 1]) & (stops[part - 1] > data.offsets[:-1]))
        find = _with_equal_event if "time" in data.events.column_names else _with_equal_ending
        if len(leaked := find(data, users, stops[0], stops[part - 1], stops[part])):
            raise UserError(
                f"Held-out events are in the {' or '.join(_PARTS[:part])} file too: "
                f"the {_PARTS[part]} targets of {len(leaked):,} users, such as {data.user_ids[leaked[0]]}. "
                "Take them out of it."
            )
    _check_histories(data, stops)


def _with_equal_event(
    data: Prepared, users: np.ndarray, train_stop: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> np.ndarray:
    """The users whose target, the event before `stop`, has the item and the time of one before `start`."""
    found = [users[:0]]
    lengths = start[users] - data.offsets[users]
    for run in runs_within(lengths, CHUNK_SIZE):
        earlier = ranges(data.offsets[users[run]], lengths[run])
        user = users[run][owners(lengths[run])]
        same_item = data.item[earlier] == data.item[stop[user] - 1]
        user = user[same_item]
        same_time = pc.equal(data.time.take(earlier[same_item]), data.time.take(stop[user] - 1))
        found.append(np.unique(user[same_time.to_numpy(zero_copy_only=False)]))
    return np.concatenate(found)


def _with_equal_ending(
    data: Prepared, users: np.ndarray, train_stop: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> np.ndarray:
    """Without times, a repeat may be a new event. But it cannot be so for nearly every user."""
    for end in (train_stop, start):
        # Those who repeat themselves anyway say nothing.
        varied = users[end[users] - data.offsets[users] >= 3]
        varied = varied[data.item[end[varied] - 2] != data.item[end[varied] - 3]]
        leaked = varied[data.item[end[varied] - 1] == data.item[stop[varied] - 1]]
        if len(leaked) >= max(_LEAST_USERS, _SURE * len(varied)):
            return leaked
    return users[:0]


def _check_histories(data: Prepared, stops: np.ndarray) -> None:
    """Some formats have each target's history in a column of its row."""
    tested = stops[2] > stops[1]
    if (stops[2] - data.offsets[:-1] > 1)[tested].any():
        return
    for name in data.notes.get("names", ()):
        if columns.plain(name) in _HISTORY_NAMES:
            raise UserError(
                f"No test event has a history, since the column {name!r} is not read. "
                "Give each event of a history a row of its own."
            )
    logger.warning("No test event has an earlier event of its user, so the test will measure popular items.")
