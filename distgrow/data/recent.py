"""How often each item occurs among the latest events."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import outliers, times
from distgrow.data.arrays import containing, offsets_of
from distgrow.data.histories import Histories
from distgrow.data.prepared import Prepared

RECENT = datetime.timedelta(weeks=1)
RECENT_SHARE = 0.05  # of the events, where times are plain numbers


def recent_counts(data: Prepared, histories: Histories) -> np.ndarray:
    """Where the log has no times, each user's last event is recent."""
    counts = np.zeros(len(data.items), np.float32)
    if "time" not in data.events.column_names:
        np.add.at(counts, data.item[histories.stop[histories.lengths > 0] - 1], np.float32(1))
        return counts
    events = outliers.events_of(data, histories)
    offsets = offsets_of(histories.lengths)
    is_recent = _latest(events["time"].chunk(0), offsets[1:][histories.lengths > 0] - 1)
    places = pc.indices_nonzero(is_recent).to_numpy().astype(np.int64)
    keys = containing(offsets, places) << 32 | events["item"].take(places).to_numpy()
    pairs, repeats = np.unique(keys, return_counts=True)
    # One user who repeats an item very often must not make it a trend.
    rank = min(len(repeats), max(3, len(repeats) // 1000))
    most = np.partition(repeats, -rank)[-rank]
    np.add.at(counts, pairs & 0xFFFFFFFF, np.minimum(repeats, most).astype(np.float32))
    return counts


def popularity(data: Prepared) -> np.ndarray:
    """For users of whom nothing is known: the recent counts, with ties broken by those of all time."""
    usual = outliers.usual_events(data)
    ever = np.zeros(len(data.items), np.float32)
    np.add.at(ever, outliers.events_of(data, usual)["item"].to_numpy(), np.float32(1))
    return recent_counts(data, usual) + (ever + 1) / (ever.max() + 2)


def _latest(time: pa.Array, last_places: np.ndarray) -> pa.Array:
    """The week ends with the second-latest user, so that no single one can move it."""
    if pa.types.is_date(time.type):
        time = time.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(time.type):
        week = pa.scalar(RECENT, pa.duration(time.type.unit))
        end = times.nth(time.take(last_places), max(0, len(last_places) - 2))
        return pc.greater(time, pc.subtract(end, week))
    return pc.greater_equal(time, times.nth(time, int(len(time) * (1 - RECENT_SHARE))))
