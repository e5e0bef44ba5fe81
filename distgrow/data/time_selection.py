"""Find a moment among a log's times, and the events after it."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.arrays import CHUNK_SIZE
from distgrow.data.time_parsing import readings
from distgrow.errors import UserError


def nth(times: pa.Array, index: int) -> pa.Scalar:
    """The time that would be at this index, were they sorted. A long array is narrowed down first."""
    while len(times) > CHUNK_SIZE:
        low, high = _likely_bounds(times, index)
        below_low = pc.less(times, low).true_count
        up_to_low = pc.less_equal(times, low).true_count
        if below_low <= index < up_to_low:
            return low
        between = times.filter(pc.and_(pc.greater(times, low), pc.less(times, high)))
        below_high = up_to_low + len(between)
        if below_high <= index < pc.less_equal(times, high).true_count:
            return high
        if not up_to_low <= index < below_high:  # the sample misled
            break
        times = between
        index -= up_to_low
    return times[pc.partition_nth_indices(times, index)[index].as_py()]


def _likely_bounds(times: pa.Array, index: int) -> tuple[pa.Scalar, pa.Scalar]:
    """Two times that, by a random sample, almost surely enclose the one at `index`."""
    drawn = np.random.default_rng(index).integers(len(times), size=CHUNK_SIZE // 4)
    sample = times.take(drawn).sort()
    expected = index * len(sample) // len(times)
    margin = 5 * math.isqrt(len(sample))
    return sample[max(0, expected - margin)], sample[min(len(sample) - 1, expected + margin)]


def after(times: pa.Array, moment: str) -> pa.Array:
    """Which times are later than a moment: a number if they are numbers, and otherwise a date."""
    value, *other_readings = (column[0] for column in readings(pa.chunked_array([[moment]])).values())
    if other_readings and other_readings[0] != value:
        raise UserError(f"{moment!r} could be day-first or month-first. Write it as in 2024-01-31.")
    if pa.types.is_temporal(times.type) != pa.types.is_temporal(value.type):
        raise UserError(f"Cannot compare {moment!r} with the log's times, which look like {times[0]}.")
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(times.type):
        if value.type.tz is None and times.type.tz is not None:
            value = pc.assume_timezone(value, times.type.tz)
        value = value.cast(times.type, safe=False)
    elif pa.types.is_integer(times.type):
        value = pa.scalar(int(value.as_py() // 1))
    return pc.greater(times, value)
