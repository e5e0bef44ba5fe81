"""Times as values that sort in the right order, at the precision they were written with."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.arrays import STRETCH
from distgrow.errors import UserError

# Decimals, not floats: a float cannot tell neighbouring nanoseconds of an epoch time apart.
_DECIMAL = pa.decimal128(38, 18)
_FROM_TEXT = (pa.int64(), _DECIMAL, pa.timestamp("ns"), pa.timestamp("ns", "UTC"))


def parse(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A time column as numbers or timestamps. Blanks become null."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    if kind == pa.null():
        return column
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
    if text.null_count == len(text):
        return pa.chunked_array([pa.nulls(len(text))])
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
        f"Cannot read the time column ({problem}). Times must be all numbers, or all ISO 8601 dates "
        "such as 2024-01-31 18:30:00, with a zone on every one or on none."
    )


def common(kinds: list[pa.DataType | None]) -> pa.DataType | None:
    """A type for the times of all parts of a log."""
    if None in kinds:
        return None
    if pa.null() not in kinds and len(set(kinds)) == 1:
        return kinds[0]
    try:
        schemas = [pa.schema({"time": kind}) for kind in set(kinds)]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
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
