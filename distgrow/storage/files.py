"""Files that are local or in object storage, behind one set of functions.

A `Location` is a `Path` or a `Remote`. Callers use the methods that both have, and this module for whatever
the two do differently.
"""

from __future__ import annotations

import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow.fs

from distgrow.errors import Damaged, UserError
from distgrow.host_memory import nameless_file, path_of
from distgrow.storage import drafts
from distgrow.storage.drafts import UNFINISHED
from distgrow.storage.remote import Remote

FORMAT = 4  # the version of all that is stored, which every JSON file records
Location = Path | Remote
PathOrUri = str | os.PathLike[str] | Remote  # as a user gives it


def is_path_or_uri(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Remote)


def locate(name: PathOrUri) -> Location:
    if isinstance(name, Remote):
        return name
    text = os.fspath(name)
    if text.startswith("file://"):
        return Path(unquote(urlsplit(text).path))
    if "://" in text:
        return Remote(text)
    return Path(text).expanduser()


def absolute(location: Location) -> Location:
    """A location that means the same in another working folder, such as a worker's."""
    return location if isinstance(location, Remote) else location.absolute()


def beside(location: Location, name: str) -> Location:
    """A location on the same storage that does not get in the way of writing `location` atomically."""
    if isinstance(location, Remote):
        return location / name
    return location.absolute().with_name(name)


def scratch_near(location: Location) -> Path | None:
    """A folder for large working files, or None for the temporary folder.

    `/tmp` is often memory, while the disk of an output must have room anyway.
    """
    if isinstance(location, Remote) or "TMPDIR" in os.environ:
        return None
    for parent in location.absolute().parents:
        if parent.is_dir() and os.access(parent, os.W_OK):
            return parent
    return None


def filesystem_of(location: Location) -> tuple[pyarrow.fs.FileSystem, str]:
    """The location as pyarrow wants it: a file system, and a path in that."""
    if isinstance(location, Remote):
        return location.filesystem, location.key
    return pyarrow.fs.LocalFileSystem(), str(location)


def expand_glob(location: Location) -> list[Location]:
    """The location itself, or what it matches if it is a local pattern."""
    if isinstance(location, Remote) or location.exists():
        return [location]
    return [Path(match) for match in sorted(glob.glob(str(location), recursive=True))]


def entries(folder: Location, pattern: str = "*") -> list[Location]:
    """What a folder holds, sorted by name."""
    found: list[Location] = [*folder.glob(pattern)]
    return sorted(found, key=str)


def holds_only(folder: Location, *names: str) -> bool:
    """Whether a folder is absent, or has nothing but these names and what a crash has left."""
    if not folder.exists():
        return True
    if not folder.is_dir():
        return False
    return all(entry.name in names or entry.name.endswith(UNFINISHED) for entry in entries(folder))


def read_range(location: Location, start: int, size: int) -> bytes:
    if isinstance(location, Remote):
        return location.read_bytes(start, size)
    with location.open("rb") as file:
        return os.pread(file.fileno(), size, start)


def fetched(location: Location, private: bool = False) -> AbstractContextManager[Path]:
    """A local path to open or map within the block. A map outlives the block.

    A `private` one is of a copy, so that nothing that is done to the file later shows in the map.
    """
    if isinstance(location, Remote):
        return location.fetched()
    return _private_copy(location) if private else nullcontext(location)


@contextmanager
def _private_copy(path: Path) -> Iterator[Path]:
    with nameless_file(path.stat().st_size) as file:
        shutil.copyfile(path, path_of(file))
        yield path_of(file)


@contextmanager
def atomic(location: Location) -> Iterator[Path]:
    """Yield a draft path for a file or a flat folder, which becomes `location` only if the block succeeds."""
    try:
        if isinstance(location, Remote):
            with tempfile.TemporaryDirectory(prefix="distgrow-") as scratch:
                draft = Path(scratch, "draft")
                yield draft
                location.upload(draft)
        else:
            with drafts.replacing(location) as draft:
                yield draft
    except OSError as error:
        raise UserError(f"Cannot write {location}: {error}") from error


@contextmanager
def growing(location: Location) -> Iterator[Path]:
    """A local file or folder that is added to bit by bit. Object storage gets it when the block ends."""
    if not isinstance(location, Remote):
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="distgrow-") as scratch:
        local = Path(scratch, location.name)
        try:
            yield local
        finally:
            with suppress(OSError):
                location.upload(local)


def remove(location: Location) -> None:
    """Remove a file or a whole folder, if it exists."""
    if isinstance(location, Remote):
        location.remove()
    elif location.is_dir() and not location.is_symlink():
        shutil.rmtree(location)
    else:
        location.unlink(missing_ok=True)


def copy(source: Location, target: Location) -> None:
    """Copy a file or a folder. Manifests go last, since they say that the rest is there."""
    if source.is_dir():
        for entry in sorted(entries(source), key=lambda entry: entry.name.endswith(".json")):
            copy(entry, target / entry.name)
        return
    with fetched(source) as path, atomic(target) as draft:
        # What `atomic` has written never changes, so a link will do. An event log grows.
        if isinstance(source, Path) and source.suffix != ".jsonl":
            with suppress(OSError):  # another file system, or one without links
                os.link(path, draft)
                return
        shutil.copyfile(path, draft)


def write_json(location: Location, content: dict[str, Any]) -> None:
    """Write a JSON object atomically, with today's `format`."""
    with atomic(location) as draft:
        draft.write_text(json.dumps({"format": FORMAT, **content}, indent=2) + "\n")


def read_json(location: Location) -> dict[str, Any]:
    """What `write_json` was given. A file of a newer format is refused."""
    content, _ = _read_versioned(location)
    return content


def format_of(location: Location) -> int:
    """The format of a file that `read_json` accepts."""
    _, version = _read_versioned(location)
    return version


def _read_versioned(location: Location) -> tuple[dict[str, Any], int]:
    try:
        content = json.loads(location.read_bytes())
        version = content.pop("format")
        is_newer = version > FORMAT
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{location} is missing or damaged, or distgrow did not write it.") from error
    if is_newer:
        raise UserError(
            f"{location} has format {version}, and this distgrow reads up to {FORMAT}. Upgrade it."
        )
    return content, int(version)
