"""Give all parts of a log one reading of their times, and one type that sorts them in the right order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import clocks
from distgrow.data.clocks import beyond_nanoseconds
from distgrow.data.columns import TIME_OF_DAY
from distgrow.data.time_parsing import DAY_FIRST, UNAMBIGUOUS, WAYS, Readings, is_time_of_day, readings
from distgrow.errors import UserError

_NANOSECONDS_PER_DAY = clocks.DAY * 10**9


class Reading(NamedTuple):
    """The way to read a log's times, and the type that holds them all."""

    way: str  # one of the `WAYS`
    dtype: pa.DataType

    @property
    def date_order(self) -> str | None:
        """`day-first` or `month-first`, if the dates are written so that it matters."""
        return None if self.way == UNAMBIGUOUS else self.way


@dataclass(frozen=True)
class Summary:
    """What must be known of one chunk's times, to read them together with other chunks'."""

    types: dict[str, pa.DataType]  # for each of the `WAYS` that fits them
    beyond_nanoseconds: bool
    units: Counter[str]  # as `clocks.units` counts them

    @staticmethod
    def of(found: Readings) -> Summary:
        first = next(iter(found.values()))
        types = {way: column.type for way, column in found.items()}
        return Summary(types, beyond_nanoseconds(first), clocks.units(first))

    @property
    def is_blank(self) -> bool:
        return self.types == {UNAMBIGUOUS: pa.null()}


def of_table(table: pa.Table, time_format: str | None, earlier_format: str | None = None) -> Readings:
    """The readings of the column `time`, plus the time of day if that has a column of its own.

    `earlier_format` is that of an earlier log, and is taken if it fits.
    """
    try:
        found = readings(table["time"], time_format or earlier_format)
    except UserError:
        if time_format or not earlier_format:
            raise
        found = readings(table["time"])
    if TIME_OF_DAY not in table.column_names:
        return found
    nanoseconds = _nanoseconds_since_midnight(table[TIME_OF_DAY])
    return {way: _add_to_days(days, nanoseconds) for way, days in found.items()}


def _nanoseconds_since_midnight(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Whole numbers of any unit are taken for nanoseconds too, since they only order a day's events."""
    if pa.types.is_time(column.type):
        return column.cast(pa.time64("ns")).cast(pa.int64())
    if is_time_of_day(column):
        text = pc.utf8_trim_whitespace(column.cast(pa.string()))
        on_first_day = pc.binary_join_element_wise("1/1/1970", text, " ")
        return parse(on_first_day, DAY_FIRST).cast(pa.int64())
    numbers = parse(column)
    if clocks.is_number(numbers.type) or pa.types.is_null(numbers.type):
        with suppress(pa.ArrowInvalid):
            numbers = numbers.cast(pa.int64())
            extremes = pc.min_max(numbers).as_py().values()
            if all(value is None or 0 <= value < _NANOSECONDS_PER_DAY for value in extremes):
                return numbers
    raise UserError(
        "The second time column must hold times of day, or whole numbers that order a day's events."
    )


def _add_to_days(days: pa.ChunkedArray, nanoseconds: pa.ChunkedArray) -> pa.ChunkedArray:
    days = clocks.as_days(days)
    if pa.types.is_null(days.type):
        return days
    if clocks.is_number(days.type):
        raise UserError("The first of two time columns must hold dates.")
    unit = "us" if beyond_nanoseconds(days) else "ns"
    midnights = cast(days, pa.timestamp(unit, clocks.zone_of(days.type)))
    durations = cast(nanoseconds.cast(pa.duration("ns")), pa.duration(unit))
    return pc.add(midnights, durations)


def parse(column: pa.ChunkedArray, time_format: str | None = None) -> pa.ChunkedArray:
    """The times of a column that is a whole log's."""
    return only_way(readings(column, time_format))


def only_way(found: Readings) -> pa.ChunkedArray:
    """The one reading of a whole log's column. Two are refused as ambiguous."""
    return found[common_reading([Summary.of(found)]).way]


def common_reading(chunks: Sequence[Summary]) -> Reading:
    """The one reading that fits all chunks of a log."""
    filled = [chunk for chunk in chunks if not chunk.is_blank] or chunks
    ways = [way for way in WAYS if all(way in chunk.types for chunk in filled)]
    if len(ways) > 1:
        raise UserError(
            "The dates could be day-first or month-first: none has a day above 12. "
            "Give --time-format day-first or --time-format month-first."
        )
    if not ways:
        raise UserError("The log writes its times in different ways.")
    way = ways[0]

    dtypes = list(dict.fromkeys(chunk.types[way] for chunk in filled))
    if len({dtype.tz is None for dtype in dtypes if pa.types.is_timestamp(dtype)}) > 1:
        raise UserError("The log writes its times in different ways: some have a zone, and some have none.")
    clocks.check_one_unit([chunk.units for chunk in filled])
    far = any(chunk.beyond_nanoseconds for chunk in filled)
    return Reading(way, common_type(dtypes, far))


def common_type(dtypes: Sequence[pa.DataType], far: bool) -> pa.DataType:
    """A type for times of all these types. Dates count as midnights, and the first zone stands for all.

    `far` says whether some time is `beyond_nanoseconds`.
    """
    timestamps = [dtype for dtype in dtypes if pa.types.is_timestamp(dtype)]
    if timestamps and all(pa.types.is_date(dtype) or dtype in timestamps for dtype in dtypes):
        unit = max((dtype.unit for dtype in timestamps), key=clocks.TICKS_PER_SECOND.__getitem__)
        if far and unit == "ns":
            unit = "us"
        zone = next((dtype.tz for dtype in timestamps if dtype.tz), None)
        return pa.timestamp(unit, zone)
    if len({clocks.is_number(dtype) for dtype in dtypes}) > 1:
        raise UserError("The times are written in different ways: some are dates, and some are numbers.")
    schemas = [pa.schema({"time": dtype}) for dtype in dtypes]
    try:
        unified = pa.unify_schemas(schemas, promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise UserError(f"The times are written in different ways: {error}") from error
    return unified.field("time").type


def cast(column: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    """Times as a `common_type`. Dates, and times without a zone, are taken to be in that type's zone."""
    zone = clocks.zone_of(dtype)
    try:
        if zone and pa.types.is_temporal(column.type) and not clocks.zone_of(column.type):
            local = column.cast(pa.timestamp(dtype.unit))
            return pc.assume_timezone(local, zone, ambiguous="earliest", nonexistent="latest")
        return column.cast(dtype)
    except pa.ArrowInvalid as error:
        raise UserError(f"The log writes its times in different ways: {error}") from error
