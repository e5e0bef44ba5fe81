"""Refuse an output that would harm an input or another command's files."""

import fnmatch
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from distgrow.data import prepared, sources
from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.options.reading import Ids, Log
from distgrow.storage import files
from distgrow.storage.files import Location, PathOrUri
from distgrow.storage.table_writer import check_name

# What distgrow writes and removes in the folder that has each manifest.
_MANAGED_ENTRIES = {
    "run.json": ("data", "checkpoints", "memory", "start"),
    "sweep.json": ("trials.csv", "trials", "runs", "shared", "tune"),
}
_RAY_JOB_FOLDER = "/runtime_resources/working_dir_files/"


def checked(out: PathOrUri, logs: Iterable[Log | None] = (), id_lists: Iterable[Ids | None] = ()) -> Location:
    """Where to write `out`. The command's inputs are as the user gave them; only files among them count.

    A list in `logs` may hold the names of files. One in `id_lists` holds ids.
    """
    location = files.locate(out)
    inputs = [part for log in logs for part in sources.parts(log)]
    inputs += id_lists
    for given in inputs:
        if sources.is_named(given):
            _check_apart(location, files.locate(given))
    if isinstance(location, Path):
        _check_not_managed(location)
        if _RAY_JOB_FOLDER in str(_resolved(location)):
            logger.warning(
                "%s is in the job's own folder, which Ray removes when the job has ended.", location
            )
    return location


def checked_table(
    out: PathOrUri, logs: Iterable[Log | None] = (), id_lists: Iterable[Ids | None] = ()
) -> Location:
    """As `checked`, for a file that must be Parquet or CSV."""
    location = checked(out, logs, id_lists)
    check_name(location)
    return location


def same(one: Location, other: Location) -> bool:
    """Whether two names lead to one file: by a link, a relative path, or a URI with other options."""
    if isinstance(one, Path) and isinstance(other, Path) and one.exists() and other.exists():
        return one.samefile(other)
    return _resolved(one) == _resolved(other)


def _resolved(location: Location) -> PurePosixPath:
    return PurePosixPath(os.path.realpath(location) if isinstance(location, Path) else str(location))


def _check_apart(out: Location, log: Location) -> None:
    if prepared.is_prepared(log) or (log / "run.json").is_file():
        return  # only their own files are read, and a folder is never written over
    roots = sources.roots(log)
    if _is_read_now(out, log, roots):
        raise UserError(f"{out} is also an input, which writing it would destroy. Choose another name.")
    if _would_be_read(out, log, roots):
        raise UserError(
            f"{out} lies within the input {log}, and would be read as a part of it. Put it elsewhere."
        )


def _is_read_now(out: Location, log: Location, roots: list[Location]) -> bool:
    read = list(roots)
    if roots and out.is_file():
        read += [source.location for source in sources.find(log) if source.location is not None]
    return any(same(out, location) for location in read)


def _would_be_read(out: Location, log: Location, roots: list[Location]) -> bool:
    """Whether the log would include `out` once that is written: by its glob, or in one of its folders."""
    path = _resolved(out)
    pattern = _resolved(log)
    is_glob = roots != [log]
    # To fnmatch, a star matches slashes too.
    if is_glob and len(path.parts) == len(pattern.parts) and fnmatch.fnmatch(str(path), str(pattern)):
        return True
    for folder in map(_resolved, roots):
        if path.is_relative_to(folder) and sources.is_visible(str(path.relative_to(folder))):
            return True
    return False


def _check_not_managed(out: Path) -> None:
    path = Path(_resolved(out))
    for folder in path.parents:
        entry = path.relative_to(folder).parts[0]
        for manifest, managed in _MANAGED_ENTRIES.items():
            if entry in managed and (folder / manifest).is_file():
                raise UserError(f"{out} lies among the files of {folder}. Choose another name.")
