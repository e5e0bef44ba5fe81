"""Local or remote files: writes that a crash cannot leave half done, and the version of what is stored."""

from __future__ import annotations

import fcntl
import glob
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from distgrow.errors import Damaged, UserError
from distgrow.host_memory import nameless_file, path_of
from distgrow.storage.remote import Remote

FORMAT = 4
UNFINISHED = ".unfinished"
Location = Path | Remote
PathOrUri = str | os.PathLike[str] | Remote  # as a user gives it


def locate(name: PathOrUri) -> Location:
    if isinstance(name, Remote):
        return name
    text = os.fspath(name)
    if text.startswith("file://"):
        return Path(unquote(urlsplit(text).path))
    return Remote(text) if "://" in text else Path(text).expanduser()


def absolute(location: Location) -> Location:
    """Workers, and a caller that goes on, have working folders of their own."""
    return location.absolute() if isinstance(location, Path) else location


def fetched(location: Location, private: bool = False) -> AbstractContextManager[Path]:
    """A local path to open or map within the block. A map outlives the block.

    A `private` one is of a copy, so that nothing that is done to the file later shows in the map.
    """
    if isinstance(location, Remote):
        return location.fetched()
    return _copied(location) if private else nullcontext(location)


@contextmanager
def _copied(path: Path) -> Iterator[Path]:
    with nameless_file(path.stat().st_size) as copy:
        shutil.copyfile(path, path_of(copy))
        yield path_of(copy)


def beside(location: Location, name: str) -> Location:
    """A name that is where `location` is or will be, without being in its way."""
    return location / name if isinstance(location, Remote) else location.absolute().with_name(name)


def scratch_near(location: Location) -> Path | None:
    """A folder for large working files. `/tmp` is often memory, and the output's disk must have room."""
    if isinstance(location, Remote) or "TMPDIR" in os.environ:
        return None
    return next((up for up in location.absolute().parents if up.is_dir() and os.access(up, os.W_OK)), None)


@contextmanager
def growing(location: Location) -> Iterator[Path]:
    """A local file or folder that is added to bit by bit. Object storage gets it when the block ends."""
    if not isinstance(location, Remote):
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="distgrow-") as scratch:
        try:
            yield Path(scratch, location.name)
        finally:
            with suppress(OSError):
                location.upload(Path(scratch, location.name))


def entries(folder: Location, pattern: str = "*") -> list[Location]:
    found: list[Location] = [*folder.glob(pattern)]
    return sorted(found, key=str)


def holds_only(folder: Location, *names: str) -> bool:
    """Whether a folder is absent, or has nothing but these names and what a crash has left."""
    if not folder.exists():
        return True
    return folder.is_dir() and all(e.name in names or e.name.endswith(UNFINISHED) for e in entries(folder))


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def atomic(location: Location) -> Iterator[Path]:
    """Yield a draft path for a file or a flat folder, which becomes `location` only if the block succeeds."""
    try:
        if isinstance(location, Remote):
            with tempfile.TemporaryDirectory(prefix="distgrow-") as scratch:
                yield Path(scratch, "draft")
                location.upload(Path(scratch, "draft"))
            return
        target = Path(os.path.realpath(location))  # a link stays, and what it leads to is replaced
        target.parent.mkdir(parents=True, exist_ok=True)
        with _draft_folder(target) as folder:
            draft = folder / "draft"
            yield draft
            _copy_access(target, draft)
            for written in [*draft.glob("*"), draft]:
                flush(written)
            draft.replace(target)
            flush(target.parent)
    except OSError as error:
        raise UserError(f"Cannot write {location}: {error}") from error


@contextmanager
def _draft_folder(target: Path) -> Iterator[Path]:
    """Each writer has its own, and holds a lock on it. One that nobody holds was left by a crash."""
    start = f".{target.name[:100]}."
    for left in target.parent.glob(f"{glob.escape(start)}draft-*{UNFINISHED}"):
        with suppress(OSError), _opened(left) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(left)
    token = uuid.uuid4().hex[:12]
    folder = target.with_name(f"{start}{token}{UNFINISHED}")
    folder.mkdir(0o700 if target.exists() else 0o777)  # the file that it replaces may be private
    with _opened(folder) as descriptor:
        try:
            with suppress(OSError):  # without locks, nobody removes it either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            folder = folder.rename(target.with_name(f"{start}draft-{token}{UNFINISHED}"))
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _copy_access(target: Path, draft: Path) -> None:
    """What replaces a file gets its mode, and its owner and group where that is allowed."""
    if not target.exists():
        return
    if not (target.is_file() or target.is_dir()):
        raise OSError("it is no ordinary file")
    status = target.stat()
    for owner in (-1, status.st_uid):
        with suppress(OSError):
            os.chown(draft, owner, status.st_gid)
    shutil.copymode(target, draft)


def remove(location: Location) -> None:
    if isinstance(location, Remote):
        location.remove()
    elif location.is_dir() and not location.is_symlink():
        shutil.rmtree(location)
    else:
        location.unlink(missing_ok=True)


def copy(source: Location, target: Location) -> None:
    """A file or a folder. What `atomic` has written never changes, so locally it is only linked."""
    if source.is_dir():
        for entry in sorted(entries(source), key=lambda entry: entry.name.endswith(".json")):
            copy(entry, target / entry.name)
        return
    with fetched(source) as path, atomic(target) as draft:
        try:
            (os.link if path is source and path.suffix != ".jsonl" else shutil.copyfile)(path, draft)
        except OSError:  # another file system, or one without links
            shutil.copyfile(path, draft)


def write_json(location: Location, content: dict[str, Any]) -> None:
    with atomic(location) as draft:
        draft.write_text(json.dumps({"format": FORMAT, **content}, indent=2) + "\n")


def format_of(location: Location) -> int:
    """Of a JSON file that `read_json` accepts."""
    read_json(location)
    return int(json.loads(location.read_bytes())["format"])


def read_json(location: Location) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(location.read_bytes())
        newer = (version := content.pop("format")) > FORMAT
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(f"{location} is missing or damaged, or distgrow did not write it.") from error
    if newer:
        raise UserError(
            f"{location} has format {version}, and this distgrow reads up to {FORMAT}. Upgrade it."
        )
    return content
