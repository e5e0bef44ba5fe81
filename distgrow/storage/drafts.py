"""Replace a local file or folder atomically: write a draft beside it, flush that, and rename it."""

import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

UNFINISHED = ".unfinished"  # ends the name of anything that a crash may leave behind
_KEEP_OWNER = -1  # for `chown`


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft path for a file or a flat folder, which becomes `path` only if the block succeeds."""
    target = Path(os.path.realpath(path))  # a link stays, and what it leads to is replaced
    target.parent.mkdir(parents=True, exist_ok=True)
    with _draft_folder(target) as folder:
        draft = folder / "draft"
        yield draft
        _copy_access(target, draft)
        for written in [*draft.glob("*"), draft]:
            _flush(written)
        draft.replace(target)
        _flush(target.parent)


@contextmanager
def _draft_folder(target: Path) -> Iterator[Path]:
    """A folder for this writer alone, which holds a lock on it. One that nobody holds was left by a crash."""
    prefix = f".{target.name[:100]}."
    for other in target.parent.glob(f"{glob.escape(prefix)}draft-*{UNFINISHED}"):
        with suppress(OSError), _opened(other) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(other)

    # It gets the name that other writers look for only once it is locked.
    token = uuid.uuid4().hex[:12]
    folder = target.with_name(f"{prefix}{token}{UNFINISHED}")
    folder.mkdir(0o700 if target.exists() else 0o777)  # the file that it replaces may be private
    with _opened(folder) as descriptor:
        try:
            with suppress(OSError):  # on a file system without locks, nobody removes it either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            folder = folder.rename(target.with_name(f"{prefix}draft-{token}{UNFINISHED}"))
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
    for owner in (_KEEP_OWNER, status.st_uid):
        with suppress(OSError):
            os.chown(draft, owner, status.st_gid)
    shutil.copymode(target, draft)


def _flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    """A descriptor of a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
