"""Times as values that sort in the right order, at the precision they were written with."""

import datetime
import math
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.arrays import STRETCH
from distgrow.errors import UserError

# Decimals, not floats: a float cannot tell neighbouring nanoseconds of an epoch time apart.
_DECIMAL = pa.decimal128(38, 18)
_FROM_TEXT = (pa.int64(), _DECIMAL, pa.timestamp("ns"), pa.timestamp("ns", "UTC"))
WAYS = "time", "day-first", "month-first"
Reading = tuple[str, pa.DataType]
_SPELLED = (
    r"(?P<one>\d\d?)(?:[/.-]| )(?P<two>\d\d?)(?:[/.-]|,? )(?P<year>\d{4}|\d\d)"
    r"(?:(?:T|,? +)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?) ?(?P<half>[AaPp][Mm])?)?"
    r"(?P<zone>Z| UTC| ?[+-]\d\d:?\d\d)?"
)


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
    text = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    text = pc.if_else(pc.equal(text, ""), None, text)
    if text.null_count == len(text):
        return {"time": pa.chunked_array([pa.nulls(len(text))])}
    first = text[pc.index(text.is_valid(), True).as_py()].as_py()
    if not pattern and not re.fullmatch(_SPELLED, first):
        return {
            "time": _cast(
                _iso(text)
                if re.match(r"\d{4}[/.]\d\d?[/.]|\d{4}-\d(-|\d-\d\b)|.* (UTC|[+-][\d:]+)$", first)
                else text
            )
        }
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


def parse(column: pa.ChunkedArray, form: str | None = None) -> pa.ChunkedArray:
    """A whole column."""
    found = readings(column, form)
    return found[common([{way: times.type for way, times in found.items()}])[0]]


def _cast(text: Any) -> Any:
    first = text.drop_null().slice(0, 1)
    problem = repr(first.to_pylist()[0])
    for target in _FROM_TEXT:
        try:
            first.cast(target)
        except pa.ArrowInvalid:
            continue
        try:
            return text.cast(target)
        except pa.ArrowInvalid as error:
            problem = str(error)
    raise UserError(
        f"Cannot read the time column ({problem}). Times must be all numbers, or all dates of one form, "
        "with a zone on every one or on none. --time-format takes a pattern such as '%d %b %Y'."
    )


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
        return pa.array([datetime.datetime.strptime(value, pattern) for value in text.to_pylist()]).cast(
            pa.timestamp("ns", "UTC" if "%z" in pattern else None)
        )
    except (ValueError, pa.ArrowInvalid) as error:
        raise UserError(f"Cannot read the time column: {error}.") from error


def common(chunks: list[dict[str, pa.DataType]]) -> Reading:
    """The one way that fits all parts of a log, and a type for its times."""
    filled = [each for each in chunks if each != {"time": pa.null()}] or chunks
    ways = [way for way in WAYS if all(way in each for each in filled)]
    if len(ways) > 1:
        raise UserError(
            "The dates could be day-first or month-first: none has a day above 12. "
            "Give --time-format day-first or --time-format month-first."
        )
    if not ways:
        raise UserError("The log writes its times in different ways.")
    try:
        schemas = [pa.schema({"time": kind}) for kind in {each[ways[0]] for each in filled}]
        return ways[0], pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise UserError(f"The log writes its times in different ways: {error}") from error


def cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    try:
        return column.cast(kind)
    except pa.ArrowInvalid as error:
        raise UserError(f"The log writes its times in different ways: {error}") from error


def nth(times: pa.Array, place: int) -> Any:
    """The time at this place, were they sorted."""
    while len(times) > STRETCH:  # a sample says which few can be it
        sample = times.take(np.random.default_rng(place).integers(len(times), size=STRETCH // 4)).sort()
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
        value = value.cast(pa.timestamp("ns", times.type.tz))
    elif pa.types.is_integer(times.type):
        value = pa.scalar(int(value.as_py() // 1))
    return pc.greater(times, value)
