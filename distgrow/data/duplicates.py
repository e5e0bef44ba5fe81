"""Find rows that were written twice, as a retried upload or a join leaves them."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.arrays import stable_order

_OTHER_KEYS = ("part", "type", "reason")  # columns that tell events apart, besides user, item and time
_CACHED_EVENTS = 1 << 14  # are compared at a time, so that they stay in the cache


def find(events: pa.Table, user: np.ndarray) -> np.ndarray:
    """The indices of events that equal an earlier one in user, item, time and type.

    The events are sorted by `user` [events], part and time. Without times, a repeat may be a later event,
    so none is found.
    """
    if "time" not in events.column_names or len(events) < 2:
        return np.empty(0, np.int64)
    # A moment is one user's events at one time.
    time = events["time"]
    same_time = pc.equal(time[1:], time[:-1]).to_numpy()
    continues_moment = np.append(False, same_time & (user[1:] == user[:-1]))
    item = events["item"].to_numpy()
    other_keys = [events[name].to_numpy() for name in _OTHER_KEYS if name in events.column_names]

    moment_starts = np.flatnonzero(~continues_moment)
    moments_per_chunk = max(1, _CACHED_EVENTS * len(moment_starts) // len(events))
    found = []
    for start, stop in itertools.pairwise([*moment_starts[::moments_per_chunk], len(events)]):
        chunk_keys = [key[start:stop] for key in other_keys]
        found.append(start + _find_in_chunk(continues_moment[start:stop], item[start:stop], chunk_keys))
    return np.concatenate(found)


def _find_in_chunk(
    continues_moment: np.ndarray, item: np.ndarray, other_keys: list[np.ndarray]
) -> np.ndarray:
    moment = np.cumsum(~continues_moment, dtype=np.int32)
    shares_moment = continues_moment | np.append(continues_moment[1:], False)
    candidates = np.flatnonzero(shares_moment)
    candidates = candidates[stable_order(item[candidates])]  # by item, and then by moment
    is_repeat = _equal_to_previous([item[candidates], moment[candidates]])
    if not other_keys:
        return candidates[is_repeat]

    # Sorting by several keys is slow, so only the repeats and the events that they repeat go on to that.
    candidates = candidates[is_repeat | np.roll(is_repeat, -1)]
    keys = [key[candidates] for key in (*other_keys, item, moment)]
    order = np.lexsort(keys)
    return candidates[order][_equal_to_previous([key[order] for key in keys])]


def _equal_to_previous(keys: list[np.ndarray]) -> np.ndarray:
    equal = np.zeros(len(keys[0]), bool)
    equal[1:] = np.logical_and.reduce([key[1:] == key[:-1] for key in keys])
    return equal
