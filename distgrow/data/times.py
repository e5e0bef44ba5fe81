"""Times as values that sort in the right order, at the precision they were written with."""

import datetime
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import clocks
from distgrow.data.arrays import CHUNK_SIZE
from distgrow.data.columns import CLOCK
from distgrow.errors import UserError

# Decimals, not floats: a float cannot tell neighbouring nanoseconds of an epoch time apart.
_DECIMAL = pa.decimal128(38, 18)
# Microseconds reach the years 1 and 9999, which databases write for "unknown" and "never".
_FROM_TEXT = (
    pa.int64(),
    _DECIMAL,
    *(pa.timestamp(unit, zone) for unit in ("ns", "us") for zone in (None, "UTC")),
)
_NANOSECOND_REACH = 2**63 / 1e9  # in seconds, either way from 1970
WAYS = "time", "day-first", "month-first"
Reading = tuple[str, pa.DataType]
_CLOCK = r"(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?) ?(?P<half>[AaPp][Mm])?"
_SPELLED = (
    r"(?P<one>\d\d?)(?:[/.-]| )(?P<two>\d\d?)(?:[/.-]|,? )(?P<year>\d{4}|\d\d)"
    rf"(?:(?:T|,? +){_CLOCK})?"
    r"(?P<zone>Z| UTC| ?[+-]\d\d:?\d\d)?"
)
_MONTHS = (
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
)  # fmt: skip
_WITH_MONTH_NAME = r"(\d\d?[ -])?[A-Za-z]{3,9}\.?[ -]\d"


@dataclass(frozen=True)
class Summary:
    """What must be known of some times, to read them together with others."""

    types: dict[str, pa.DataType]  # for each of the `WAYS` that fits them
    far: bool  # whether one lies beyond the reach of nanoseconds
    units: Counter[str]

    @staticmethod
    def of(found: dict[str, pa.ChunkedArray]) -> "Summary":
        first = next(iter(found.values()))
        types = {way: column.type for way, column in found.items()}
        return Summary(types, beyond_nanoseconds(first), clocks.units(first))


def beyond_nanoseconds(column: pa.ChunkedArray) -> bool:
    is_moment = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
    if not is_moment or getattr(column.type, "unit", None) == "ns":
        return False
    ends = clocks.seconds(pa.array(pc.min_max(column).values(), column.type))
    return ends is not None and bool((np.abs(ends) > _NANOSECOND_REACH).any())


def of_table(
    table: pa.Table, form: str | None, earlier_form: str | None = None
) -> dict[str, pa.ChunkedArray]:
    """The `readings` of the column `time`, plus the time of day if that has a column of its own.

    `earlier_form` is that of an earlier log, and is taken if it fits.
    """
    try:
        found = readings(table["time"], form or earlier_form)
    except UserError:
        if form or not earlier_form:
            raise
        found = readings(table["time"])
    if CLOCK not in table.column_names:
        return found
    clock = _since_midnight(table[CLOCK])
    return {way: _on_days(days, clock) for way, days in found.items()}


def is_clock(column: pa.ChunkedArray) -> bool:
    """Whether a column starts with a time of day that has no date."""
    if pa.types.is_nested(column.type):
        return False
    first = column[:1000].drop_null()[:1].cast(pa.large_string()).to_pylist()
    return bool(first) and re.fullmatch(_CLOCK, first[0].strip()) is not None


def _since_midnight(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """In nanoseconds. Whole numbers of any unit are taken for such too: they only order a day's events."""
    if pa.types.is_time(column.type):
        return column.cast(pa.time64("ns")).cast(pa.int64())
    if is_clock(column):
        text = pc.utf8_trim_whitespace(column.cast(pa.string()))
        column = pc.binary_join_element_wise("1/1/1970", text, " ")
        return parse(column, "day-first").cast(pa.int64())
    numbers = parse(column)
    try:
        if clocks.is_number(numbers.type) or pa.types.is_null(numbers.type):
            numbers = numbers.cast(pa.int64())
            if all(0 <= (end or 0) < clocks.DAY * 10**9 for end in pc.min_max(numbers).as_py().values()):
                return numbers
    except pa.ArrowInvalid:
        pass
    raise UserError(
        "The second time column must hold times of day, or whole numbers that order a day's events."
    )


def _on_days(days: pa.ChunkedArray, clock: pa.ChunkedArray) -> pa.ChunkedArray:
    days = clocks.as_days(days)
    if pa.types.is_null(days.type):
        return days
    if clocks.is_number(days.type):
        raise UserError("The first of two time columns must hold dates.")
    unit = "us" if beyond_nanoseconds(days) else "ns"
    moments = cast(days, pa.timestamp(unit, getattr(days.type, "tz", None)))
    return pc.add(moments, cast(clock.cast(pa.duration("ns")), pa.duration(unit)))


def readings(column: pa.ChunkedArray, form: str | None = None) -> dict[str, pa.ChunkedArray]:
    """A time column as numbers or timestamps, with null for blanks, by each of the `WAYS` that fits it.

    `form` is `day-first`, `month-first`, or a pattern for `strptime`.
    """
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind, pattern = column.type, form not in (None, *WAYS[1:])
    if pattern and "%" not in str(form):
        raise UserError(
            f"--time-format takes day-first, month-first or a pattern such as %d.%m.%Y, not {form!r}."
        )
    if pa.types.is_floating(kind):
        return {"time": pc.if_else(pc.is_nan(column), None, column)}
    if (
        pa.types.is_decimal(kind)
        or pa.types.is_temporal(kind)
        or kind == pa.null()
        or (pa.types.is_integer(kind) and not pattern)
    ):
        return {"time": column}
    if pa.types.is_nested(kind) or kind == pa.bool_():
        raise UserError(f"The time column holds {kind}, which is no number or date.")
    if not pattern and (values := _if_tidy(column)) is not None:
        return {"time": values}
    text = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    text = pc.if_else(pc.equal(text, ""), None, text)
    if text.null_count == len(text):
        return {"time": pa.chunked_array([pa.nulls(len(text))])}
    first = text[pc.index(text.is_valid(), True).as_py()].as_py()
    if not pattern and re.fullmatch(_CLOCK, first):
        raise UserError(
            f"The time column holds times of day, such as {first}. "
            "Name its date column too, as in --time-column date,time."
        )
    if not pattern and re.match(_WITH_MONTH_NAME, first):
        encoded = text.dictionary_encode().combine_chunks()
        values = _cast(_spelled(_numbered_months(encoded.dictionary), "day-first"))
        return {"time": pa.chunked_array([values.take(encoded.indices)])}
    if not pattern and not re.fullmatch(_SPELLED, first):
        loose = re.match(r"\d{4}[/.]\d\d?[/.]|\d{4}-\d(-|\d-\d\b)|.* (UTC|[+-][\d:]+)$", first)
        return {"time": _cast(_iso(text) if loose else text)}
    encoded = text.dictionary_encode().combine_chunks()
    found, problems = {}, []
    for way in [form] if form else WAYS[1:]:
        try:
            values = (
                _by_pattern(encoded.dictionary, way) if pattern else _cast(_spelled(encoded.dictionary, way))
            )
            found["time" if pattern else way] = pa.chunked_array([values.take(encoded.indices)])
        except UserError as error:
            problems.append(error)
    if not found:
        raise problems[0]
    return found


def _if_tidy(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Most logs have whole numbers or ISO 8601 throughout, which need no trimming."""
    for target in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with suppress(pa.ArrowInvalid):
            if column[:1000].cast(pa.large_string()).cast(target).null_count == 0 < len(column):
                return column.cast(pa.large_string()).cast(target)
    return None


def parse(column: pa.ChunkedArray, form: str | None = None) -> pa.ChunkedArray:
    """A whole column."""
    return only_way(readings(column, form))


def only_way(found: dict[str, pa.ChunkedArray]) -> pa.ChunkedArray:
    way, _ = common([Summary.of(found)])
    return found[way]


def _cast(text: Any) -> Any:
    """Text as numbers, or as ISO 8601 times."""
    first = text.slice(pc.index(text.is_valid(), True).as_py(), 1)
    problem = repr(first.to_pylist()[0])
    for target in _FROM_TEXT:
        try:
            first.cast(target)
        except pa.ArrowInvalid:
            continue
        try:
            values = text.cast(target)
        except pa.ArrowInvalid as error:
            problem = str(error)
            continue
        if target == _DECIMAL and re.fullmatch(r"\d(\.\d{1,5})?E\+\d\d", first[0].as_py()):
            raise UserError(
                f"The time {first[0]} has been rounded by a spreadsheet. Export the column as text."
            )
        return values
    raise UserError(
        f"Cannot read the time column ({problem}). Times must be all numbers, or all dates of one form, "
        "with a zone on every one or on none. --time-format takes a pattern such as '%Y/%j'."
    )


def _numbered_months(text: pa.Array) -> pa.Array:
    """`2 Feb 2024` and `February 2, 2024` as day-first numbers."""
    text = pc.replace_substring_regex(text, r"^([A-Za-z]+)\.? (\d\d?),? ", r"\2 \1 ")
    for number, month in enumerate(_MONTHS, 1):
        name = f"{month[:3]}(?:{month[3:]})?"
        text = pc.replace_substring_regex(text, rf"(?i)^(\d\d?)[ -]{name}\.?[ -]", rf"\1/{number}/")
    return text


def _iso(text: Any) -> Any:
    """Year-first dates, as ISO 8601 has them."""
    for loose, strict in (
        (r"^(\d{4})[/.-](\d\d?)[/.-](\d\d?)\b", r"\1-0\2-0\3"),
        (r"^(\d{4})-0?(\d\d)-0?(\d\d)\b", r"\1-\2-\3"),
        (r",? +(\d\d?):", r" 0\1:"),
        (r" 0?(\d\d):", r" \1:"),
        (r" UTC$", "Z"),
        (r" ([+-][\d:]+)$", r"\1"),
    ):
        text = pc.replace_substring_regex(text, loose, strict, max_replacements=1)
    return text


def _spelled(text: pa.Array, way: str) -> pa.Array:
    """Dates that end in their year, as ISO 8601 has them."""
    parts = pc.extract_regex(text, f"^{_SPELLED}$")
    if parts.null_count:
        raise UserError(
            f"Cannot read the time {text.filter(parts.is_null())[0].as_py()!r}, "
            f"among dates such as {text[0]}."
        )
    one, two, year, hour, rest, half, zone = (part.cast(pa.string()) for part in parts.flatten())
    day, month = (one, two) if way == WAYS[1] else (two, one)
    years, hours = year.cast(pa.int32()).to_numpy(), pc.utf8_lpad(hour, 1, "0").cast(pa.int32()).to_numpy()
    half = pc.utf8_lower(half).to_numpy(False)
    years = years + np.select([years < 69, years < 100], [2000, 1900])
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "pm"))
    year, hour = (pa.array(each).cast(pa.string()) for each in (years, hours))
    month, day, hour = (pc.utf8_lpad(each, 2, "0") for each in (month, day, hour))
    return _iso(pc.binary_join_element_wise(year, "-", month, "-", day, " ", hour, rest, zone, ""))


def _by_pattern(text: pa.Array, pattern: str) -> pa.Array:
    try:
        zone = "UTC" if "%z" in pattern else None
        moments = [datetime.datetime.strptime(value, pattern) for value in text.to_pylist()]
        found = pa.array(moments, pa.timestamp("us", zone))
        return found if beyond_nanoseconds(found) else found.cast(pa.timestamp("ns", zone))
    except (ValueError, re.error, pa.ArrowInvalid) as error:
        raise UserError(f"Cannot read the time column: {error}.") from error


def common(chunks: Sequence[Summary]) -> Reading:
    """The one way that fits all parts of a log, and a type for its times."""
    filled = [each for each in chunks if each.types != {"time": pa.null()}] or chunks
    ways = [way for way in WAYS if all(way in each.types for each in filled)]
    if len(ways) > 1:
        raise UserError(
            "The dates could be day-first or month-first: none has a day above 12. "
            "Give --time-format day-first or --time-format month-first."
        )
    if not ways:
        raise UserError("The log writes its times in different ways.")
    kinds = list(dict.fromkeys(each.types[ways[0]] for each in filled))
    if len({kind.tz is None for kind in kinds if pa.types.is_timestamp(kind)}) > 1:
        raise UserError("The log writes its times in different ways: some have a zone, and some have none.")
    clocks.check_one_unit([each.units for each in filled])
    return ways[0], common_type(kinds, any(each.far for each in filled))


def common_type(kinds: Sequence[pa.DataType], far: bool) -> pa.DataType:
    """Dates join times as midnights, and the first zone stands for all."""
    stamps = [kind for kind in kinds if pa.types.is_timestamp(kind)]
    if stamps and all(pa.types.is_date(kind) or kind in stamps for kind in kinds):
        units = [unit for unit in ("s", "ms", "us", "ns") if any(kind.unit == unit for kind in stamps)]
        zone = next((kind.tz for kind in stamps if kind.tz), None)
        return pa.timestamp("us" if far and units[-1] == "ns" else units[-1], zone)
    if len({clocks.is_number(kind) for kind in kinds}) > 1:
        raise UserError("The times are written in different ways: some are dates, and some are numbers.")
    try:
        return pa.unify_schemas([pa.schema({"time": kind}) for kind in kinds], promote_options="permissive")[
            0
        ].type
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise UserError(f"The times are written in different ways: {error}") from error


def cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Dates, and times without a zone, are taken to be in the zone of `kind`."""
    try:
        zone = getattr(kind, "tz", None)
        if zone and pa.types.is_temporal(column.type) and not getattr(column.type, "tz", None):
            local = column.cast(pa.timestamp(kind.unit))
            return pc.assume_timezone(local, zone, ambiguous="earliest", nonexistent="latest")
        return column.cast(kind)
    except pa.ArrowInvalid as error:
        raise UserError(f"The log writes its times in different ways: {error}") from error


def nth(times: pa.Array, place: int) -> Any:
    """The time at this place, were they sorted."""
    while len(times) > CHUNK_SIZE:  # a sample says which few can be it
        sample = times.take(np.random.default_rng(place).integers(len(times), size=CHUNK_SIZE // 4)).sort()
        at, margin = place * len(sample) // len(times), 5 * math.isqrt(len(sample))
        low, high = sample[max(0, at - margin)], sample[min(len(sample) - 1, at + margin)]
        before = pc.less_equal(times, low).true_count
        between = times.filter(pc.and_(pc.greater(times, low), pc.less(times, high)))
        if pc.less(times, low).true_count <= place < before:
            return low
        if before + len(between) <= place < pc.less_equal(times, high).true_count:
            return high
        if not before <= place < before + len(between):
            break
        times, place = between, place - before
    return times[pc.partition_nth_indices(times, place)[place].as_py()]


def after(times: pa.Array, moment: str) -> pa.Array:
    """Which times are later than a moment: a number if they are numbers, and otherwise a date."""
    value, *others = (each[0] for each in readings(pa.chunked_array([[moment]])).values())
    if others and others[0] != value:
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
