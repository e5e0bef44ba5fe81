"""Read some columns of a log, a chunk at a time: files, folders, globs, URIs, tables and data frames."""

import glob
import io
import lzma
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import pyarrow.parquet

from distgrow import files
from distgrow.data import columns, ids, json_lines
from distgrow.data.arrays import runs_within, stretches
from distgrow.data.text import LONGEST_LINE, TOO_LONG, read_text
from distgrow.errors import UserError
from distgrow.remote import Remote

# A path or URI, an Arrow table, a pandas or Polars frame, or a list of those.
Log = Any
CHUNK = 1 << 21  # rows
_JSON_BYTES = 64 << 20
_PACKINGS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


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
    except (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile) as error:
        long = f"a line is longer than {LONGEST_LINE >> 20} MiB, or a quote is left open"
        raise UserError(
            f"Cannot read {name}: {long if TOO_LONG in str(error) else str(error)[:500]}"
        ) from error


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
        with _stream(source) as stream:
            json = stream.read(8).lstrip(b"\xef\xbb\xbf").startswith(b'{"')
        if json or {".json", ".jsonl", ".ndjson"} & set(PurePosixPath(path.lower()).suffixes):
            yield from _from_json(_stream(source), source, wanted)
        else:
            yield from _gathered(read_text(lambda: _stream(source), wanted, source.name))


def _stream(source: Source) -> pa.NativeFile:
    """A file's bytes, unpacked as its ending says."""
    filesystem, path = source.opened
    ending = PurePosixPath(path).suffix.lower()
    if ending == ".xz":
        return pa.PythonFile(lzma.open(filesystem.open_input_file(path)), "r")
    if ending != ".zip":
        return filesystem.open_input_stream(path, _PACKINGS.get(ending))
    archive = zipfile.ZipFile(filesystem.open_input_file(path))
    inside = [name for name in archive.namelist() if _visible(name) and not name.endswith("/")]
    if len(inside) != 1:
        raise UserError(f"{source.name} holds {len(inside)} files. Unpack it, and give the log itself.")
    return pa.PythonFile(archive.open(inside[0]), "r")


def _gathered(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    for table in tables:
        if sum(map(len, held)) >= CHUNK:
            yield pa.concat_tables(held)
            held = [held[0][:0]]  # which has the metadata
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


def without_blank_rows(table: pa.Table) -> pa.Table:
    """Spreadsheets save an empty row as its separators."""
    blank = np.ones(len(table), bool)
    for column in table.columns:
        if not blank.any():
            return table
        text = column.type in (ids.UNTYPED, pa.string())
        blank &= (
            pc.equal(pc.binary_length(column), 0).fill_null(True) if text else column.is_null()
        ).to_numpy()
    return table.filter(~blank)


def read_ids(source: Log, role: str, column: str | None) -> pa.ChunkedArray:
    """The ids in a table's `role` column, or in its only column, which needs no header."""
    return read(source, {role: column})[role]


def _from_memory(frame: Any, wanted: columns.Wanted) -> pa.Table:
    frame = frame.collect() if hasattr(frame, "collect_schema") and hasattr(frame, "collect") else frame
    if not hasattr(frame, "columns"):
        raise UserError(f"A log is a path, an Arrow table or a data frame, not {type(frame).__name__}.")
    names = list(getattr(frame, "column_names", frame.columns))
    places = columns.choose([str(name) for name in names], wanted, "the table")
    try:
        found = {role: frame[names[place]] for role, place in places.items()}
        return pa.table(found, metadata=columns.noted([str(name) for name in names], places))
    except pa.ArrowException as error:
        raise UserError(f"A column of the table mixes types: {error}") from error


def _from_parquet(file: pa.NativeFile, source: Source, wanted: columns.Wanted) -> Iterator[pa.Table]:
    """Folders named `key=value` on its path are columns too, as Hive and Spark write them."""
    with file:
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=4 << 20, pre_buffer=False)
        own, folders = parquet.schema_arrow.names, re.findall(r"([^/=]+)=([^/]*)(?=/)", source.name)
        keys = {
            key: unquote(value).replace(_HIVE_NULL, "").encode() for key, value in folders if key not in own
        }
        # A column of the file itself wins over a folder's name.
        extra = [
            key
            for key in keys
            if not any(columns.matches([key], r, c) and columns.matches(own, r, c) for r, c in wanted.items())
        ]
        names = own + ([] if columns.REST in wanted or len(own) == len(wanted) == 1 else extra)
        places = columns.choose(names, wanted, source.name)
        stored = [names[place] for place in places.values() if place < len(own)]
        empty = parquet.schema_arrow.empty_table()
        for batch in parquet.iter_batches(CHUNK, source.groups, stored) if source.groups else [empty]:
            found = {
                role: batch[names[at]]
                if at < len(own)
                else pa.repeat(pa.scalar(keys[names[at]], ids.UNTYPED), len(batch))
                for role, at in places.items()
            }
            yield pa.table(found, metadata=columns.noted(names, places))


def _from_json(stream: pa.NativeFile, source: Source, wanted: columns.Wanted) -> Iterator[pa.Table]:
    """Only the wanted fields are parsed, so the others may be anything."""
    with io.BufferedReader(stream) as lines:
        if not lines.peek(1).strip():
            raise UserError(f"{source.name} is empty.")
        places: dict[str, int] = {}
        while block := lines.read(_JSON_BYTES):
            if len(rest := lines.readline(LONGEST_LINE)) == LONGEST_LINE:
                raise pa.ArrowInvalid(TOO_LONG)
            if (block := block + rest).isspace():
                continue
            if not places:
                names = json_lines.fields(block, source.name)
                places = columns.choose(names, wanted, source.name)
            table = json_lines.parse(block, {role: names[place] for role, place in places.items()})
            yield table.replace_schema_metadata(columns.noted(names, places))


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
    if not root.is_dir():
        return [root] if root.is_file() else []
    filesystem, folder = Source("", None, root).opened
    entries = filesystem.get_file_info(pyarrow.fs.FileSelector(folder, recursive=True))
    names = sorted(str(PurePosixPath(entry.path).relative_to(folder)) for entry in entries if entry.is_file)
    return [root / name for name in names if _visible(name)]


def _visible(name: str) -> bool:
    """Spark and others leave `_SUCCESS` and `.crc` files beside the data."""
    return not any(part.startswith((".", "_")) and "=" not in part for part in name.split("/"))
