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
HEADER_LINES = 20  # the header is among these first lines
_SAMPLED_LINES = 1000
_NUMERIC = re.compile(r"\s*-?\d[-\d.:/ TZ+]*")  # a number or a date


@dataclass(frozen=True)
class Layout:
    """The shape of a text file's table."""

    separator: str
    names: list[str]
    first_row: int = 0  # its line, counted from 0. The header is the line before, so 0 means there is none


def split(line: str, separator: str) -> list[str]:
    """A line's fields."""
    if len(separator) > 1 or '"' not in line:
        return line.split(separator)
    shortened = line[: csv.field_size_limit()]
    return next(csv.reader([shortened], delimiter=separator, skipinitialspace=separator != " "))


def find(first_block: bytes, wanted: Wanted, source: str) -> Layout:
    """The layout whose header names the most wanted roles, or else the one that most lines have."""
    lines = first_block.decode().split("\n", _SAMPLED_LINES)[:-1]
    separators = _candidate_separators(wanted)
    best: Layout | None = None
    most_named = 0
    for number, line in enumerate(lines[:HEADER_LINES]):
        layouts = [Layout(each, split(line, each), number + 1) for each in _separators_in(line, separators)]
        for layout in sorted(layouts, key=lambda layout: -len(layout.names)):
            named = columns.count_named(layout.names, wanted)
            if named > most_named:
                best = layout
                most_named = named

    by_majority = _by_majority(lines, separators, wanted, source)
    if best is not None:
        # A title may hold a word such as `user`, but it is not separated as the rows below it are.
        is_title = most_named == 1 and best.separator == " " and by_majority.separator != " "
        if not is_title:
            return best
    _refuse_ragged(lines, by_majority, source)
    return by_majority


def _candidate_separators(wanted: Wanted) -> list[str]:
    if wanted.separator is not None:
        return [wanted.separator]
    candidates = list(SEPARATORS)
    if wanted.precedent.separator:
        candidates.insert(0, wanted.precedent.separator)
    is_list_of_ids = len(wanted.roles) == 1 and not any(wanted.roles.values())
    if not is_list_of_ids:  # whose ids may have spaces
        candidates.append(" ")
    return candidates


def _separators_in(line: str, separators: list[str]) -> list[str]:
    """The separators that could split a line: at least one, and a space only if there is no other."""
    found = [each for each in separators if each in line]
    without_space = [each for each in found if each != " "]
    return without_space or found or separators[:1]


def _by_majority(lines: list[str], separators: list[str], wanted: Wanted, source: str) -> Layout:
    """The layout with the separator and the width that most lines have."""
    votes = Counter(
        (separator, _width(line, separator))
        for line in lines
        if line.strip()
        for separator in _separators_in(line, separators)
    )
    if not votes:
        raise UserError(f"{source} is empty.")
    separator, width = max(votes, key=lambda vote: (votes[vote], vote[1]))  # the wider wins a tie

    rows = [split(line, separator) for line in lines]
    full_rows = (number for number, row in enumerate(rows) if len(row) >= width and all(row[1:width]))
    first = next(full_rows, 0)
    below = [row for row in rows[first + 1 :] if len(row) >= width]
    # Unless columns are chosen by position, none will be found, and the message should quote this line.
    by_position = wanted.precedent.columns or any(str(given).isdecimal() for given in wanted.roles.values())
    if width > 1 and (not by_position or _is_header(rows[first], below)):
        return Layout(separator, rows[first][:width], first + 1)
    return Layout(separator, [columns.name_by_position(index) for index in range(width)])


def _width(line: str, separator: str) -> int:
    return len(split(line.rstrip(" "), separator))


def _is_header(first: list[str], rows: list[list[str]]) -> bool:
    """Whether a line of words stands above columns of numbers."""
    numeric_columns = [column for column in zip(*rows, strict=False) if all(map(_NUMERIC.fullmatch, column))]
    return len(numeric_columns) > 1 and not any(map(_NUMERIC.fullmatch, first))


def _refuse_ragged(lines: list[str], layout: Layout, source: str) -> None:
    widths = [_width(line, layout.separator) for line in lines if line.strip()]
    if len(set(widths)) > 2 and widths.count(len(layout.names)) < 0.8 * len(widths):
        raise UserError(
            f"The lines of {source} have from {min(widths)} to {max(widths)} fields, as in the layout with "
            "a user and all their items on each line. A text log needs a line for each event. "
            "Parquet and JSON Lines may have a list of items for each user."
        )
