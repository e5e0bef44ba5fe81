"""Spans of time in the sizes that people think in."""

from typing import NamedTuple

from distgrow.data import clocks
from distgrow.data.prepared import Prepared

# Each unit's seconds, and the multiples of it that are used.
_UNITS = {
    "second": (1, (1, 5, 15)),
    "minute": (60, (1, 5, 15)),
    "hour": (3600, (1, 3, 6, 12)),
    "day": (clocks.DAY, (1, 3, 7, 14, 30, 60, 90, 180)),
    "year": (365 * clocks.DAY, (1, 2, 5, 10)),
}
_PLAIN_NUMBERS = [digit * 10.0**power for power in range(-6, 19) for digit in (1, 2, 5)]


class Span(NamedTuple):
    """A length of time. Where the unit of a log's times is unknown, `seconds` is in that unit."""

    seconds: float
    name: str


def round_spans(data: Prepared, shortest: float, longest: float) -> list[Span]:
    """The round spans within these bounds, in rising order."""
    if _has_unit(data):
        lengths = [float(unit * multiple) for unit, multiples in _UNITS.values() for multiple in multiples]
    else:
        lengths = _PLAIN_NUMBERS
    return [span_of(data, seconds) for seconds in lengths if shortest <= seconds <= longest]


def span_of(data: Prepared, seconds: float) -> Span:
    """With a name such as "6 hours" or "2.5 days"."""
    if not _has_unit(data):
        return Span(seconds, _counted(seconds, "unit"))
    fitting = [name for name, (unit, _) in _UNITS.items() if unit <= seconds]
    name = fitting[-1] if fitting else "second"
    return Span(seconds, _counted(seconds / _UNITS[name][0], name))


def _has_unit(data: Prepared) -> bool:
    return clocks.ticks_per_second(data.time) is not None


def _counted(number: float, unit: str) -> str:
    shown = f"{number:.2g}" if number < 10 else f"{number:,.0f}"
    return f"1 {unit}" if shown == "1" else f"{shown} {unit}s"
