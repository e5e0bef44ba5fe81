"""Refuse an output that would harm an input or another command's files."""

import fnmatch
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from distgrow.data import prepared, sources
from distgrow.data.sources import Log
from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.storage import files
from distgrow.storage.files import Location, PathOrUri

# What distgrow writes and removes in the folder that has each manifest.
_OWN = {
    "run.json": ("data", "checkpoints", "memory", "start"),
    "sweep.json": ("trials.csv", "trials", "runs", "shared"),
}
_JOB_FOLDER = "/runtime_resources/working_dir_files/"


def checked(out: PathOrUri, logs: Iterable[Log] = (), id_lists: Iterable[object] = ()) -> Location:
    """`logs` are as the user gave them. Each of `id_lists` is a file, or else ids and no input."""
    location = files.locate(out)
    inputs = [part for log in logs for part in sources.parts(log)] + list(id_lists)
    for given in inputs:
        if sources.is_named(given):
            _check_apart(location, files.locate(given))
    if isinstance(location, Path):
        _check_place(location)
    return location


def same(one: Location, other: Location) -> bool:
    """Under any name: by a link, a relative path, or a URI with other options."""
    if isinstance(one, Path) and isinstance(other, Path) and one.exists() and other.exists():
        return one.samefile(other)
    return _whole_path(one) == _whole_path(other)


def _whole_path(location: Location) -> PurePosixPath:
    return PurePosixPath(os.path.realpath(location) if isinstance(location, Path) else str(location))


def _check_apart(out: Location, log: Location) -> None:
    if prepared.is_prepared(log) or (log / "run.json").is_file():
        return  # only their own files are read, and a folder is never written over
    roots = sources.roots(log)
    read = [source.location for source in sources.find(log)] if roots and out.is_file() else []
    if any(location is not None and same(out, location) for location in [*roots, *read]):
        raise UserError(f"{out} is also an input, which writing it would destroy. Choose another name.")
    path = _whole_path(out)
    inside = [path.relative_to(folder) for folder in map(_whole_path, roots) if path.is_relative_to(folder)]
    pattern = _whole_path(log)
    matches = (
        roots != [log] and len(path.parts) == len(pattern.parts) and fnmatch.fnmatch(str(path), str(pattern))
    )
    if matches or any(sources.is_visible(str(name)) for name in inside):
        raise UserError(
            f"{out} lies within the input {log}, and would be read as a part of it. Put it elsewhere."
        )


def _check_place(out: Path) -> None:
    path = Path(_whole_path(out))
    for folder in path.parents:
        name = path.relative_to(folder).parts[0]
        for manifest, own in _OWN.items():
            if name in own and (folder / manifest).is_file():
                raise UserError(f"{out} lies among the files of {folder}. Choose another name.")
    if _JOB_FOLDER in str(path):
        logger.warning("%s is in the job's own folder, which Ray removes when the job has ended.", out)
