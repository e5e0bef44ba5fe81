"""Bots and wrong clocks. Their events stay in the data, but decide no default, window or figure."""

import math

import numpy as np
import pyarrow as pa

from distgrow.data import clocks, spill
from distgrow.data.arrays import CHUNK_SIZE, ranges, runs_within, split_by_sizes
from distgrow.data.histories import Histories
from distgrow.data.prepared import Prepared

# A bot passes either of these: a multiple of a busy user's events, that is also a share of the whole log.
BOT_THRESHOLDS = ((10, 0.01), (4, 0.025))
BOT_MIN_EVENTS = 100
# The shortest silences, in seconds, beyond which times can be stray.
LATE_GAP = 2 * clocks.DAY
EARLY_GAP = 365 * clocks.DAY  # logs start slowly, and old events matter little
# For each user beyond it, a silence must outlast the time in which this many others had their last event.
USERS_PER_STRAY = 50


def capped(lengths: np.ndarray) -> np.ndarray:
    """Users' numbers of events, with a bot's cut to a busy user's: the last of the busiest hundredth."""
    users = int(np.count_nonzero(lengths))
    busy_users = min(users // 4, max(5, users // 100))
    if busy_users < 2:
        return lengths
    events = lengths.sum()
    if all(lengths.max() <= share * events for _, share in BOT_THRESHOLDS):
        return lengths
    busy_length = np.partition(lengths, -busy_users)[-busy_users]
    threshold = min(max(multiple * busy_length, share * events) for multiple, share in BOT_THRESHOLDS)
    return np.where(lengths > max(threshold, BOT_MIN_EVENTS), busy_length, lengths)


def usual_events(data: Prepared, keep_bots: bool = True) -> Histories:
    """Each user's events without those at stray times. A bot keeps its latest few, or none."""
    start = data.offsets[:-1] + stray_events(data, late=False)
    stop = data.offsets[1:] - stray_events(data, late=True)
    lengths = capped(stop - start)
    if not keep_bots:
        lengths = np.where(lengths < stop - start, 0, lengths)
    return data.histories(stop - lengths, stop)


def stray_events(data: Prepared, late: bool) -> np.ndarray:
    """[users]: how many of each one's events lie long after the rest of the log, or long before it."""
    counts = np.zeros(len(data.users), np.int64)
    if not data.has_times:
        return counts
    last_events = data.offsets[1:] - 1 if late else data.offsets[:-1]
    last_times = data.time.take(last_events)
    ticks_per_second = clocks.ticks_per_second(last_times)
    if ticks_per_second is None:
        return counts
    # With time reversed, early strays are late ones, and a user's first event is their last.
    scale = ticks_per_second if late else -ticks_per_second
    min_gap = LATE_GAP if late else EARLY_GAP
    last_seconds = clocks.ticks(last_times) / scale

    # The new events of a continued run may well follow a silence.
    earliest = -math.inf
    if late and data.new is not None and data.new[last_events].any():
        earliest = np.median(last_seconds[data.new[last_events]])
    log_end = _end_of_log(last_seconds, min_gap, earliest)

    lengths = np.diff(data.offsets)
    is_bot = capped(lengths) < lengths
    users = np.flatnonzero(last_seconds > log_end)
    seconds = clocks.ticks(data.time.take(ranges(data.offsets[users], lengths[users]))) / scale
    for user, own_seconds in zip(users, split_by_sizes(seconds, lengths[users]), strict=False):
        beyond = np.sort(own_seconds[own_seconds > log_end])
        if is_bot[user]:
            counts[user] = len(beyond)
        else:  # someone who simply goes on after the others leaves no silence
            follows_silence = np.diff(beyond, prepend=log_end) > min_gap
            counts[user] = np.count_nonzero(follows_silence.cumsum())
    return counts


def _end_of_log(last_seconds: np.ndarray, min_gap: float, earliest: float) -> float:
    """The start of the first long silence that only a few users end after, or infinity if there is none.

    `last_seconds` [users] has the time of each one's last event. The result is at least `earliest`.
    """
    falling = np.sort(last_seconds)[::-1]
    strays = np.arange(1, len(falling) // 10 + 1)  # each number of users that could lie beyond the silence
    silence_start = falling[strays]
    silence = falling[strays - 1] - silence_start
    others_start = falling[np.minimum(strays * (USERS_PER_STRAY + 1), len(falling) - 1)]
    is_long = silence > np.maximum(silence_start - others_start, min_gap)
    return float(silence_start[is_long & (silence_start >= earliest)].min(initial=math.inf))


def events_of(data: Prepared, histories: Histories) -> pa.Table:
    """The rows of `data.events` that these histories, one for each user, hold."""
    lengths = histories.lengths
    if lengths.sum() == len(data.item):
        return data.events

    def events_in(users: slice) -> pa.Table:
        return data.events.take(ranges(histories.start[users], lengths[users]))

    return spill.concatenate(map(events_in, runs_within(lengths, CHUNK_SIZE)), None)
