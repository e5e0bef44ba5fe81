"""Logs that have a day in one column and something finer in another."""

import re
from collections.abc import Callable, Sequence
from enum import Enum, auto

import numpy as np
import pyarrow as pa

from distgrow.data import clocks, columns, times
from distgrow.data.columns import CLOCK, Field
from distgrow.errors import UserError

_TIME_NAME = re.compile(r"time|date|hour|stamp|epoch|clock|(^|[\W_])(ts|at|day|dt)($|[\W_])", re.IGNORECASE)
_NOT_OF_THE_EVENT = re.compile(
    r"play|watch|dwell|duration|spent|elapsed|since|zone|timeon|times$|updat|modif|load|ingest|insert|birth"
)
_WITHIN_DAY = re.compile(r"(event)?(time|hour)")  # the start of a name
_HOUR = 3600


class _Kind(Enum):
    DAY = auto()
    MOMENT = auto()
    CLOCK = auto()  # a time of day
    NUMBER = auto()
    OTHER = auto()


def refined(
    fields: Sequence[Field],
    places: dict[str, int],
    sample: Callable[[list[int]], list[pa.ChunkedArray]],
    time_format: str | None,
    source: str,
) -> dict[str, int]:
    """`places`, whose time was chosen by its name alone, with the column or the two that give it in full."""
    chosen = places["time"]
    others = [at for at, each in enumerate(fields) if at not in places.values() and _could_be_time(each)]
    others = [at for at in others if columns.goes_with(fields[at], fields[places["item"]])]
    if not others:
        return places
    values = dict(zip([chosen, *others], sample([chosen, *others]), strict=True))
    seconds = {at: _seconds(column, time_format) for at, column in values.items()}
    kinds = {at: _kind(column, seconds[at]) for at, column in values.items()}

    def of_kind(kind: _Kind) -> list[int]:
        return [at for at in others if kinds[at] == kind]

    def ask(day: int, finer: list[int]) -> UserError:
        listed = " or ".join(repr(fields[at].name) for at in finer)
        return UserError(
            f"In {source}, {fields[day].name!r} has only days, "
            f"and {listed} may order the events within them. "
            f"Give --time-column '{fields[day].name},{fields[finer[0]].name}' to use two columns, "
            "or the name of one."
        )

    if kinds[chosen] == _Kind.DAY:
        finer = [at for at in of_kind(_Kind.MOMENT) if _agrees(seconds[chosen], seconds[at])]
        finer = finer or of_kind(_Kind.CLOCK)
        if len(finer) == 1:
            return places | {CLOCK if kinds[finer[0]] == _Kind.CLOCK else "time": finer[0]}
        finer = finer or [at for at in of_kind(_Kind.NUMBER) if _WITHIN_DAY.match(_name(fields[at]))]
        if finer:
            raise ask(chosen, finer)
        return places
    days = of_kind(_Kind.DAY)
    days = [days[at] for at in columns.matches([_name(fields[at]) for at in days], "time", None)] or days
    if days and kinds[chosen] == _Kind.CLOCK:
        if len(days) > 1:
            raise ask(days[0], [chosen])
        return places | {"time": days[0], CLOCK: chosen}
    could_be_clock = kinds[chosen] == _Kind.NUMBER and _name(fields[chosen]) == "time"
    if days and could_be_clock and not _orders(values[chosen], seconds[days[0]]):
        raise ask(days[0], [chosen])
    return places


def _name(field: Field) -> str:
    return columns.plain(field.path[-1])


def _could_be_time(field: Field) -> bool:
    return bool(_TIME_NAME.search(field.path[-1])) and not _NOT_OF_THE_EVENT.search(_name(field))


def _seconds(column: pa.ChunkedArray, time_format: str | None) -> list[np.ndarray]:
    """Seconds since 1970, for each way to read a column as days or moments."""
    for form in dict.fromkeys([time_format, None]):
        try:
            readings = [clocks.as_days(each) for each in times.readings(column, form).values()]
        except UserError:
            continue
        return [found for found in map(clocks.seconds, readings) if found is not None]
    return []


def _kind(column: pa.ChunkedArray, seconds: list[np.ndarray]) -> _Kind:
    if column.null_count == len(column):
        return _Kind.OTHER
    if times.is_clock(column):
        return _Kind.CLOCK
    if seconds:
        return _Kind.MOMENT if np.nanmax(seconds[0] % clocks.DAY) > 0 else _Kind.DAY
    try:
        kind = times.parse(column).type
    except UserError:
        return _Kind.OTHER
    return _Kind.OTHER if pa.types.is_null(kind) else _Kind.NUMBER


def _agrees(days: list[np.ndarray], moments: list[np.ndarray]) -> bool:
    """Whether nearly every moment falls on its day, in some time zone."""
    offsets = (moment - day for day in days for moment in moments)
    return any(np.mean((offset >= -14 * _HOUR) & (offset < 36 * _HOUR)) > 0.9 for offset in offsets)


def _orders(numbers: pa.ChunkedArray, days: list[np.ndarray]) -> bool:
    """Whether sorting by the numbers sorts several days too."""
    order = np.argsort(clocks.floats(times.parse(numbers)), kind="stable")
    steps = (np.diff(each[order]) for each in days)
    return any((step > 0).any() and not (step < 0).any() for step in steps)
