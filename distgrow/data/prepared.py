"""Prepared data: each event once, in order by user and time, as memory-mapped Arrow files."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow import files
from distgrow.data import ids, reader
from distgrow.data.arrays import offsets_of, stable_order
from distgrow.data.columns import Wanted
from distgrow.errors import UserError

_MANIFEST = "prepared.json"
_TABLES = ("events", "users", "items")


@dataclass(frozen=True)
class Prepared:
    events: (
        pa.Table
    )  # item (its row in `items`); time, if the log has one; part (0, 1, 2), if a split is given
    users: pa.Table  # id, events (how many)
    items: pa.Table  # id
    dropped: int = 0  # rows that had no user or no item

    @cached_property
    def item(self) -> np.ndarray:
        return self.events["item"].to_numpy()

    @cached_property
    def offsets(self) -> np.ndarray:
        """User u's events are `item[offsets[u]:offsets[u + 1]]`."""
        return offsets_of(self.users["events"].to_numpy())

    @cached_property
    def user_ids(self) -> pa.Array:
        return self.users["id"].combine_chunks()

    @cached_property
    def item_ids(self) -> pa.Array:
        return self.items["id"].combine_chunks()

    def summary(self) -> dict[str, Any]:
        counts = {name: len(getattr(self, name)) for name in _TABLES}
        order = "time" if "time" in self.events.column_names else "file"
        return {**counts, "dropped_rows": self.dropped, "order": order}

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.offsets.data)
        for name in sorted(self.events.column_names):
            for chunk in self.events[name].chunks:
                width = chunk.type.byte_width
                digest.update(chunk.buffers()[1].slice(chunk.offset * width, len(chunk) * width))
        for names in (self.user_ids, self.item_ids):
            text = names.cast(pa.large_string())
            whole = pa.LargeListArray.from_arrays([0, len(text)], text)
            digest.update(pc.binary_join(whole, pa.scalar("\0", text.type))[0].as_buffer())
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic(folder) as draft:
            draft.mkdir()
            for name in _TABLES:
                table = getattr(self, name).combine_chunks()
                with pa.ipc.new_file(str(draft / f"{name}.arrow"), table.schema) as writer:
                    writer.write_table(table)
            files.write_json(draft / _MANIFEST, self.summary())


def is_prepared(log: reader.Log) -> bool:
    return isinstance(log, str | os.PathLike) and (Path(log) / _MANIFEST).is_file()


def load(folder: Path) -> Prepared:
    manifest = files.read_json(folder / _MANIFEST)
    try:
        tables = {n: pa.ipc.open_file(pa.memory_map(str(folder / f"{n}.arrow"))).read_all() for n in _TABLES}
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"The prepared data in {folder} is damaged: {error}") from error
    return Prepared(**tables, dropped=manifest["dropped_rows"])


def prepare(log: reader.Log, wanted: Wanted, valid: reader.Log = None, test: reader.Log = None) -> Prepared:
    """Read a log, or open prepared data. The events of `valid` and `test` follow each user's others."""
    if (valid is None) != (test is None):
        raise UserError("Give --valid and --test together.")
    if folders := [part for part in reader.parts(log) if is_prepared(part)]:
        if len(reader.parts(log)) > 1 or valid is not None:
            raise UserError(f"{folders[0]} is prepared data, which cannot be joined with other files.")
        return load(Path(folders[0]))
    if valid is None:
        return _from_table(reader.read(log, wanted))
    tables = [reader.read(source, wanted) for source in (log, valid, test)]
    marked = [t.append_column("part", pa.array(np.full(len(t), n, np.int8))) for n, t in enumerate(tables)]
    return _from_table(reader.concatenate(marked))


def _from_table(table: pa.Table) -> Prepared:
    rows = len(table)
    if not rows:
        raise UserError("The log has no events.")
    (user, user_ids), (item, item_ids) = (ids.encode(table[role], role) for role in ("user", "item"))
    table = table.drop_columns(["user", "item"]).append_column("item", pa.array(item))
    if user.min() < 0 or item.min() < 0:
        whole = (user >= 0) & (item >= 0)
        if not whole.any():
            raise UserError("The log has no events: every row lacks a user or an item.")
        (user, user_ids), (item, item_ids) = _in_use(user[whole], user_ids), _in_use(item[whole], item_ids)
        table = table.filter(whole).drop_columns("item").append_column("item", pa.array(item))
    if "time" in table.column_names and (blank := table["time"].null_count):
        who = user_ids[user[pc.index(pc.is_null(table["time"]), True).as_py()]]
        raise UserError(f"{blank:,} events have no time; the first is of user {who}. Fill or remove them.")
    users = pa.table({"id": user_ids, "events": np.bincount(user, minlength=len(user_ids))})
    return Prepared(_by_user(table, user), users, pa.table({"id": item_ids}), rows - len(table))


def _in_use(codes: np.ndarray, known: pa.Array) -> tuple[np.ndarray, pa.Array]:
    used = np.bincount(codes, minlength=len(known)) > 0
    return (np.cumsum(used, dtype=np.int32) - 1)[codes], known.filter(used)


def _by_user(table: pa.Table, user: np.ndarray) -> pa.Table:
    """Sort stably by user, part and time."""
    order = stable_order(user)
    grouped = table.take(order)
    if "time" not in table.column_names:
        return grouped
    time, user = grouped["time"], user[order]
    backwards = np.flatnonzero(pc.less(time[1:], time[:-1]).to_numpy())
    if (user[backwards] != user[backwards + 1]).all():  # most logs are written as things happen
        return grouped
    keys = [(key, "ascending") for key in ("part", "time") if key in table.column_names]
    by_time = pc.sort_indices(grouped, keys).to_numpy()
    return grouped.take(by_time[stable_order(user[by_time])])
