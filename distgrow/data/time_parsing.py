"""Parse a time column into numbers or timestamps, at the precision that it was written with.

A date such as `01/02/2024` can be read in two ways, and only the whole log can tell which is right. So a
column's `readings` has its values for every way that fits, and `times` chooses among them.
"""

import datetime
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.clocks import beyond_nanoseconds
from distgrow.errors import UserError

UNAMBIGUOUS = "time"
DAY_FIRST = "day-first"
MONTH_FIRST = "month-first"
DATE_ORDERS = (DAY_FIRST, MONTH_FIRST)
WAYS = (UNAMBIGUOUS, *DATE_ORDERS)
Readings = dict[str, pa.ChunkedArray]  # a column's values, for each of the `WAYS` that fits it

# Decimals, not floats: a float cannot tell neighbouring nanoseconds of an epoch time apart.
_DECIMAL = pa.decimal128(38, 18)
_TIDY_TYPES = (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC"))
_TEXT_TYPES = (
    pa.int64(),
    _DECIMAL,
    pa.timestamp("ns"),
    pa.timestamp("ns", "UTC"),
    # Microseconds reach the years 1 and 9999, which databases write for "unknown" and "never".
    pa.timestamp("us"),
    pa.timestamp("us", "UTC"),
)
_TIME_OF_DAY = r"(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?) ?(?P<am_pm>[AaPp][Mm])?"
_YEAR_LAST = (
    r"(?P<first>\d\d?)(?:[/.-]| )(?P<second>\d\d?)(?:[/.-]|,? )(?P<year>\d{4}|\d\d)"
    rf"(?:(?:T|,? +){_TIME_OF_DAY})?"
    r"(?P<zone>Z| UTC| ?[+-]\d\d:?\d\d)?"
)
_WITH_MONTH_NAME = r"(\d\d?[ -])?[A-Za-z]{3,9}\.?[ -]\d"
_ALMOST_ISO = r"\d{4}[/.]\d\d?[/.]|\d{4}-\d(-|\d-\d\b)|.* (UTC|[+-][\d:]+)$"
_ROUNDED = r"\d(\.\d{1,5})?E\+\d\d"  # what a spreadsheet makes of a long number
# Numbers are padded in two steps: each gains a zero, and those that then have three digits lose it.
_TO_ISO = (
    (r"^(\d{4})[/.-](\d\d?)[/.-](\d\d?)\b", r"\1-0\2-0\3"),
    (r"^(\d{4})-0?(\d\d)-0?(\d\d)\b", r"\1-\2-\3"),
    (r",? +(\d\d?):", r" 0\1:"),
    (r" 0?(\d\d):", r" \1:"),
    (r" UTC$", "Z"),
    (r" ([+-][\d:]+)$", r"\1"),
)
_MONTHS = (
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
)


def readings(column: pa.ChunkedArray, time_format: str | None = None) -> Readings:
    """A time column as numbers or timestamps, with null for blanks.

    `time_format` is `day-first`, `month-first`, or a pattern for `strptime`.
    """
    pattern = _strptime_pattern(time_format)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    dtype = column.type
    if pa.types.is_floating(dtype):
        return {UNAMBIGUOUS: pc.if_else(pc.is_nan(column), None, column)}
    if pa.types.is_decimal(dtype) or pa.types.is_temporal(dtype) or pa.types.is_null(dtype):
        return {UNAMBIGUOUS: column}
    if pa.types.is_integer(dtype) and pattern is None:
        return {UNAMBIGUOUS: column}
    if pa.types.is_nested(dtype) or pa.types.is_boolean(dtype):
        raise UserError(f"The time column holds {dtype}, which is no number or date.")

    if pattern is None:
        tidy = _parse_if_tidy(column)
        if tidy is not None:
            return {UNAMBIGUOUS: tidy}
    text = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    text = pc.if_else(pc.equal(text, ""), None, text)
    if text.null_count == len(text):
        return {UNAMBIGUOUS: pa.chunked_array([pa.nulls(len(text))])}
    if pattern is not None:
        return {UNAMBIGUOUS: _parse_distinct(_dictionary(text), partial(_parse_by_pattern, pattern))}
    return _text_readings(text, time_format)


def is_time_of_day(column: pa.ChunkedArray) -> bool:
    """Whether a column starts with a time of day that has no date."""
    if pa.types.is_nested(column.type):
        return False
    first = column[:1000].drop_null()[:1].cast(pa.large_string()).to_pylist()
    return bool(first) and re.fullmatch(_TIME_OF_DAY, first[0].strip()) is not None


def _strptime_pattern(time_format: str | None) -> str | None:
    if time_format is None or time_format in DATE_ORDERS:
        return None
    if "%" not in str(time_format):
        raise UserError(
            f"--time-format takes day-first, month-first or a pattern such as %d.%m.%Y, not {time_format!r}."
        )
    return time_format


def _parse_if_tidy(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The fast path: most logs have whole numbers or ISO 8601 throughout, which need no trimming."""
    if not len(column):
        return None
    for dtype in _TIDY_TYPES:
        with suppress(pa.ArrowInvalid):
            head = column[:1000].cast(pa.large_string()).cast(dtype)
            if not head.null_count:
                return column.cast(pa.large_string()).cast(dtype)
    return None


def _text_readings(text: pa.ChunkedArray, date_order: str | None) -> Readings:
    """The first value says how all are written."""
    first = _first_valid(text)[0].as_py()
    if re.fullmatch(_TIME_OF_DAY, first):
        raise UserError(
            f"The time column holds times of day, such as {first}. "
            "Name its date column too, as in --time-column date,time."
        )
    if re.match(_WITH_MONTH_NAME, first):
        return {UNAMBIGUOUS: _parse_distinct(_dictionary(text), _parse_with_month_names)}
    if re.fullmatch(_YEAR_LAST, first):
        return _year_last_readings(text, DATE_ORDERS if date_order is None else (date_order,))
    if re.match(_ALMOST_ISO, first):
        text = _strict_iso(text)
    return {UNAMBIGUOUS: _parse_numbers_or_iso(text)}


def _year_last_readings(text: pa.ChunkedArray, date_orders: tuple[str, ...]) -> Readings:
    encoded = _dictionary(text)
    found = {}
    errors = []
    for date_order in date_orders:
        try:
            found[date_order] = _parse_distinct(encoded, partial(_parse_year_last, date_order))
        except UserError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found


def _dictionary(text: pa.ChunkedArray) -> pa.DictionaryArray:
    return text.dictionary_encode().combine_chunks()


def _parse_distinct(encoded: pa.DictionaryArray, parse: Callable[[pa.Array], pa.Array]) -> pa.ChunkedArray:
    """Run a slow parser on each distinct value only."""
    return pa.chunked_array([parse(encoded.dictionary).take(encoded.indices)])


def _first_valid(text: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A slice of one value."""
    return text.slice(pc.index(text.is_valid(), True).as_py(), 1)


def _parse_numbers_or_iso(text: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    first = _first_valid(text)
    problem = repr(first.to_pylist()[0])
    for dtype in _TEXT_TYPES:
        try:
            first.cast(dtype)
        except pa.ArrowInvalid:
            continue
        try:
            values = text.cast(dtype)
        except pa.ArrowInvalid as error:
            problem = str(error)
            continue
        if dtype == _DECIMAL and re.fullmatch(_ROUNDED, first[0].as_py()):
            raise UserError(
                f"The time {first[0]} has been rounded by a spreadsheet. Export the column as text."
            )
        return values
    raise UserError(
        f"Cannot read the time column ({problem}). Times must be all numbers, or all dates of one form, "
        "with a zone on every one or on none. --time-format takes a pattern such as '%Y/%j'."
    )


def _strict_iso(text: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Rewrite dates such as `2024/1/31 9:30 UTC` in ISO 8601."""
    for pattern, replacement in _TO_ISO:
        text = pc.replace_substring_regex(text, pattern, replacement, max_replacements=1)
    return text


def _parse_with_month_names(text: pa.Array) -> pa.Array:
    """Dates such as `2 Feb 2024` and `February 2, 2024`."""
    text = pc.replace_substring_regex(text, r"^([A-Za-z]+)\.? (\d\d?),? ", r"\2 \1 ")
    for number, month in enumerate(_MONTHS, 1):
        name = f"{month[:3]}(?:{month[3:]})?"
        text = pc.replace_substring_regex(text, rf"(?i)^(\d\d?)[ -]{name}\.?[ -]", rf"\1/{number}/")
    return _parse_year_last(DAY_FIRST, text)


def _parse_year_last(date_order: str, text: pa.Array) -> pa.Array:
    """Dates such as `31.01.2024 18:30` and `1/31/24 6:30 PM`."""
    match = pc.extract_regex(text, f"^{_YEAR_LAST}$")
    if match.null_count:
        unmatched = text.filter(match.is_null())[0].as_py()
        raise UserError(f"Cannot read the time {unmatched!r}, among dates such as {text[0]}.")
    first, second, year, hour, rest, am_pm, zone = (group.cast(pa.string()) for group in match.flatten())
    day = first if date_order == DAY_FIRST else second
    month = second if date_order == DAY_FIRST else first

    iso_date = [_four_digit_years(year), "-", pc.utf8_lpad(month, 2, "0"), "-", pc.utf8_lpad(day, 2, "0")]
    iso_time = [_hours_to_24(hour, am_pm), rest, zone]
    iso = pc.binary_join_element_wise(*iso_date, " ", *iso_time, "")
    return _parse_numbers_or_iso(_strict_iso(iso))


def _four_digit_years(year: pa.Array) -> pa.Array:
    """Two digits stand for 1969 to 2068, as in `strptime`."""
    years = year.cast(pa.int32()).to_numpy()
    century = np.select([years < 69, years < 100], [2000, 1900], 0)
    return pa.array(years + century).cast(pa.string())


def _hours_to_24(hour: pa.Array, am_pm: pa.Array) -> pa.Array:
    """Two digits. A date without a time gets `00`."""
    hours = pc.utf8_lpad(hour, 1, "0").cast(pa.int32()).to_numpy()
    half = pc.utf8_lower(am_pm).to_numpy(zero_copy_only=False)
    hours = np.select([half == "am", half == "pm"], [hours % 12, hours % 12 + 12], hours)
    return pc.utf8_lpad(pa.array(hours).cast(pa.string()), 2, "0")


def _parse_by_pattern(pattern: str, text: pa.Array) -> pa.Array:
    zone = "UTC" if "%z" in pattern else None
    try:
        moments = [datetime.datetime.strptime(value, pattern) for value in text.to_pylist()]
        parsed = pa.array(moments, pa.timestamp("us", zone))
        return parsed if beyond_nanoseconds(parsed) else parsed.cast(pa.timestamp("ns", zone))
    except (ValueError, re.error, pa.ArrowInvalid) as error:
        raise UserError(f"Cannot read the time column: {error}.") from error
