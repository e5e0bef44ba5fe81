"""Find what a log consists of. Files, folders, globs, URIs and tables become sources, each for one task."""

import glob
import lzma
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet

from distgrow.data.arrays import runs_within
from distgrow.errors import UserError
from distgrow.storage import files
from distgrow.storage.files import Location

# An Arrow table, or a pandas or Polars frame. Neither of those is a dependency, so it has no type.
Frame = Any
# A path or URI, a `Frame`, or a list of those.
Log = Any

CHUNK_ROWS = 1 << 21
# The first bytes of a file.
PARQUET_MAGIC = b"PAR1"
ARROW_FILE_MAGIC = b"ARROW1"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
_ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_READ_ERRORS = (
    OSError,
    EOFError,
    UnicodeError,
    RecursionError,
    pa.ArrowException,
    lzma.LZMAError,
    zipfile.BadZipFile,
)
_DELTA_LOG = "_delta_log"
# The files of these table formats include rows that were deleted, or never committed. Each is known by its
# metadata: by a regular expression among the names below a folder, and by a glob in the folders above a file.
_TABLE_PATTERNS = {
    "Delta": rf"{_DELTA_LOG}/",
    "Iceberg": r"metadata/[^/]*\.metadata\.json",
    "Hudi": r"\.hoodie/",
    "Paimon": r"snapshot/snapshot-\d",
    "Lance": r"_versions/[^/]*\.manifest",
}
_TABLE_GLOBS = {"Delta": _DELTA_LOG, "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}


@dataclass(frozen=True)
class Source:
    """What one task reads: a table in memory, a file, some row groups of a Parquet file, or a Delta table."""

    name: str  # for messages
    frame: Frame = None
    location: Location | None = None
    row_groups: range | None = None  # if it is Parquet
    is_delta: bool = False

    def open(self) -> pa.NativeFile:
        assert self.location is not None
        filesystem, path = files.filesystem_of(self.location)
        return filesystem.open_input_file(path)

    def first_bytes(self) -> bytes:
        with self.open() as file:
            return bytes(file.read(8))

    def open_decompressed(self) -> pa.NativeFile:
        """The file's content, decompressed as its name's ending says."""
        ending = PurePosixPath(self.name).suffix.lower()
        if ending == ".xz":
            return pa.PythonFile(lzma.open(self.open()), "r")
        if ending != ".zip":
            return pa.input_stream(self.open(), _ARROW_CODECS.get(ending))
        archive = zipfile.ZipFile(self.open())
        members = [name for name in archive.namelist() if is_visible(name) and not name.endswith("/")]
        if len(members) != 1:
            raise UserError(f"{self.name} holds {len(members)} files. Unpack it, and give the log itself.")
        return pa.PythonFile(archive.open(members[0]), "r")


def parts(log: Log) -> list[Log]:
    """The paths, URIs and frames that a log was given as."""
    return list(log) if isinstance(log, list | tuple) else [log]


def is_named(part: Log) -> bool:
    """Whether a part of a log is a path or a URI, and not a frame."""
    return files.is_path_or_uri(part)


def roots(location: Location) -> list[Location]:
    """The files and folders that a named part of a log stands for."""
    return files.expand_glob(location)


def is_visible(name: str) -> bool:
    """Whether a file in a folder is data. Spark and others leave `_SUCCESS` and `.crc` files there too."""
    return not any(part.startswith((".", "_")) and "=" not in part for part in name.split("/"))


@contextmanager
def reading(name: str | Location) -> Iterator[None]:
    """Report a failure to read or decompress as the user's mistake."""
    try:
        yield
    except _READ_ERRORS as error:
        raise UserError(f"Cannot read {name}: {str(error)[:500]}") from error


def find(log: Log) -> list[Source]:
    """A log's sources, in its order."""
    if not parts(log):
        raise UserError("No log was given.")
    found = []
    for part in parts(log):
        if is_named(part):
            location = files.locate(part)
            with reading(location):
                found += _sources_at(location)
        else:
            found.append(Source("the table", frame=part))
    return found


def _sources_at(location: Location) -> list[Source]:
    found: list[Source] = []
    for root in roots(location):
        if (root / _DELTA_LOG).is_dir():
            found.append(Source(str(root), location=files.absolute(root), is_delta=True))
            continue
        for file in _files_at(root):
            found += _split_if_parquet(Source(str(file), location=files.absolute(file)))
    _refuse_files_of_tables(found)
    if not found:
        raise UserError(f"No file was found at {location}.")
    return list(dict.fromkeys(found))  # a glob may match a folder and its files


def _files_at(root: Location) -> list[Location]:
    if not root.is_dir():
        return [root] if root.is_file() else []
    filesystem, folder = files.filesystem_of(root)
    entries = filesystem.get_file_info(pyarrow.fs.FileSelector(folder, recursive=True))
    names = sorted(str(PurePosixPath(entry.path).relative_to(folder)) for entry in entries if entry.is_file)
    listing = "\n".join(names)
    for table_format, pattern in _TABLE_PATTERNS.items():
        match = re.search(rf"^(?P<folder>.*/)?{pattern}", listing, re.MULTILINE)
        if match:
            raise _table_error(root / match["folder"] if match["folder"] else root, table_format)
    return [root / name for name in names if is_visible(name)]


def _refuse_files_of_tables(found: list[Source]) -> None:
    """A glob, or a partition's folder, finds a table's files without its own list of the valid ones."""
    folders: set[Path] = set()
    for source in found:
        if source.row_groups is not None and isinstance(source.location, Path):
            folders.update(source.location.parents)
    for folder in folders:
        for table_format, pattern in _TABLE_GLOBS.items():
            if glob.glob(pattern, root_dir=folder):
                raise _table_error(folder, table_format)


def _table_error(folder: Location, table_format: str) -> UserError:
    if table_format == "Delta":
        advice = "Give that folder itself"
    else:
        advice = "That format is not read: export it to Parquet"
    return UserError(
        f"{folder} is a table in the {table_format} format, whose files may hold deleted rows. {advice}."
    )


def _split_if_parquet(source: Source) -> list[Source]:
    """A Parquet file gives a source for about every `CHUNK_ROWS` rows."""
    with source.open() as file:
        if file.read(len(PARQUET_MAGIC)) != PARQUET_MAGIC:
            return [source]
        metadata = pyarrow.parquet.read_metadata(file)
    row_groups = range(metadata.num_row_groups)
    if not row_groups:
        return [replace(source, row_groups=row_groups)]
    sizes = np.array([metadata.row_group(number).num_rows for number in row_groups])
    return [replace(source, row_groups=row_groups[chunk]) for chunk in runs_within(sizes, CHUNK_ROWS)]


def row_chunks(rows: int) -> list[slice]:
    """Slices of `CHUNK_ROWS` rows. A table without rows gives one too, so that its columns are seen."""
    return [slice(start, start + CHUNK_ROWS) for start in range(0, max(1, rows), CHUNK_ROWS)]
