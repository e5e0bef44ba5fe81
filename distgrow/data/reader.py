"""Read some columns of a log, a chunk at a time: files, folders, globs, URIs, tables and data frames."""

import glob
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.json
import pyarrow.parquet

from distgrow import files
from distgrow.data import columns, ids
from distgrow.data.arrays import runs_within, stretches
from distgrow.data.text import read_text
from distgrow.errors import UserError
from distgrow.remote import Remote

# A path or URI, an Arrow table, a pandas or Polars frame, or a list of those.
Log = Any
CHUNK = 1 << 22  # rows
_JSON_BYTES = 64 << 20


@dataclass(frozen=True)
class Source:
    """What one task reads: a table, a text file, or some row groups of a Parquet file."""

    name: str
    table: Any = None
    location: files.Location | None = None
    groups: range | None = None

    @property
    def opened(self) -> tuple[pyarrow.fs.FileSystem, str]:
        if isinstance(self.location, Remote):
            return self.location.filesystem, self.location.key
        return pyarrow.fs.LocalFileSystem(), str(self.location)


def parts(log: Log) -> list[Any]:
    return list(log) if isinstance(log, list | tuple) else [log]


def is_named(log: Log) -> bool:
    return isinstance(log, str | os.PathLike | Remote)


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {name}: {error}") from error


def sources(log: Log) -> list[Source]:
    if not parts(log):
        raise UserError("No log was given.")
    found = []
    for part in parts(log):
        if not is_named(part):
            found.append(Source("the table", table=part))
            continue
        with _reading(location := files.locate(part)):
            found += [piece for file in _files(location) for piece in _pieces(Source(str(file), None, file))]
    return [replace(s, location=s.location.absolute()) if isinstance(s.location, Path) else s for s in found]


def _pieces(source: Source) -> list[Source]:
    filesystem, path = source.opened
    with filesystem.open_input_file(path) as file:
        if file.read(4) != b"PAR1":
            return [source]
        about = pyarrow.parquet.read_metadata(file)
    sizes = np.array([about.row_group(number).num_rows for number in range(about.num_row_groups)], int)
    return [replace(source, groups=range(len(sizes))[run]) for run in runs_within(sizes, CHUNK) or [slice(0)]]


def chunks(source: Source, wanted: columns.Wanted) -> Iterator[pa.Table]:
    """At least one table, with a column for each role that the source has."""
    if source.location is None:
        table = _from_memory(source.table, wanted)
        yield from [table[rows] for rows in stretches(len(table), CHUNK)] or [table]
        return
    filesystem, path = source.opened
    with _reading(source.name):
        if source.groups is not None:
            yield from _from_parquet(filesystem.open_input_file(path), source, wanted)
            return
        with filesystem.open_input_stream(path) as stream:
            json = stream.read(8).lstrip(b"\xef\xbb\xbf").startswith(b'{"')
        if json or {".json", ".jsonl", ".ndjson"} & set(PurePosixPath(path).suffixes):
            yield from _from_json(filesystem.open_input_stream(path), source, wanted)
        else:
            yield from _gathered(read_text(lambda: filesystem.open_input_stream(path), wanted, source.name))


def _gathered(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    for table in tables:
        if sum(map(len, held)) >= CHUNK:
            yield pa.concat_tables(held)
            held = []
        held.append(table)
    yield pa.concat_tables(held)


def read(log: Log, wanted: columns.Wanted) -> pa.Table:
    """One table in memory, in file order. Where files differ in a column's type, it is untyped."""
    tables = [table for source in sources(log) for table in chunks(source, wanted)]
    if len({tuple(table.column_names) for table in tables}) > 1:
        raise UserError("The files do not all have the same columns.")
    tables, whole = [table for table in tables if len(table)] or tables[:1], {}
    for role in tables[0].column_names:
        mixed = len({table[role].type for table in tables}) > 1
        each = [ids.untyped(table[role]) if mixed else table[role] for table in tables]
        whole[role] = pa.chunked_array([chunk for column in each for chunk in column.chunks], each[0].type)
    return pa.table(whole)


def read_ids(source: Log, role: str, column: str | None) -> pa.ChunkedArray:
    """The ids in a table's `role` column, or in its only column, which needs no header."""
    return read(source, {role: column})[role]


def _from_memory(frame: Any, wanted: columns.Wanted, source: str = "the table") -> pa.Table:
    if not hasattr(frame, "columns"):
        raise UserError(f"A log is a path, an Arrow table or a data frame, not {type(frame).__name__}.")
    names = list(getattr(frame, "column_names", frame.columns))
    places = columns.choose([str(name) for name in names], wanted, source)
    try:
        return pa.table({role: frame[names[place]] for role, place in places.items()})
    except pa.ArrowException as error:
        raise UserError(f"A column of the table mixes types: {error}") from error


def _from_parquet(file: pa.NativeFile, source: Source, wanted: columns.Wanted) -> Iterator[pa.Table]:
    with file:
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=4 << 20, pre_buffer=False)
        names = parquet.schema_arrow.names
        places = columns.choose(names, wanted, source.name)
        chosen = [names[place] for place in places.values()]
        if not source.groups:
            yield parquet.schema_arrow.empty_table().select(chosen).rename_columns(list(places))
            return
        for batch in parquet.iter_batches(CHUNK, source.groups, chosen):
            yield pa.table(batch).select(chosen).rename_columns(list(places))


def _from_json(stream: pa.NativeFile, source: Source, wanted: columns.Wanted) -> Iterator[pa.Table]:
    with io.BufferedReader(stream) as lines:
        if not lines.peek(1):
            raise UserError(f"{source.name} is empty.")
        while block := lines.read(_JSON_BYTES) + lines.readline():
            if not block.isspace():
                yield _from_memory(pyarrow.json.read_json(pa.BufferReader(block)), wanted, source.name)


def _files(location: files.Location) -> list[files.Location]:
    if isinstance(location, Remote):
        roots: list[files.Location] = [location]
    elif location.exists():
        roots = [location]
    else:
        roots = [Path(match) for match in sorted(glob.glob(str(location), recursive=True))]
    found = [file for root in roots for file in _inside(root)]
    if not found:
        raise UserError(f"No file was found at {location}.")
    return list(dict.fromkeys(found))


def _inside(root: files.Location) -> list[files.Location]:
    """Spark and others leave `_SUCCESS` and `.crc` files beside the data."""
    if not root.is_dir():
        return [root] if root.is_file() else []
    filesystem, folder = Source("", None, root).opened
    entries = filesystem.get_file_info(pyarrow.fs.FileSelector(folder, recursive=True))
    names = sorted(str(PurePosixPath(entry.path).relative_to(folder)) for entry in entries if entry.is_file)
    return [root / name for name in names if not any(part[0] in "._" for part in name.split("/"))]
