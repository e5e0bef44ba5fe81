"""Local or remote files: writes that a crash cannot leave half done, and the version of what is stored."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from distgrow.errors import Damaged, UserError
from distgrow.remote import Remote

FORMAT = 3
UNFINISHED = ".unfinished"
Location = Path | Remote
Named = str | os.PathLike[str] | Remote  # as a user gives it


def locate(name: Named) -> Location:
    if isinstance(name, Remote):
        return name
    text = os.fspath(name)
    if text.startswith("file://"):
        return Path(unquote(urlsplit(text).path))
    return Remote(text) if "://" in text else Path(text).expanduser()


def fetched(location: Location) -> AbstractContextManager[Path]:
    """A local path to open or map within the block. A map outlives the block."""
    return location.fetched() if isinstance(location, Remote) else nullcontext(location)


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


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(location: Location) -> Iterator[Path]:
    """Yield a draft path for a file or a flat folder, which becomes `location` only if the block succeeds."""
    try:
        if isinstance(location, Remote):
            with tempfile.TemporaryDirectory(prefix="distgrow-") as scratch:
                yield Path(scratch, "draft")
                location.upload(Path(scratch, "draft"))
            return
        location = location.absolute()
        location.parent.mkdir(parents=True, exist_ok=True)
        draft = location.with_name(f".{location.name}{UNFINISHED}")
        remove(draft)
        try:
            yield draft
            for written in [*draft.glob("*"), draft]:
                flush(written)
            draft.replace(location)
            flush(location.parent)
        finally:
            remove(draft)
    except OSError as error:
        raise UserError(f"Cannot write {location}: {error}") from error


def remove(location: Location) -> None:
    if isinstance(location, Remote):
        location.remove()
    elif location.is_dir():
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
