"""Bots and wrong clocks. Their events stay in the data, but decide no default, window or figure."""

import math

import numpy as np
import pyarrow as pa

from distgrow.data import clocks, spill
from distgrow.data.arrays import CHUNK_SIZE, ranges, runs_within
from distgrow.data.histories import Histories
from distgrow.data.prepared import Prepared

# A user is heavy with such a multiple of other busy users' events, if that is also such a share of the log.
HEAVY = {10: 0.01, 4: 0.025}
HEAVY_EVENTS = 100  # at least
LATE_GAP = 2 * clocks.DAY  # the shortest silence after which times can be stray
EARLY_GAP = 365 * clocks.DAY  # logs start slowly, and old events matter little
CROWD = 50  # a silence must outlast the time in which this many users came, for each user behind it


def capped(lengths: np.ndarray) -> np.ndarray:
    """Users' numbers of events, with a heavy user's cut to that of the busiest hundredth of the others."""
    users = int(np.count_nonzero(lengths))
    rank = min(users // 4, max(5, users // 100))
    if rank < 2 or lengths.max() <= min(HEAVY.values()) * lengths.sum():
        return lengths
    busy = np.partition(lengths, -rank)[-rank]
    most = min(max(factor * busy, share * lengths.sum()) for factor, share in HEAVY.items())
    return np.where(lengths > max(most, HEAVY_EVENTS), busy, lengths)


def usual_events(data: Prepared, keep_heavy: bool = True) -> Histories:
    """Each user's events without those at stray times. A heavy user keeps the latest few, or none."""
    start = data.offsets[:-1] + stray_events(data, late=False)
    stop = data.offsets[1:] - stray_events(data, late=True)
    lengths = capped(stop - start)
    if not keep_heavy:
        lengths = np.where(lengths < stop - start, 0, lengths)
    return Histories(data.item, stop - lengths, stop)


def stray_events(data: Prepared, late: bool) -> np.ndarray:
    """How many of each user's events lie long after the rest of the log, or long before it."""
    counts = np.zeros(len(data.users), np.int64)
    if "time" not in data.events.column_names:
        return counts
    places = data.offsets[1:] - 1 if late else data.offsets[:-1]
    edge_times = data.time.take(places)
    if (scale := clocks.ticks_per_second(edge_times)) is None:
        return counts
    scale = scale if late else -scale
    edges = clocks.ticks(edge_times) / scale
    updated = edges[data.new[places]] if late and data.new is not None else edges[:0]
    least_gap = LATE_GAP if late else EARLY_GAP
    quiet_from = _quiet_from(edges, least_gap, np.median(updated) if len(updated) else -math.inf)
    lengths = np.diff(data.offsets)
    is_heavy = capped(lengths) < lengths
    users = np.flatnonzero(edges > quiet_from)
    moments = clocks.ticks(data.time.take(ranges(data.offsets[users], lengths[users]))) / scale
    # Someone who simply goes on after the others leaves no silence, unless it is a bot.
    for user, own in zip(users, np.split(moments, np.cumsum(lengths[users])[:-1]), strict=False):
        beyond = np.sort(own[own > quiet_from])
        after_silence = np.diff(beyond, prepend=quiet_from) > least_gap
        counts[user] = len(beyond) if is_heavy[user] else np.count_nonzero(after_silence.cumsum())
    return counts


def _quiet_from(last_times: np.ndarray, least_gap: float, earliest: float) -> float:
    """The moment after which only a few users end, and long after. It is not before `earliest`."""
    falling = np.sort(last_times)[::-1]
    behind = np.arange(1, len(falling) // 10 + 1)
    silence_start = falling[behind]
    silence = falling[behind - 1] - silence_start
    crowd_time = silence_start - falling[np.minimum(behind * (CROWD + 1), len(falling) - 1)]
    stray = (silence > np.maximum(crowd_time, least_gap)) & (silence_start >= earliest)
    return float(silence_start[stray].min(initial=math.inf))


def events_of(data: Prepared, histories: Histories) -> pa.Table:
    """The rows of `data.events` that these histories, one for each user, hold."""
    lengths = histories.lengths
    if lengths.sum() == len(data.item):
        return data.events
    groups = (histories[users] for users in runs_within(lengths, CHUNK_SIZE))
    return spill.joined((data.events.take(ranges(some.start, some.lengths)) for some in groups), None)
