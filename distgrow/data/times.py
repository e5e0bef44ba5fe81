"""Times as values that sort in the right order, at the precision they were written with."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from distgrow.errors import UserError

# Decimals, not floats: a float cannot tell neighbouring nanoseconds of an epoch time apart.
_DECIMAL = pa.decimal128(38, 18)
_FROM_TEXT = (pa.int64(), _DECIMAL, pa.timestamp("ns"), pa.timestamp("ns", "UTC"))


def parse(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A time column as numbers or timestamps. Blanks become null."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    if pa.types.is_floating(kind):
        return pc.if_else(pc.is_nan(column), None, column)
    if pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_temporal(kind):
        return column
    if not (pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)):
        raise UserError(f"The time column holds {kind}, which is no number or date.")
    text = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    text = pc.if_else(pc.equal(text, ""), None, text)
    if pc.any(pc.match_substring(text.drop_null().slice(0, 1), "/")).as_py():
        text = pc.replace_substring_regex(text, r"^(\d{4})/(\d\d)/", r"\1-\2-")
    first = text.drop_null().slice(0, 1)
    problem = repr(first.to_pylist()[0]) if len(first) else ""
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
        f"Cannot read the time column ({problem}). Times must be all numbers, or all ISO 8601 dates "
        "such as 2024-01-31 18:30:00, with a zone on every one or on none."
    )


def nth(times: pa.Array, place: int) -> Any:
    """The time at this place, were they sorted."""
    return times[pc.partition_nth_indices(times, place)[place].as_py()]


def after(times: pa.Array, moment: str) -> pa.Array:
    """Which times are later than a moment, written as the log writes its times."""
    value = parse(pa.chunked_array([[moment]]))[0]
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
