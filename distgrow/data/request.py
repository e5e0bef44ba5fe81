"""A log, and how its user wants it read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import columns, ids, reader, times
from distgrow.data.columns import Precedent, Wanted
from distgrow.data.numeric import numbers
from distgrow.data.schema import NO_TYPE, type_code
from distgrow.data.sources import Log, Source
from distgrow.errors import UserError
from distgrow.options.keywords import check_keywords
from distgrow.options.reading import ReadOptions

# Why a row is to be filtered out, in its column `reason`; 0 keeps it.
LOW_RATING = 1
OTHER_TYPE = 2
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_LONGEST_SEPARATOR = 4  # bytes
MOST_TYPES = 50  # a column with more values holds event types only if the user says so
_TIES = ("basket", "order")


@dataclass(frozen=True)
class Filters:
    """Which events stay. The defaults keep all."""

    event_types: Sequence[str] = ()
    min_rating: float | None = None
    drop_repeats: bool = False
    min_user_events: int = 1
    min_item_events: int = 1

    def by_row(self) -> "Filters":
        """Those that judge each event by itself."""
        return Filters(event_types=self.event_types, min_rating=self.min_rating)


@dataclass(init=False)
class ReadRequest:
    """A log with its `ReadOptions`, each of which is also an attribute, such as `request.separator`.

    An option that is None follows the `precedent` and the `inherited` filters of an earlier log.
    """

    log: Log
    options: ReadOptions
    precedent: Precedent
    inherited: Filters

    def __init__(
        self,
        log: Log,
        options: ReadOptions | None = None,
        precedent: Precedent | None = None,
        inherited: Filters | None = None,
        **keywords: Unpack[ReadOptions],
    ) -> None:
        """`keywords` override `options`, so that `dataclasses.replace` can change a single one."""
        check_keywords("ReadRequest", keywords, ReadOptions.__annotations__)
        self.log = log
        self.options = keywords if options is None else options | keywords
        self.precedent = precedent or Precedent()
        self.inherited = inherited or Filters()
        if (self.valid is None) != (self.test is None):
            raise UserError("Give --valid and --test together.")
        if self.vector_column is not None and self.item_vectors is None:
            raise UserError("--vector-column goes with --item-vectors.")
        if self.ties not in (None, *_TIES):
            raise UserError(f"--ties must be {' or '.join(_TIES)}, not {self.ties!r}.")

    def __getattr__(self, name: str) -> Any:
        if name not in ReadOptions.__annotations__:
            raise AttributeError(f"ReadRequest has no attribute {name!r}")
        return self.options.get(name)

    @property
    def filters(self) -> Filters:
        """The inherited filters, overridden by those that are given."""
        given = {}
        for declared in fields(Filters):
            value = getattr(self, declared.name)
            if value is not None:
                given[declared.name] = value
        if self.event_types is not None:
            given["event_types"] = type_names(self.event_types)
        if self.min_rating is not None:
            # Minus infinity lifts an inherited filter.
            given["min_rating"] = None if self.min_rating == -math.inf else float(self.min_rating)
        return replace(self.inherited, **given)

    @property
    def settings(self) -> dict[str, str | None]:
        """The settings of a run that the given options stand for."""
        settings: dict[str, str | None] = {}
        if self.ties is not None:
            settings["data.ties"] = self.ties
        if self.target_types is not None:
            settings["data.target_types"] = joined_types(self.target_types)
        return settings

    @property
    def named_types(self) -> list[str]:
        """The event types to keep or to predict."""
        return [*self.filters.event_types, *type_names(self.target_types or "")]

    @property
    def needs_types(self) -> bool:
        return self.event_column is not None or bool(self.named_types)

    @property
    def wanted(self) -> Wanted:
        """The columns that the reader is to find."""
        filters = self.filters
        given = {"user": self.user_column, "item": self.item_column, "time": self.time_column}
        if filters.min_rating is not None:
            given["rating"] = self.rating_column
        elif self.rating_column is not None:
            raise UserError("--rating-column goes with --min-rating.")
        given["event"] = self.event_column if self.needs_types else columns.IF_THERE
        roles = {role: None if column is None else str(column) for role, column in given.items()}
        return Wanted(roles, checked_separator(self.separator), self.time_format, self.precedent)

    @property
    def logs(self) -> dict[int | None, Log]:
        """The logs by their part of a given split: training, validation and test. A lone log has no part."""
        if self.valid is None:
            return {None: self.log}
        return {0: self.log, 1: self.valid, 2: self.test}

    def listed_ids(self, source: Log, role: str) -> pa.Array:
        """The distinct ids in a table's `role` column, or in its only column, which needs no header."""
        wanted = self.wanted
        table = reader.read(source, replace(wanted, roles={role: wanted.roles[role]}))
        return ids.listed(table[role], role)

    def chunks(self, source: Source, part: int | None) -> Iterator[reader.Chunk]:
        """A source's events, with raw ids and a column for each way to read the time.

        Where they apply, the columns `part`, `reason` and `type` follow.
        """
        for chunk in reader.chunks(source, self.wanted):
            table = chunk.table
            _refuse_history_lists(chunk.notes, source)
            events = {"user": table["user"], "item": table["item"]}
            if "time" in table.column_names:
                events |= self._time_columns(table)
            if part is not None:
                events["part"] = np.full(len(table), part, np.int8)
            events |= self._filter_columns(table, chunk.notes)
            yield reader.Chunk(pa.table(events), chunk.notes)

    def _time_columns(self, table: pa.Table) -> dict[str, pa.ChunkedArray]:
        if pa.types.is_time(table["time"].type) and self.time_column is None:
            raise UserError(
                "The time column holds times of day. Name its date column too, "
                "as in --time-column date,time, or name it alone if the log has one day."
            )
        return times.of_table(table, self.time_format, self.precedent.time_format)

    def _filter_columns(self, table: pa.Table, notes: reader.Notes) -> dict[str, np.ndarray]:
        """`reason`, if a filter needs it, and `type`, which is a hash of the event type's name."""
        filters = self.filters
        result = {}
        reason = np.zeros(len(table), np.int8)
        if filters.min_rating is not None or filters.event_types:
            result["reason"] = reason
        if filters.min_rating is not None:
            high_enough = numbers(table["rating"], "rating") >= filters.min_rating  # false for a blank
            reason[~high_enough] = LOW_RATING
        if "event" in table.column_names:
            codes, names = _event_types(table["event"])
            present = set(names) - {""}
            notes.types = sorted(present)[: MOST_TYPES + 1] + sorted(present.intersection(self.named_types))
            # The last entry of each lookup table is for the code −1, a blank.
            if filters.event_types:
                is_kept = np.array([name in filters.event_types for name in names] + [False])
                reason[~is_kept[codes]] = OTHER_TYPE
            hashes = np.array([type_code(name) for name in names] + [NO_TYPE], np.uint32)
            result["type"] = hashes[codes]
        return result


def type_names(given: str | Sequence[str]) -> list[str]:
    """`"View, buy"` and `["view", "buy"]` are the same."""
    parts = given.split(",") if isinstance(given, str) else given
    names = [str(part).strip().lower() for part in parts]
    return [name for name in names if name]


def joined_types(given: str | Sequence[str]) -> str | None:
    """Some types in one spelling, whatever their order and case. None if there are none."""
    return ",".join(sorted(set(type_names(given)))) or None


def _event_types(column: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    """A code for each row, or −1 for a blank, and each code's name in lower case."""
    codes, values = ids.distinct(column)
    if not (pa.types.is_binary(values.type) or values.type == ids.UNTYPED):
        values = pc.cast(values, ids.TEXT).cast(ids.UNTYPED)
    return codes, [value.decode(errors="replace").strip().lower() for value in values.to_pylist()]


def _refuse_history_lists(notes: reader.Notes, source: Source) -> None:
    """RecBole's benchmark files have a row for each target, with its history beside it."""
    item = notes.columns["item"][0].split(":")[0]
    for name in notes.names:
        if name == f"{item}_list:token_seq":
            raise UserError(
                f"{source.name} has each row's history in {name!r}, which is not read. "
                "Give the file that has a row for each event."
            )


def checked_separator(text: str | None) -> str | None:
    """The separator that a user's `--separator` stands for."""
    if text is None:
        return None
    separator = _SEPARATOR_NAMES.get(text, text)
    has_usable_length = 0 < len(separator.encode()) <= _LONGEST_SEPARATOR
    if not has_usable_length or any(character in separator for character in '"\r\n'):
        raise UserError(
            f"--separator takes up to {_LONGEST_SEPARATOR} bytes, `tab` or `space`, not {text!r}."
        )
    return separator
