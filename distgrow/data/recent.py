"""How often each item occurs among the latest events."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import outliers, time_selection
from distgrow.data.arrays import CHUNK_SIZE, containing, offsets_of, ranges, runs_within
from distgrow.data.histories import Histories
from distgrow.data.prepared import Prepared

RECENT = datetime.timedelta(weeks=1)
RECENT_SHARE = 0.05  # of the events, where times are plain numbers


def item_counts(histories: Histories, codes: int, window: tuple[float, float] | None = None) -> np.ndarray:
    """[codes]: each item's events. With a `window` in seconds, those after its start and up to its end."""
    counts = np.zeros(codes, np.int32)
    if window is not None:
        histories = histories[histories.lengths > 0]
        histories = histories[histories.seconds(histories.stop - 1) > window[0]]
    lengths = histories.lengths
    for users in runs_within(lengths, CHUNK_SIZE):
        events = ranges(histories.start[users], lengths[users])
        if window is not None:
            seconds = histories.seconds(events)
            events = events[(seconds > window[0]) & (seconds <= window[1])]
        np.add.at(counts, histories.item[events], np.int32(1))
    return counts


def recent_counts(data: Prepared, histories: Histories) -> np.ndarray:
    """[items]: each one's recent events in these histories. Without times, each user's last is recent."""
    counts = np.zeros(len(data.items), np.float32)
    has_events = histories.lengths > 0
    if not data.has_times:
        np.add.at(counts, data.item[histories.stop[has_events] - 1], np.float32(1))
        return counts

    events = outliers.events_of(data, histories)
    offsets = offsets_of(histories.lengths)
    last_events = offsets[1:][has_events] - 1
    is_recent = _is_recent(events["time"].chunk(0), last_events)
    recent = pc.indices_nonzero(is_recent).to_numpy().astype(np.int64)
    user = containing(offsets, recent)
    item = events["item"].take(recent).to_numpy()
    pairs, repeats = np.unique((user << 32) | item, return_counts=True)

    # One user who repeats an item very often must not make it a trend.
    top_pairs = min(len(repeats), max(3, len(repeats) // 1000))
    max_repeats = np.partition(repeats, -top_pairs)[-top_pairs]
    np.add.at(counts, pairs & 0xFFFFFFFF, np.minimum(repeats, max_repeats).astype(np.float32))
    return counts


def popularity(data: Prepared) -> np.ndarray:
    """[items]: scores for users of whom nothing is known. Counts of all time break the recent ones' ties."""
    usual = outliers.usual_events(data)
    all_time = np.zeros(len(data.items), np.float32)
    np.add.at(all_time, outliers.events_of(data, usual)["item"].to_numpy(), np.float32(1))
    tie_breaker = (all_time + 1) / (all_time.max() + 2)  # strictly between 0 and 1
    return recent_counts(data, usual) + tie_breaker


def _is_recent(time: pa.Array, last_events: np.ndarray) -> pa.Array:
    """`last_events` has the index of each user's last."""
    if pa.types.is_date(time.type):
        time = time.cast(pa.timestamp("s"))
    if not pa.types.is_timestamp(time.type):
        first_recent = time_selection.nth(time, int(len(time) * (1 - RECENT_SHARE)))
        return pc.greater_equal(time, first_recent)
    # The week ends with the second-latest user, so that no single one can move it.
    end = time_selection.nth(time.take(last_events), max(0, len(last_events) - 2))
    week = pa.scalar(RECENT, pa.duration(time.type.unit))
    return pc.greater(time, pc.subtract(end, week))
