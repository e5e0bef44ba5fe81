"""How often each item occurs among the latest events."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import shelf, times
from distgrow.data.arrays import STRETCH, ranges, runs_within
from distgrow.data.histories import Histories
from distgrow.data.prepared import Prepared

RECENT = datetime.timedelta(weeks=1)
RECENT_SHARE = 0.05  # of the events, where times are plain numbers


def recent_counts(data: Prepared, histories: Histories) -> np.ndarray:
    """Where the log has no times, each user's last event is recent."""
    counts, lengths = np.zeros(len(data.items), np.float32), histories.lengths
    if "time" not in data.events.column_names:
        recent = data.item[histories.stop[lengths > 0] - 1]
    else:
        groups = (histories[users] for users in runs_within(lengths, STRETCH))
        parts = (data.events.take(ranges(some.start, some.lengths)) for some in groups)
        events = data.events if lengths.sum() == len(data.item) else shelf.joined(parts, None)
        recent = events["item"].filter(_latest(events["time"].chunk(0))).to_numpy()
    np.add.at(counts, recent, np.float32(1))
    return counts


def _latest(time: pa.Array) -> pa.Array:
    if pa.types.is_date(time.type):
        time = time.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(time.type):
        return pc.greater(time, pc.subtract(pc.max(time), RECENT))
    return pc.greater_equal(time, times.nth(time, int(len(time) * (1 - RECENT_SHARE))))
