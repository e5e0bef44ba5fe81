"""Read the user, item and time columns of a log: files, folders, globs, URIs, tables and data frames."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.fs
import pyarrow.json
import pyarrow.parquet

from distgrow.data import columns, ids, times
from distgrow.data.text import read_text
from distgrow.errors import UserError

# A path or URI, an Arrow table, a pandas or Polars frame, or a list of those.
Log = Any


def read(log: Log, wanted: columns.Wanted) -> pa.Table:
    """One table with a column for each role that the log has, in file order."""
    return concatenate([_with_times(table) for part in parts(log) for table in _tables(part, wanted)])


def read_ids(source: Log, role: str, column: str | None) -> pa.ChunkedArray:
    """The ids in a table's `role` column, or in its only column, which needs no header."""
    return read(source, {role: column})[role]


def parts(log: Log) -> list[Any]:
    return list(log) if isinstance(log, list | tuple) else [log]


def concatenate(tables: list[pa.Table]) -> pa.Table:
    if not tables:
        raise UserError("No log was given.")
    if len({tuple(table.column_names) for table in tables}) > 1:
        raise UserError("Some of the log's files have a time column and some have none.")
    tables = [table for table in tables if len(table)] or tables[:1]
    for place, role in enumerate(tables[0].column_names):
        if role in ("user", "item") and len({table[role].type for table in tables}) > 1:
            texts = [table[role].cast(pa.large_string()).cast(ids.UNTYPED) for table in tables]
            tables = [table.set_column(place, role, text) for table, text in zip(tables, texts, strict=True)]
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise UserError(f"The log's files write their times in different ways: {error}") from error


def _with_times(table: pa.Table) -> pa.Table:
    if "time" not in table.column_names:
        return table
    return table.set_column(table.column_names.index("time"), "time", times.parse(table["time"]))


def _tables(part: Any, wanted: columns.Wanted) -> Iterator[pa.Table]:
    if not isinstance(part, str | os.PathLike):
        yield _from_memory(part, wanted)
        return
    try:
        for filesystem, path in _files(os.fspath(part)):
            yield _from_file(filesystem, path, wanted)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {part}: {error}") from error


def _from_memory(frame: Any, wanted: columns.Wanted, source: str = "the table") -> pa.Table:
    if not hasattr(frame, "columns"):
        raise UserError(f"A log is a path, an Arrow table or a data frame, not {type(frame).__name__}.")
    names = list(getattr(frame, "column_names", frame.columns))
    places = columns.choose([str(name) for name in names], wanted, source)
    try:
        return pa.table({role: frame[names[place]] for role, place in places.items()})
    except pa.ArrowException as error:
        raise UserError(f"A column of the table mixes types: {error}") from error


def _from_file(filesystem: pyarrow.fs.FileSystem, path: str, wanted: columns.Wanted) -> pa.Table:
    with filesystem.open_input_file(path) as file:
        if (magic := file.read(4)) != b"PAR1":
            if magic.startswith(b'{"') or {".json", ".jsonl", ".ndjson"} & set(PurePosixPath(path).suffixes):
                with filesystem.open_input_stream(path) as stream:
                    return _from_memory(pyarrow.json.read_json(stream), wanted, path)
            return read_text(lambda: filesystem.open_input_stream(path), wanted, path)
        parquet = pyarrow.parquet.ParquetFile(file)
        names = parquet.schema_arrow.names
        places = columns.choose(names, wanted, path)
        return parquet.read([names[place] for place in places.values()]).rename_columns(list(places))


def _files(location: str) -> list[tuple[pyarrow.fs.FileSystem, str]]:
    if "://" in location:
        filesystem, root = pyarrow.fs.FileSystem.from_uri(location)
        roots = [root]
    else:
        filesystem = pyarrow.fs.LocalFileSystem()
        location = os.path.expanduser(location)
        roots = [location] if Path(location).exists() else sorted(glob.glob(location, recursive=True))
    found = []
    for root in filesystem.get_file_info(roots):
        if root.type == pyarrow.fs.FileType.Directory:
            inside = filesystem.get_file_info(pyarrow.fs.FileSelector(root.path, recursive=True))
            found += sorted(
                entry.path for entry in inside if entry.is_file and _visible(entry.path, root.path)
            )
        elif root.is_file:
            found.append(root.path)
    if not found:
        raise UserError(f"No file was found at {location}.")
    return [(filesystem, path) for path in dict.fromkeys(found)]


def _visible(path: str, folder: str) -> bool:
    """Spark and others leave `_SUCCESS` and `.crc` files beside the data."""
    return not any(name.startswith((".", "_")) for name in PurePosixPath(path).relative_to(folder).parts)
