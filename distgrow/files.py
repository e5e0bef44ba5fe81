"""Writes that a crash cannot leave half done, and the format version of what is stored."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distgrow.errors import UserError

FORMAT = 2
UNFINISHED = ".unfinished"


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft path for a file or a flat folder, which becomes `path` only if the block succeeds."""
    draft = path.with_name(f".{path.name}{UNFINISHED}")
    _remove(draft)
    try:
        yield draft
        for written in [*draft.glob("*"), draft]:
            flush(written)
        draft.replace(path)
        flush(path.parent)
    finally:
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps({"format": FORMAT, **content}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_text())
        version = content.pop("format")
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or distgrow did not write it.") from error
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this distgrow reads up to {FORMAT}. Upgrade it.")
    return content
