"""Rows that were written twice, as a retried upload or a join leaves them."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.arrays import stable_order

_MARKS = ("part", "type", "reason")
_CACHED = 1 << 14  # events that are compared at a time, so that they stay in the cache


def find(events: pa.Table, user: np.ndarray) -> np.ndarray:
    """The places of events that equal an earlier one in user, item, time and type.

    The events are sorted by user, part and time. Without times, a repeat may be a later event, and stays.
    """
    if "time" not in events.column_names or len(events) < 2:
        return np.empty(0, np.int64)
    time = events["time"]
    as_before = np.append(False, pc.equal(time[1:], time[:-1]).to_numpy() & (user[1:] == user[:-1]))
    columns = [events[name].to_numpy() for name in ("item", *_MARKS) if name in events.column_names]
    starts = np.flatnonzero(~as_before)
    edges = [*starts[:: max(1, _CACHED * len(starts) // len(events))], len(events)]
    found = [
        start + _within(as_before[start:stop], *(column[start:stop] for column in columns))
        for start, stop in itertools.pairwise(edges)
    ]
    return np.concatenate(found)


def _within(as_before: np.ndarray, item: np.ndarray, *marks: np.ndarray) -> np.ndarray:
    """`as_before` says which events have the user and the time of the one before."""
    moment = np.cumsum(~as_before, dtype=np.int32)
    tied = np.flatnonzero(as_before | np.append(as_before[1:], False))
    places = tied[stable_order(item[tied])]  # by item, and then by moment
    equal = _equal_to_previous([item[places], moment[places]])
    if not marks:
        return places[equal]
    places = places[equal | np.roll(equal, -1)]
    keys = [column[places] for column in (*marks, item, moment)]
    order = np.lexsort(keys)
    return places[order][_equal_to_previous([key[order] for key in keys])]


def _equal_to_previous(keys: list[np.ndarray]) -> np.ndarray:
    equal = np.zeros(len(keys[0]), bool)
    equal[1:] = np.logical_and.reduce([key[1:] == key[:-1] for key in keys])
    return equal
