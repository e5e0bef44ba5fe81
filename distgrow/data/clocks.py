"""What a time column's values mean on a real clock. Numbers count from 1970 if their size says so."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.errors import UserError

DAY = 86_400  # seconds
_PER_SECOND = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_EARLIEST = 6e8  # in seconds: 1989
_LATEST = 2.6e9  # 2052
_SAMPLED = 4096
_OTHER = "other"


def floats(times: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Numbers as they are, and NaN for blanks."""
    return times.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _sample(numbers: pa.Array | pa.ChunkedArray) -> np.ndarray:
    values = floats(numbers.take(np.arange(0, len(numbers), len(numbers) // _SAMPLED + 1)))
    return values[~np.isnan(values)]


def units(times: pa.Array | pa.ChunkedArray) -> Counter[str]:
    """About how many of the numbers are in each unit."""
    if not is_number(times.type) or not len(values := _sample(times)):
        return Counter()
    found = Counter[str]()
    for name, scale in _PER_SECOND.items():
        inside = (values >= _EARLIEST * scale) & (values < _LATEST * scale)
        found[name] = round(inside.mean() * len(times))
    found[_OTHER] = len(times) - found.total()
    return +found


def unit_of(counts: Counter[str]) -> str | None:
    """The unit that most times are in."""
    return next((name for name in _PER_SECOND if counts[name] > counts.total() / 2), None)


def ticks(times: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Times as floats in their own unit. That of dates is the second."""
    if pa.types.is_date(times.type):
        times = times.cast(pa.timestamp("s"))
    return floats(times.cast(pa.int64()) if pa.types.is_timestamp(times.type) else times)


def ticks_per_second(times: pa.Array | pa.ChunkedArray) -> int | None:
    """None for numbers that are no clock's, such as positions."""
    if pa.types.is_date(times.type):
        return 1
    if pa.types.is_timestamp(times.type):
        return _TICKS[times.type.unit]
    unit = unit_of(units(times))
    return None if unit is None else _PER_SECOND[unit]


def seconds(times: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    """Since 1970."""
    scale = ticks_per_second(times)
    return None if scale is None else ticks(times) / scale


def as_days(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numbers such as 20240131 as dates. Any other column is returned as it is."""
    if not pa.types.is_integer(times.type):
        return times
    days = pc.strptime(times.cast(pa.string()), "%Y%m%d", "s", error_is_null=True)
    eight_digits = pc.all(pc.and_(pc.greater(times, 19_000_000), pc.less(times, 22_000_000))).as_py()
    return days if eight_digits and days.null_count == times.null_count else times


def check_one_unit(chunks: Sequence[Counter[str]]) -> None:
    """Refuse a log whose files or rows differ in their unit. A few odd rows are only wrong clocks."""
    whole = sum(chunks, Counter[str]())
    found = {unit_of(chunk) for chunk in chunks}
    found |= {name for name, count in whole.items() if count > max(2, whole.total() / 100)}
    named = [name for name in _PER_SECOND if name in found]
    if len(named) > 1 and whole[_OTHER] < whole.total() / 10:
        raise UserError(
            f"The log's times are partly in {' and partly in '.join(named)}. Convert them to one unit."
        )


def check_same_unit(named: dict[str, pa.Array | pa.ChunkedArray]) -> None:
    """Refuse two time columns, each under what it belongs to, whose numbers are on different scales."""
    if not all(is_number(times.type) and len(_sample(times)) for times in named.values()):
        return
    found = [unit_of(units(times)) for times in named.values()]
    medians = [float(np.median(_sample(times))) for times in named.values()]
    low, high = sorted(medians)
    if any(found):
        differ = found[0] != found[1] and high > 30 * low
    else:
        tops = sorted(float(np.quantile(_sample(times), 0.9)) for times in named.values())
        differ = low >= 1000 and high > 300 * tops[0]
    if differ:
        described = (
            f"those of {name} are in {unit or 'an unknown unit'}, such as {median:.0f}"
            for name, unit, median in zip(named, found, medians, strict=True)
        )
        raise UserError(f"The times have different units: {', and '.join(described)}. Convert one of them.")
