"""What a time column's values mean on a real clock.

Numbers are taken for seconds, milliseconds, microseconds or nanoseconds since 1970 if they then fall between
1989 and 2052. Other numbers, such as positions in a sequence, only order the events.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.errors import UserError

DAY = 86_400  # seconds
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # by the unit of an Arrow type
_UNITS_PER_SECOND = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
_NO_UNIT = "other"
_EARLIEST = 6e8  # in seconds: 1989
_LATEST = 2.6e9  # 2052
_NANOSECOND_REACH = 2**63 / 1e9  # in seconds, either way from 1970
_SAMPLE_SIZE = 4096


def is_number(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype)


def zone_of(dtype: pa.DataType) -> str | None:
    return dtype.tz if pa.types.is_timestamp(dtype) else None


def floats(times: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Numbers as float64, with NaN for blanks."""
    return times.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _sample(numbers: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Evenly spaced values, without blanks."""
    stride = len(numbers) // _SAMPLE_SIZE + 1
    values = floats(numbers.take(np.arange(0, len(numbers), stride)))
    return values[~np.isnan(values)]


def units(times: pa.Array | pa.ChunkedArray) -> Counter[str]:
    """About how many of the times are numbers in each unit. It is empty for dates."""
    if not is_number(times.type):
        return Counter()
    sample = _sample(times)
    if not len(sample):
        return Counter()
    counts = Counter[str]()
    for name, scale in _UNITS_PER_SECOND.items():
        is_plausible = (sample >= _EARLIEST * scale) & (sample < _LATEST * scale)
        counts[name] = round(is_plausible.mean() * len(times))
    counts[_NO_UNIT] = len(times) - counts.total()
    return +counts  # without the zeros


def _main_unit(counts: Counter[str]) -> str | None:
    """The unit that over half of the times are in."""
    for name in _UNITS_PER_SECOND:
        if counts[name] > counts.total() / 2:
            return name
    return None


def ticks(times: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Times as floats in their own unit. That of dates is the second."""
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(times.type):
        times = times.cast(pa.int64())
    return floats(times)


def ticks_per_second(times: pa.Array | pa.ChunkedArray) -> int | None:
    """The scale of `ticks`, or None for numbers that only order the events."""
    if pa.types.is_date(times.type):
        return 1
    if pa.types.is_timestamp(times.type):
        return TICKS_PER_SECOND[times.type.unit]
    unit = _main_unit(units(times))
    return None if unit is None else _UNITS_PER_SECOND[unit]


def seconds(times: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    """Seconds since 1970, or None for numbers that only order the events."""
    scale = ticks_per_second(times)
    return None if scale is None else ticks(times) / scale


def beyond_nanoseconds(times: pa.Array | pa.ChunkedArray) -> bool:
    """Whether some date lies outside the years 1678 to 2261, which are all that nanoseconds can hold."""
    is_coarse_timestamp = pa.types.is_timestamp(times.type) and times.type.unit != "ns"
    if not (is_coarse_timestamp or pa.types.is_date(times.type)):
        return False
    extremes = seconds(pa.array(pc.min_max(times).values(), times.type))
    return extremes is not None and bool((np.abs(extremes) > _NANOSECOND_REACH).any())


def as_days(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numbers such as 20240131 as dates. Any other column is returned as it is."""
    if not pa.types.is_integer(times.type):
        return times
    days = pc.strptime(times.cast(pa.string()), "%Y%m%d", "s", error_is_null=True)
    are_plausible = pc.all(pc.and_(pc.greater(times, 19_000_000), pc.less(times, 22_000_000))).as_py()
    all_parsed = days.null_count == times.null_count
    return days if are_plausible and all_parsed else times


def check_one_unit(chunks: Sequence[Counter[str]]) -> None:
    """Refuse a log whose chunks or rows differ in their `units`. A few odd rows are only wrong clocks."""
    counts = sum(chunks, Counter[str]())
    main_units = {_main_unit(chunk) for chunk in chunks}
    few = max(2, counts.total() / 100)
    used = [name for name in _UNITS_PER_SECOND if name in main_units or counts[name] > few]
    are_clock_times = counts[_NO_UNIT] < counts.total() / 10
    if len(used) > 1 and are_clock_times:
        raise UserError(
            f"The log's times are partly in {' and partly in '.join(used)}. Convert them to one unit."
        )


def check_same_unit(named: dict[str, pa.Array | pa.ChunkedArray]) -> None:
    """Refuse two time columns whose numbers are on different scales. The keys say whose they are."""
    if not all(is_number(times.type) for times in named.values()):
        return
    samples = [_sample(times) for times in named.values()]
    if not all(len(sample) for sample in samples):
        return
    main_units = [_main_unit(units(times)) for times in named.values()]
    medians = [float(np.median(sample)) for sample in samples]
    if any(main_units):
        differ = main_units[0] != main_units[1] and max(medians) > 30 * min(medians)
    else:
        # Numbers that are not a clock's may simply have grown, so only a far wider gap counts.
        lower_top = min(float(np.quantile(sample, 0.9)) for sample in samples)
        differ = min(medians) >= 1000 and max(medians) > 300 * lower_top
    if differ:
        descriptions = [
            f"those of {name} are in {unit or 'an unknown unit'}, such as {median:.0f}"
            for name, unit, median in zip(named, main_units, medians, strict=True)
        ]
        raise UserError(
            f"The times have different units: {', and '.join(descriptions)}. Convert one of them."
        )
