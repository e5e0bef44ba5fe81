"""Where a text file's table starts: at the line that names the wanted columns.

DuckDB's own detection is not used. It takes a row with a field too many for the header and drops all before
it, takes `#1` for a comment, and strips apostrophes from ids.
"""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from distgrow.data import columns
from distgrow.data.columns import Wanted
from distgrow.errors import UserError

SEPARATORS = (",", "\t", ";", "|", "::")
HEADER_LINES = 20
_SAMPLED_LINES = 1000
_NUMERIC = re.compile(r"\s*-?\d[-\d.:/ TZ+]*")  # a number or a date


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    first_row: int = 0  # its line, from 0; with a header, that is the line before


def split(line: str, separator: str) -> list[str]:
    if len(separator) > 1 or '"' not in line:
        return line.split(separator)
    shortened = line[: csv.field_size_limit()]
    return next(csv.reader([shortened], delimiter=separator, skipinitialspace=separator != " "))


def find(block: bytes, wanted: Wanted, source: str) -> Layout:
    lines = block.decode().split("\n", _SAMPLED_LINES)[:-1]
    separators = _separators(wanted)
    best: Layout | None = None
    most_named = 0
    for number, line in enumerate(lines[:HEADER_LINES]):
        layouts = [Layout(each, split(line, each), number + 1) for each in _present(line, separators)]
        for layout in sorted(layouts, key=lambda layout: -len(layout.names)):
            named = columns.count_named(layout.names, wanted)
            if named > most_named:
                best = layout
                most_named = named
    unnamed = _without_usual_names(lines, separators, wanted, source)
    # A title may hold a word such as `user`, but it is not as wide as the rows below it.
    if best is None or (most_named == 1 and best.separator == " " != unnamed.separator):
        _refuse_ragged(lines, unnamed, source)
        return unnamed
    return best


def _separators(wanted: Wanted) -> list[str]:
    if wanted.separator is not None:
        return [wanted.separator]
    earlier = [wanted.precedent.separator] if wanted.precedent.separator else []
    # An id in a plain list may have spaces.
    is_list = len(wanted.roles) == 1 and not any(wanted.roles.values())
    return [*earlier, *SEPARATORS, *([] if is_list else [" "])]


def _present(line: str, separators: list[str]) -> list[str]:
    """The separators that could split a line. A space counts only where there is no other."""
    found = [each for each in separators if each in line]
    return [each for each in found if each != " "] or found or separators[:1]


def _without_usual_names(lines: list[str], separators: list[str], wanted: Wanted, source: str) -> Layout:
    """The separator and the width that most lines have."""
    votes = Counter(
        (separator, len(split(line.rstrip(" "), separator)))
        for line in lines
        if line.strip()
        for separator in _present(line, separators)
    )
    if not votes:
        raise UserError(f"{source} is empty.")
    separator, width = max(votes, key=lambda vote: (votes[vote], vote[1]))
    rows = [split(line, separator) for line in lines]
    first = next((number for number, row in enumerate(rows) if len(row) >= width and all(row[1:width])), 0)
    below = [row for row in rows[first + 1 :] if len(row) >= width]
    # Without positions no column can be found, and the message should quote the line.
    by_position = wanted.precedent.columns or any(str(given).isdecimal() for given in wanted.roles.values())
    if width > 1 and (not by_position or _is_header(rows[first], below)):
        return Layout(separator, rows[first][:width], first + 1)
    return Layout(separator, [columns.numbered(place) for place in range(width)])


def _is_header(first: list[str], rows: list[list[str]]) -> bool:
    """Whether a line of words stands above columns of numbers."""
    numeric = [all(_NUMERIC.fullmatch(value) for value in column) for column in zip(*rows, strict=False)]
    return sum(numeric) > 1 and not any(_NUMERIC.fullmatch(name) for name in first)


def _refuse_ragged(lines: list[str], layout: Layout, source: str) -> None:
    widths = [len(split(line.rstrip(" "), layout.separator)) for line in lines if line.strip()]
    if len(set(widths)) > 2 and widths.count(len(layout.names)) < 0.8 * len(widths):
        raise UserError(
            f"The lines of {source} have from {min(widths)} to {max(widths)} fields, as in the layout with "
            "a user and all their items on each line. A text log needs a line for each event. "
            "Parquet and JSON Lines may have a list of items for each user."
        )
