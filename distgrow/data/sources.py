"""The pieces that a log is read in: files, folders, globs and URIs become sources, each for one task."""

import glob
import lzma
import os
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
from distgrow.storage.remote import Remote

# A path or URI, an Arrow table, a pandas or Polars frame, or a list of those.
Log = Any
CHUNK = 1 << 21  # rows
PARQUET = b"PAR1"
ARROW_FILE = b"ARROW1"
ARROW_STREAM = b"\xff\xff\xff\xff"
_PACKINGS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_UNREADABLE = (
    OSError,
    EOFError,
    UnicodeError,
    RecursionError,
    pa.ArrowException,
    lzma.LZMAError,
    zipfile.BadZipFile,
)
_DELTA_LOG = "_delta_log"
# The files of such a table include rows that were deleted, or never committed.
_TABLE_FORMATS = {
    "Delta": rf"{_DELTA_LOG}/",
    "Iceberg": r"metadata/[^/]*\.metadata\.json",
    "Hudi": r"\.hoodie/",
    "Paimon": r"snapshot/snapshot-\d",
    "Lance": r"_versions/[^/]*\.manifest",
}


@dataclass(frozen=True)
class Source:
    """What one task reads: a table in memory, a file, some row groups of a Parquet file, or a Delta table."""

    name: str
    table: Any = None
    location: files.Location | None = None
    groups: range | None = None
    is_delta: bool = False

    @property
    def ending(self) -> str:
        return PurePosixPath(self.name).suffix.lower()

    def opened(self) -> pa.NativeFile:
        assert self.location is not None
        filesystem, path = _filesystem(self.location)
        return filesystem.open_input_file(path)

    def start(self) -> bytes:
        with self.opened() as file:
            return bytes(file.read(8))

    def unpacked(self) -> pa.NativeFile:
        """The file's bytes, unpacked as its ending says."""
        if self.ending == ".xz":
            return pa.PythonFile(lzma.open(self.opened()), "r")
        if self.ending != ".zip":
            return pa.input_stream(self.opened(), _PACKINGS.get(self.ending))
        archive = zipfile.ZipFile(self.opened())
        inside = [name for name in archive.namelist() if is_visible(name) and not name.endswith("/")]
        if len(inside) != 1:
            raise UserError(f"{self.name} holds {len(inside)} files. Unpack it, and give the log itself.")
        return pa.PythonFile(archive.open(inside[0]), "r")


def parts(log: Log) -> list[Any]:
    return list(log) if isinstance(log, list | tuple) else [log]


def is_named(log: Log) -> bool:
    return isinstance(log, str | os.PathLike | Remote)


def is_visible(name: str) -> bool:
    """Spark and others leave `_SUCCESS` and `.crc` files beside the data."""
    return not any(part.startswith((".", "_")) and "=" not in part for part in name.split("/"))


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise UserError(f"Cannot read {name}: {str(error)[:500]}") from error


def find(log: Log) -> list[Source]:
    if not parts(log):
        raise UserError("No log was given.")
    found = []
    for part in parts(log):
        if not is_named(part):
            found.append(Source("the table", table=part))
            continue
        location = files.locate(part)
        with reading(location):
            found += _at(location)
    return found


def roots(location: files.Location) -> list[files.Location]:
    """The location itself, or what it matches as a glob."""
    if isinstance(location, Remote) or location.exists():
        return [location]
    return [Path(match) for match in sorted(glob.glob(str(location), recursive=True))]


def _at(location: files.Location) -> list[Source]:
    matched = roots(location)
    found: list[Source] = []
    for root in matched:
        if (root / _DELTA_LOG).is_dir():
            found.append(Source(str(root), location=files.absolute(root), is_delta=True))
            continue
        for file in _inside(root):
            found += _pieces(Source(str(file), location=files.absolute(file)))
    parquet = (source.location for source in found if source.groups is not None)
    for folder in {up for file in parquet if isinstance(file, Path) for up in file.parents}:
        _refuse_table(folder)
    if not found:
        raise UserError(f"No file was found at {location}.")
    return list(dict.fromkeys(found))


def _inside(root: files.Location) -> list[files.Location]:
    if not root.is_dir():
        return [root] if root.is_file() else []
    filesystem, folder = _filesystem(root)
    entries = filesystem.get_file_info(pyarrow.fs.FileSelector(folder, recursive=True))
    names = sorted(str(PurePosixPath(entry.path).relative_to(folder)) for entry in entries if entry.is_file)
    listing = "\n".join(names)
    for name, sign in _TABLE_FORMATS.items():
        if match := re.search(rf"^(.*/)?{sign}", listing, re.MULTILINE):
            raise _table_error(root / match[1] if match[1] else root, name)
    return [root / name for name in names if is_visible(name)]


def _refuse_table(folder: Path) -> None:
    """Of a file that a glob or a partition's folder has found, past the table's own list of its files."""
    for name, sign in (("Delta", _DELTA_LOG), ("Hudi", ".hoodie"), ("Iceberg", "metadata/*.metadata.json")):
        if glob.glob(sign, root_dir=folder):
            raise _table_error(folder, name)


def _table_error(folder: files.Location, name: str) -> UserError:
    advice = "Give that folder itself" if name == "Delta" else "That format is not read: export it to Parquet"
    return UserError(
        f"{folder} is a table in the {name} format, whose files may hold deleted rows. {advice}."
    )


def _pieces(source: Source) -> list[Source]:
    with source.opened() as file:
        if file.read(len(PARQUET)) != PARQUET:
            return [source]
        metadata = pyarrow.parquet.read_metadata(file)
    groups = range(metadata.num_row_groups)
    sizes = np.array([metadata.row_group(number).num_rows for number in groups], int)
    return [replace(source, groups=groups[run]) for run in runs_within(sizes, CHUNK) or [slice(0)]]


def _filesystem(location: files.Location) -> tuple[pyarrow.fs.FileSystem, str]:
    if isinstance(location, Remote):
        return location.filesystem, location.key
    return pyarrow.fs.LocalFileSystem(), str(location)
