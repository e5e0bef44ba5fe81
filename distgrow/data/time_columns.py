"""Choose the time columns of a log that has a day in one column and something finer in another."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import pyarrow as pa

from distgrow.data import clocks, columns, time_parsing, times
from distgrow.data.columns import TIME_OF_DAY, Field
from distgrow.errors import UserError

_TIME_NAME = re.compile(r"time|date|hour|stamp|epoch|clock|(^|[\W_])(ts|at|day|dt)($|[\W_])", re.IGNORECASE)
_NOT_OF_THE_EVENT = re.compile(
    r"play|watch|dwell|duration|spent|elapsed|since|zone|timeon|times$|updat|modif|load|ingest|insert|birth"
)
_WITHIN_DAY = re.compile(r"(event)?(time|hour)")  # the start of a name
_HOUR = 3600


class _Kind(Enum):
    """What a column's values are."""

    DAY = auto()
    MOMENT = auto()  # a day and a time of day
    TIME_OF_DAY = auto()
    NUMBER = auto()
    OTHER = auto()


@dataclass(frozen=True)
class _Candidate:
    """A column whose name suggests a time, with its first rows."""

    index: int
    field: Field
    values: pa.ChunkedArray
    seconds: list[np.ndarray]  # since 1970, for each way to read the values as days or moments
    kind: _Kind


def refined(
    fields: Sequence[Field],
    chosen: dict[str, int],
    sample: Callable[[list[int]], list[pa.ChunkedArray]],
    time_format: str | None,
    source: str,
) -> dict[str, int]:
    """`chosen`, whose time column was found by its name alone, with the one or two that give the full time.

    `chosen` has each role's index in `fields`, and `sample` reads the first rows of some fields.
    """
    item = fields[chosen["item"]]
    unused = [
        index
        for index, field in enumerate(fields)
        if index not in chosen.values() and _could_be_time(field) and columns.goes_with(field, item)
    ]
    if not unused:
        return chosen
    indices = [chosen["time"], *unused]
    candidates = []
    for index, values in zip(indices, sample(indices), strict=True):
        seconds = _seconds(values, time_format)
        candidates.append(_Candidate(index, fields[index], values, seconds, _kind(values, seconds)))
    time, *others = candidates
    if time.kind == _Kind.DAY:
        return chosen | _finer_than(time, others, source)
    return chosen | _day_for(time, others, source)


def _finer_than(day: _Candidate, others: list[_Candidate], source: str) -> dict[str, int]:
    """The role to change, if another column orders the events within the chosen column's days."""
    moments = [each for each in others if each.kind == _Kind.MOMENT and _fall_on(day.seconds, each.seconds)]
    if len(moments) == 1:
        return {"time": moments[0].index}
    times_of_day = [each for each in others if each.kind == _Kind.TIME_OF_DAY]
    if not moments and len(times_of_day) == 1:
        return {TIME_OF_DAY: times_of_day[0].index}
    numbers = [each for each in others if each.kind == _Kind.NUMBER and _WITHIN_DAY.match(_name(each.field))]
    doubtful = moments or times_of_day or numbers
    if doubtful:
        raise _ambiguity(day, doubtful, source)
    return {}


def _day_for(time: _Candidate, others: list[_Candidate], source: str) -> dict[str, int]:
    """The roles to change, if the chosen column holds times of day and another holds their days."""
    days = [each for each in others if each.kind == _Kind.DAY]
    with_usual_name = columns.matches([_name(each.field) for each in days], "time", None)
    if with_usual_name:
        days = [days[index] for index in with_usual_name]
    if not days:
        return {}
    if time.kind == _Kind.TIME_OF_DAY:
        if len(days) > 1:
            raise _ambiguity(days[0], [time], source)
        return {"time": days[0].index, TIME_OF_DAY: time.index}
    could_be_time_of_day = time.kind == _Kind.NUMBER and _name(time.field) == "time"
    if could_be_time_of_day and not _sorts_days(time.values, days[0].seconds):
        raise _ambiguity(days[0], [time], source)
    return {}


def _ambiguity(day: _Candidate, finer: list[_Candidate], source: str) -> UserError:
    listed = " or ".join(repr(each.field.name) for each in finer)
    return UserError(
        f"In {source}, {day.field.name!r} has only days, and {listed} may order the events within them. "
        f"Give --time-column '{day.field.name},{finer[0].field.name}' to use two columns, or the name of one."
    )


def _name(field: Field) -> str:
    return columns.normalized(field.path[-1])


def _could_be_time(field: Field) -> bool:
    return bool(_TIME_NAME.search(field.path[-1])) and not _NOT_OF_THE_EVENT.search(_name(field))


def _seconds(column: pa.ChunkedArray, time_format: str | None) -> list[np.ndarray]:
    # The user's format may be meant for another column.
    for tried_format in dict.fromkeys([time_format, None]):
        try:
            readings = time_parsing.readings(column, tried_format)
        except UserError:
            continue
        seconds = [clocks.seconds(clocks.as_days(reading)) for reading in readings.values()]
        return [each for each in seconds if each is not None]
    return []


def _kind(column: pa.ChunkedArray, seconds: list[np.ndarray]) -> _Kind:
    if column.null_count == len(column):
        return _Kind.OTHER
    if time_parsing.is_time_of_day(column):
        return _Kind.TIME_OF_DAY
    if seconds:
        return _Kind.MOMENT if np.nanmax(seconds[0] % clocks.DAY) > 0 else _Kind.DAY
    try:
        dtype = times.parse(column).type
    except UserError:
        return _Kind.OTHER
    return _Kind.OTHER if pa.types.is_null(dtype) else _Kind.NUMBER


def _fall_on(day_readings: list[np.ndarray], moment_readings: list[np.ndarray]) -> bool:
    """Whether nearly every moment falls on its row's day, in some time zone and by some reading."""
    for days in day_readings:
        for moments in moment_readings:
            since_midnight = moments - days
            if np.mean((since_midnight >= -14 * _HOUR) & (since_midnight < 36 * _HOUR)) > 0.9:
                return True
    return False


def _sorts_days(numbers: pa.ChunkedArray, day_readings: list[np.ndarray]) -> bool:
    """Whether sorting by the numbers sorts several days too, so that they are whole times."""
    order = np.argsort(clocks.floats(times.parse(numbers)), kind="stable")
    for days in day_readings:
        steps = np.diff(days[order])
        if (steps > 0).any() and not (steps < 0).any():
            return True
    return False
