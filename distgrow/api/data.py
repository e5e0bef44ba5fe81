"""Reading a log, and planning for its size."""

import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from distgrow.api import outputs
from distgrow.caller_state import entry_point
from distgrow.config import requested
from distgrow.data import account, prepared, preparing, sources
from distgrow.data.preparing import Executor, ReadRequest
from distgrow.data.sizes import Sizes
from distgrow.data.sources import Log
from distgrow.errors import UserError
from distgrow.launch import driver_calls
from distgrow.launch.driver_client import cluster_address, ray_driver
from distgrow.storage import files, locks
from distgrow.storage.files import PathOrUri
from distgrow.storage.migrations.prepared import keeps_duplicates
from distgrow.storage.remote import Remote
from distgrow.storage.settings_files import load_overrides


def folder_for(request: ReadRequest, out: PathOrUri) -> files.Location:
    return outputs.checked(out, [*request.logs.values(), request.item_vectors])


def read(request: ReadRequest, out: files.Location) -> prepared.Prepared:
    data = preparing.prepare(request, Executor(files.scratch_near(out)), keeps_duplicates(out))
    account.announce(data)
    return data


@entry_point
def prepare(log: Log, out: PathOrUri, *, address: str | None = None, **reading: Any) -> dict[str, Any]:
    """Read a log once, for many runs, and return its counts.

    `reading` takes the command's other flags, such as `user_column`, `min_rating` and `item_vectors`.
    """
    request = ReadRequest(log, **reading)
    folder = folder_for(request, out)
    if not (prepared.is_prepared(folder) or files.holds_only(folder, *prepared.FILES, locks.LEASES)):
        raise UserError(f"{folder} exists and is not prepared data. Choose another --out.")
    stored = all(sources.is_named(part) for each in request.logs.values() for part in sources.parts(each))
    # A local folder appears whole. In a bucket, two commands would mix their objects.
    with locks.locked(folder) if isinstance(folder, Remote) else nullcontext():
        if (address := cluster_address(address)) is None or not stored:
            return preparing.keep(preparing.prepare(request, Executor(files.scratch_near(folder))), folder)
        notes = Path(tempfile.mkdtemp(prefix="distgrow-"), "prepare.log")
        with ray_driver(address, notes) as driver:
            summary: dict[str, Any] = driver.call(driver_calls.prepare, request, folder)
    files.remove(notes.parent)
    return summary


@entry_point
def plan(
    data: PathOrUri | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    items: int | None = None,
    events: int | None = None,
    users: int | None = None,
    workers: int = 1,
    config: PathOrUri | None = None,
) -> dict[str, Any]:
    """Each worker's memory and traffic, in bytes, for prepared data or for a log of the given size."""
    from distgrow.retrieval import defaults, planning

    asked = requested(load_overrides(config, settings))
    if data is not None:
        known = prepared.load(files.locate(data)).counts()
        items, events, users = items or known["items"], events or known["events"], users or known["users"]
    if items is None or events is None:
        raise UserError("Give prepared data, or --items and --events.")
    users = max(1, events // planning.USUAL_EVENTS) if users is None else users
    if min(items, users, workers) < 1 or events <= users:
        raise UserError("Items, users and workers must be at least 1, and the events more than the users.")
    sizes = Sizes(items, events, users)
    return planning.estimate(sizes, defaults.for_sizes(asked, sizes), workers).as_dict()
