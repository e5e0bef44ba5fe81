"""Prepared data: each event once, in order by user and time, as memory-mapped Arrow files."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.arrays import CHUNK_SIZE, chunk_slices, offsets_of, runs_within
from distgrow.data.histories import Histories
from distgrow.data.schema import EventSchema
from distgrow.data.spill import value_bytes
from distgrow.errors import Damaged, UserError
from distgrow.storage import files
from distgrow.storage.files import Location
from distgrow.storage.migrations.prepared import prepared_manifest

_MANIFEST = "prepared.json"
_TABLES = ("events", "users", "items")
_RARE_PREFIX = "rare-"
FILES = (
    _MANIFEST,
    *(f"{name}.arrow" for name in _TABLES),
    *(f"{_RARE_PREFIX}{name}.arrow" for name in _TABLES),
)


class TableColumn(TypedDict):
    """How a column of the item table becomes tokens. Runs that continue from one another share it."""

    kind: str
    slot: int
    separator: str  # between a list's values, if it is one that may also occur within a value
    edges: list[float]  # between the bins of numbers


class TableNotes(TypedDict):
    """A record of how an item table was read."""

    items: int
    in_log: int  # how many of those have events
    missing: int  # the items that have events and no row
    columns: dict[str, TableColumn]
    ignored: dict[str, str]  # the other columns, each with the reason


class PreparedNotes(TypedDict):
    """A record of how a log was read and filtered. It is stored in `prepared.json`."""

    read: dict[str, int] | None  # events, users and items before any filter; None means as they are stored
    columns: dict[str, list[str]]  # by role: its column's names in the log's files
    names: list[str]  # of all the log's columns
    separator: str | None
    time_format: str | None  # as given, inherited or found
    dates: str | None  # `day-first` or `month-first`, if the dates were read so
    blank: dict[str, int]  # by role: the rows that have no id
    dropped: dict[str, int]  # by reason: the rows that gave no event
    problem: str  # what is wrong with the first malformed line
    duplicates: int | None  # how many were dropped; None if they were not looked for
    filters: dict[str, Any]  # the fields of `Filters` that were set
    unknown_filters: list[list[str]]  # for each filter that was applied with an unknown value, its fields
    filtered: dict[str, int]  # by reason: the events that filters took out
    vectors: list[int] | None  # how many items were given a vector, and how many of those have no event
    table: TableNotes | None
    types: list[str]  # the names of the event types, sorted; of very many, only some
    ties: str | None  # as the user gave it
    target_types: str | None  # likewise


def empty_notes() -> PreparedNotes:
    return PreparedNotes(
        read=None,
        columns={},
        names=[],
        separator=None,
        time_format=None,
        dates=None,
        blank={},
        dropped={},
        problem="",
        duplicates=None,
        filters={},
        unknown_filters=[],
        filtered={},
        vectors=None,
        table=None,
        types=[],
        ties=None,
        target_types=None,
    )


ATTRIBUTE_SLOTS = 8  # a token's remainder by this tells which column of the item table it is from


class Attributes(NamedTuple):
    """The item table as tokens. Item i has `tokens[offsets[i]:offsets[i + 1]]`."""

    offsets: np.ndarray  # [items + 1] int64
    tokens: np.ndarray  # uint32 hashes of a column and a value
    weights: np.ndarray  # float32, larger for rarer tokens


@dataclass(frozen=True)
class Prepared:
    """A log with encoded ids, as three tables. A user's or an item's code is its row in its table.

    `events` is sorted by user and time, and so needs no column of users. Its columns are:

        item    the item's code
        time    if the log has times
        type    if it has event types: their codes
        part    in a given split: 0 for training, 1 for validation, 2 for the test
        new     in a continued run: 1 if the parent run did not have the event
        reason  until the filters have run: why the event is to go, or 0

    `users` has `id`, and `events` for their number. `items` has `id`, and `vector` if any were given. An item
    table adds these, as far as it has anything to put in them:

        in_table       whether the item has a row
        name           what a report calls it, or null
        tokens         see `Attributes`
        token_weights
        description    the weighted tokens as a vector of length one, or zero
        table.*        the text of each column that is used
    """

    events: pa.Table
    users: pa.Table
    items: pa.Table
    dropped: int = 0  # rows that gave no event
    notes: PreparedNotes = field(default_factory=empty_notes, compare=False)
    # Events that only the minimum counts keep out. Newer events may bring their users and items up to those.
    rare: Prepared | None = field(default=None, compare=False)
    # It follows from a run's settings, and is not stored.
    schema: EventSchema = field(default_factory=EventSchema)

    @property
    def has_times(self) -> bool:
        return "time" in self.events.column_names

    @cached_property
    def item(self) -> np.ndarray:
        """[events]: each event's item."""
        return self.events["item"].to_numpy()

    @cached_property
    def time(self) -> pa.Array:
        """[events]: each event's time, if the data `has_times`."""
        return _contiguous(self.events["time"])

    @cached_property
    def ticks(self) -> np.ndarray:
        """[events]: the times as numbers in their own unit, without a copy."""
        if pa.types.is_temporal(self.time.type):
            return self.time.view(pa.int32() if self.time.type.bit_width == 32 else pa.int64()).to_numpy()
        if pa.types.is_decimal(self.time.type):
            return self.time.cast(pa.float64()).to_numpy()
        return self.time.to_numpy()

    @cached_property
    def type(self) -> np.ndarray | None:
        """[events]: the code of each event's type. None if the log has no types."""
        if "type" not in self.events.column_names:
            return None
        return self.events["type"].to_numpy()

    @cached_property
    def offsets(self) -> np.ndarray:
        """[users + 1]: user u's events are `item[offsets[u]:offsets[u + 1]]`."""
        return offsets_of(self.users["events"].to_numpy())

    @cached_property
    def user_ids(self) -> pa.Array:
        return _contiguous(self.users["id"])

    @cached_property
    def item_ids(self) -> pa.Array:
        return _contiguous(self.items["id"])

    @cached_property
    def vectors(self) -> np.ndarray | None:
        """[items, width] in fp16, of length one, or zero for an item that has none."""
        if "vector" not in self.items.column_names:
            return None
        return _contiguous(self.items["vector"]).flatten().to_numpy().reshape(len(self.items), -1)

    @cached_property
    def content(self) -> np.ndarray | None:
        """What describes each item, in the form of `vectors`: those, or else the item table's."""
        if self.vectors is not None or "description" not in self.items.column_names:
            return self.vectors
        return _contiguous(self.items["description"]).flatten().to_numpy().reshape(len(self.items), -1)

    @cached_property
    def attributes(self) -> Attributes | None:
        """The item table's tokens, if there is one."""
        if "tokens" not in self.items.column_names:
            return None
        tokens = _contiguous(self.items["tokens"])
        weights = _contiguous(self.items["token_weights"])
        return Attributes(tokens.offsets.to_numpy(), tokens.values.to_numpy(), weights.values.to_numpy())

    @cached_property
    def is_described(self) -> np.ndarray:
        """[items]: which of them have a vector or a row in the item table, and so exist without any event."""
        described = np.zeros(len(self.items), bool)
        if "in_table" in self.items.column_names:
            described |= self.items["in_table"].to_numpy()
        if self.vectors is not None:
            described |= self.vectors.any(1)
        return described

    @cached_property
    def new(self) -> np.ndarray | None:
        """[events]: which of them the parent run did not have. None if there is no parent."""
        if "new" not in self.events.column_names:
            return None
        return self.events["new"].to_numpy().view(bool)

    @cached_property
    def tied_events(self) -> int:
        """How many events share their time with another of their user's."""
        if not self.has_times:
            return 0
        count = 0
        for users in runs_within(np.diff(self.offsets), CHUNK_SIZE):
            offsets = self.offsets[users.start : users.stop + 1]
            ticks = self.ticks[offsets[0] : offsets[-1]]
            equals_previous = np.concatenate([[False], ticks[1:] == ticks[:-1], [False]])
            equals_previous[offsets - offsets[0]] = False
            count += int(np.count_nonzero(equals_previous[1:] | equals_previous[:-1]))
        return count

    def histories(self, start: np.ndarray, stop: np.ndarray) -> Histories:
        """Ranges of the events, as the model reads them."""
        time = self.ticks if self.has_times else None
        return Histories(self.item, start, stop, time=time, type=self.type, schema=self.schema)

    def targets_among(self, events: np.ndarray) -> np.ndarray:
        """Those of these events that have a type to predict."""
        return events if self.type is None else events[self.schema.is_target(self.type[events])]

    def whole_histories(self) -> Histories:
        """All of each user's events."""
        return self.histories(self.offsets[:-1], self.offsets[1:])

    def counts(self) -> dict[str, int]:
        """How many events, users and items there are."""
        return {name: len(table) for name, table in self._tables().items()}

    def counts_as_read(self) -> dict[str, int]:
        """The `counts` before any filter, and with duplicates."""
        return self.notes["read"] or self.counts()

    def summary(self) -> dict[str, Any]:
        """What `prepare --json` prints."""
        summary: dict[str, Any] = {
            **self.counts_as_read(),
            "dropped_rows": self.dropped,
            "order": "time" if self.has_times else "file",
            "kept": self.counts(),
            "dropped": self.notes["dropped"],
            "duplicates": self.notes["duplicates"],
            "tied_events": self.tied_events,
            "columns": self.notes["columns"],
            "types": self.notes["types"],
        }
        table = self.notes["table"]
        if table is not None:
            kinds = {name: column["kind"] for name, column in table["columns"].items()}
            summary["item_table"] = {**table, "columns": kinds}
        if self.notes["filtered"]:
            summary["filtered"] = self.notes["filtered"]
        return summary

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the events, ids, vectors and item table. Runs store it, so it must never be redefined."""
        digest = hashlib.sha256(self.offsets.data)
        for name in sorted(self.events.column_names):
            for chunk in self.events[name].chunks:
                digest.update(value_bytes(chunk))
        hash_texts(digest, self.user_ids)
        hash_texts(digest, self.item_ids)
        if self.vectors is not None:
            digest.update(self.vectors.data)
        if "in_table" in self.items.column_names:
            digest.update(self.items["in_table"].to_numpy().data)
        if "name" in self.items.column_names:
            hash_texts(digest, self.items["name"])
        if self.attributes is not None:  # the weights and the descriptions follow from the tokens
            digest.update(self.attributes.offsets.data)
            digest.update(self.attributes.tokens.data)
        return digest.hexdigest()

    def save(self, folder: Location) -> None:
        """The folder appears whole or not at all."""
        with files.atomic(folder) as draft:
            draft.mkdir()
            self._write_tables(draft, prefix="")
            if self.rare is not None:
                self.rare._write_tables(draft, _RARE_PREFIX)
            manifest = self.summary() | {"notes": self.notes, "rare": self.rare is not None}
            files.write_json(draft / _MANIFEST, manifest)

    def _tables(self) -> dict[str, pa.Table]:
        return {"events": self.events, "users": self.users, "items": self.items}

    def _write_tables(self, folder: Path, prefix: str) -> None:
        for name, table in self._tables().items():
            write_table(table, folder / f"{prefix}{name}.arrow")


def is_prepared(folder: Location) -> bool:
    try:
        return (folder / _MANIFEST).is_file()
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error}") from error


def load(folder: Location, private: bool = False) -> Prepared:
    """Map prepared data. With `private` it maps copies, in which no later change to the files shows."""

    def read_tables(prefix: str) -> dict[str, pa.Table]:
        return {name: read_table(folder / f"{prefix}{name}.arrow", private) for name in _TABLES}

    manifest = prepared_manifest(folder / _MANIFEST)
    rare = Prepared(**read_tables(_RARE_PREFIX)) if manifest["rare"] else None
    return Prepared(**read_tables(""), dropped=manifest["dropped_rows"], notes=manifest["notes"], rare=rare)


def write_table(table: pa.Table, path: Path) -> None:
    """An Arrow file of one batch, so that each column maps as one array."""
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table.combine_chunks())


def read_table(location: Location, private: bool = False) -> pa.Table:
    """Map an Arrow file. `private` is as for `load`."""
    try:
        with files.fetched(location, private) as path:
            return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    except (OSError, pa.ArrowInvalid) as error:
        raise Damaged(f"{location} is missing or damaged ({error}).") from error


def hash_texts(digest: hashlib._Hash, values: pa.Array | pa.ChunkedArray) -> None:
    """Add the values to a hash as text, with a zero byte between neighbours."""
    for span in chunk_slices(len(values)):
        texts = _contiguous(pa.chunked_array(values[span].cast(pa.large_string()).fill_null("")))
        as_one_list = pa.LargeListArray.from_arrays([0, len(texts)], texts)
        if span.start > 0:
            digest.update(b"\0")
        digest.update(pc.binary_join(as_one_list, pa.scalar("\0", texts.type))[0].as_buffer())


def _contiguous(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:  # `combine_chunks` would copy it
        return column.chunk(0)
    return column.combine_chunks()
