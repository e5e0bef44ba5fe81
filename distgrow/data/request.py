"""A log, and how its user wants it read."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import columns, ids, reader, times
from distgrow.data.columns import Precedent, Wanted
from distgrow.data.numeric import numbers
from distgrow.data.sources import Log, Source
from distgrow.errors import UserError

Column = str | int | None  # a name, or a position from 1
# Why a row is to be filtered out, in its column `reason`; 0 keeps it.
LOW_RATING = 1
OTHER_TYPE = 2
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_LONGEST_SEPARATOR = 4  # bytes
_NOTED_TYPES = 20


@dataclass(frozen=True)
class Filters:
    """Which events stay. The defaults keep all."""

    event_types: Sequence[str] = ()
    min_rating: float | None = None
    drop_repeats: bool = False
    min_user_events: int = 1
    min_item_events: int = 1


@dataclass(frozen=True)
class ReadRequest:
    """An option that is None follows the `precedent` and the `inherited` filters."""

    log: Log
    valid: Log = None  # its events follow each user's others, and those of `test` follow them
    test: Log = None
    user_column: Column = None
    item_column: Column = None
    time_column: Column = None
    time_format: str | None = None
    separator: str | None = None
    rating_column: Column = None
    min_rating: float | None = None
    event_column: Column = None
    event_types: str | Sequence[str] | None = None
    drop_repeats: bool | None = None
    min_user_events: int | None = None
    min_item_events: int | None = None
    item_vectors: Log = None
    vector_column: Column = None
    precedent: Precedent = field(default_factory=Precedent)
    inherited: Filters = Filters()

    def __post_init__(self) -> None:
        if (self.valid is None) != (self.test is None):
            raise UserError("Give --valid and --test together.")
        if self.vector_column is not None and self.item_vectors is None:
            raise UserError("--vector-column goes with --item-vectors.")

    @property
    def filters(self) -> Filters:
        given: dict[str, Any] = {name: getattr(self, name) for name in vars(self.inherited)}
        given = {name: value for name, value in given.items() if value is not None}
        if self.event_types is not None:
            names = self.event_types.split(",") if isinstance(self.event_types, str) else self.event_types
            given["event_types"] = [name for name in (str(each).strip().lower() for each in names) if name]
        if self.min_rating is not None:
            given["min_rating"] = None if self.min_rating == -math.inf else float(self.min_rating)
        return replace(self.inherited, **given)

    @property
    def wanted(self) -> Wanted:
        filters = self.filters
        given = {"user": self.user_column, "item": self.item_column, "time": self.time_column}
        if filters.min_rating is not None:
            given["rating"] = self.rating_column
        elif self.rating_column is not None:
            raise UserError("--rating-column goes with --min-rating.")
        # Types are read even without a filter, since a view and a purchase at one time are two events.
        optional = self.event_column is None and not filters.event_types
        given["event"] = columns.IF_THERE if optional else self.event_column
        roles = {role: None if column is None else str(column) for role, column in given.items()}
        return Wanted(roles, checked_separator(self.separator), self.time_format, self.precedent)

    @property
    def logs(self) -> dict[int | None, Log]:
        """By their part of a given split."""
        return {None: self.log} if self.valid is None else dict(enumerate([self.log, self.valid, self.test]))

    def listed_ids(self, source: Log, role: str) -> pa.Array:
        """The distinct ids in a table's `role` column, or in its only column, which needs no header."""
        wanted = self.wanted
        table = reader.read(source, replace(wanted, roles={role: wanted.roles[role]}))
        return ids.listed(table[role], role)

    def chunks(self, source: Source, part: int | None) -> Iterator[reader.Chunk]:
        """With raw ids, each way to read the time, and the marks `part`, `reason` and `type`."""
        for chunk in reader.chunks(source, self.wanted):
            table = chunk.table
            _refuse_history_lists(chunk.notes, source)
            found = {role: table[role] for role in ("user", "item")}
            if "time" in table.column_names:
                found |= self._times(table)
            if part is not None:
                found["part"] = np.full(len(table), part, np.int8)
            found |= self._marks(table, chunk.notes)
            yield reader.Chunk(pa.table(found), chunk.notes)

    def _times(self, table: pa.Table) -> dict[str, pa.ChunkedArray]:
        if pa.types.is_time(table["time"].type) and self.time_column is None:
            raise UserError(
                "The time column holds times of day. Name its date column too, "
                "as in --time-column date,time, or name it alone if the log has one day."
            )
        return times.of_table(table, self.time_format, self.precedent.time_format)

    def _marks(self, table: pa.Table, notes: reader.Notes) -> dict[str, np.ndarray]:
        filters = self.filters
        marks = {}
        reason = np.zeros(len(table), np.int8)
        if filters.min_rating is not None:
            reason[~(numbers(table["rating"], "rating") >= filters.min_rating)] = LOW_RATING
        if filters.min_rating is not None or filters.event_types:
            marks["reason"] = reason
        if "event" in table.column_names:
            codes, names = _event_types(table["event"])
            notes.types = names[:_NOTED_TYPES] + [name for name in filters.event_types if name in names]
            if filters.event_types:
                kept = np.array([name in filters.event_types for name in names] + [False])
                reason[~kept[codes]] = OTHER_TYPE
            marks["type"] = np.array([zlib.crc32(name.encode()) for name in names] + [0], np.uint32)[codes]
        return marks


def _event_types(column: pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    """Each row's place among the types' names in lower case, or −1."""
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
    if text is None:
        return None
    separator = _SEPARATOR_NAMES.get(text, text)
    if not 0 < len(separator.encode()) <= _LONGEST_SEPARATOR or set(separator) & set('"\r\n'):
        raise UserError(
            f"--separator takes up to {_LONGEST_SEPARATOR} bytes, `tab` or `space`, not {text!r}."
        )
    return separator
