"""Prepared data: each event once, in order by user and time, as memory-mapped Arrow files."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data.arrays import chunk_slices, offsets_of
from distgrow.data.spill import bytes_of
from distgrow.errors import Damaged, UserError
from distgrow.storage import files

_MANIFEST = "prepared.json"
_TABLES = ("events", "users", "items")
_RARE = "rare-"
FILES = (_MANIFEST, *(f"{start}{name}.arrow" for start in ("", _RARE) for name in _TABLES))


@dataclass(frozen=True)
class Prepared:
    # item (its row in `items`); time, if the log has one; part (0, 1, 2) of a given split; new, since a run
    events: pa.Table
    users: pa.Table  # id, events (how many)
    items: pa.Table  # id; vector, if any were given
    dropped: int = 0  # lines that gave no event
    notes: dict[str, Any] = field(default_factory=dict, compare=False)  # on how it was read
    # Events that only the minimum counts keep out. Newer events may bring their users and items up to those.
    rare: Prepared | None = field(default=None, compare=False)

    @cached_property
    def item(self) -> np.ndarray:
        return self.events["item"].to_numpy()

    @cached_property
    def time(self) -> pa.Array:
        return _whole(self.events["time"])

    @cached_property
    def offsets(self) -> np.ndarray:
        """User u's events are `item[offsets[u]:offsets[u + 1]]`."""
        return offsets_of(self.users["events"].to_numpy())

    @cached_property
    def user_ids(self) -> pa.Array:
        return _whole(self.users["id"])

    @cached_property
    def item_ids(self) -> pa.Array:
        return _whole(self.items["id"])

    @cached_property
    def vectors(self) -> np.ndarray | None:
        """[items, width] in fp16, of length one, or zero for an item that has none."""
        if "vector" not in self.items.column_names:
            return None
        return _whole(self.items["vector"]).flatten().to_numpy().reshape(len(self.items), -1)

    @cached_property
    def new(self) -> np.ndarray | None:
        """Which events the run that is being continued did not have."""
        return self.events["new"].to_numpy().view(bool) if "new" in self.events.column_names else None

    def counts(self) -> dict[str, int]:
        return {name: len(getattr(self, name)) for name in _TABLES}

    def summary(self) -> dict[str, Any]:
        """Its counts are as read, before any filter."""
        order = "time" if "time" in self.events.column_names else "file"
        more = {
            name: self.notes[name]
            for name in ("dropped", "duplicates", "columns", "filtered")
            if name in self.notes
        }
        return {
            **self.notes.get("read", self.counts()),
            "dropped_rows": self.dropped,
            "order": order,
            "kept": self.counts(),
            **more,
        }

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.offsets.data)
        for name in sorted(self.events.column_names):
            for chunk in self.events[name].chunks:
                digest.update(bytes_of(chunk))
        for names in (self.user_ids, self.item_ids):
            hash_texts(digest, names)
        if self.vectors is not None:
            digest.update(self.vectors.data)
        return digest.hexdigest()

    def save(self, folder: files.Location) -> None:
        with files.atomic(folder) as draft:
            draft.mkdir()
            for name in _TABLES:
                write_table(getattr(self, name), draft / f"{name}.arrow")
                if self.rare is not None:
                    write_table(getattr(self.rare, name), draft / f"{_RARE}{name}.arrow")
            manifest = self.summary() | {"notes": self.notes, "rare": self.rare is not None}
            files.write_json(draft / _MANIFEST, manifest)


def is_prepared(folder: files.Location) -> bool:
    try:
        return (folder / _MANIFEST).is_file()
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error}") from error


def load(folder: files.Location, private: bool = False) -> Prepared:
    """`private` is as for `files.fetched`."""

    def tables(start: str) -> dict[str, pa.Table]:
        return {name: read_table(folder / f"{start}{name}.arrow", private) for name in _TABLES}

    manifest = files.read_json(folder / _MANIFEST)
    rare = Prepared(**tables(_RARE)) if manifest.get("rare") else None
    return Prepared(
        **tables(""), dropped=manifest["dropped_rows"], notes=manifest.get("notes", {}), rare=rare
    )


def write_table(table: pa.Table, path: Path) -> None:
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table.combine_chunks())


def read_table(location: files.Location, private: bool = False) -> pa.Table:
    try:
        with files.fetched(location, private) as path:
            return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    except (OSError, pa.ArrowInvalid) as error:
        raise Damaged(f"{location} is missing or damaged ({error}).") from error


def hash_texts(digest: Any, values: pa.Array | pa.ChunkedArray) -> None:
    for some in chunk_slices(len(values)):
        text = _whole(pa.chunked_array(values[some].cast(pa.large_string()).fill_null("")))
        whole = pa.LargeListArray.from_arrays([0, len(text)], text)
        digest.update(b"\0" * (some.start > 0))
        digest.update(pc.binary_join(whole, pa.scalar("\0", text.type))[0].as_buffer())


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # which would copy
