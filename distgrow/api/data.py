"""Reading a log, and planning for its size."""

import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from distgrow.api import outputs
from distgrow.caller_state import entry_point
from distgrow.config import requested
from distgrow.data import account, prepared, preparing, sources
from distgrow.data.executor import Executor
from distgrow.data.prepared import Prepared
from distgrow.data.request import ReadRequest, joined_types
from distgrow.data.sizes import Sizes
from distgrow.errors import UserError
from distgrow.launch import driver_calls
from distgrow.launch.driver_client import cluster_address, ray_driver
from distgrow.options.commands import PlanOptions, PrepareOptions
from distgrow.options.keywords import declared_keywords, select
from distgrow.options.reading import Log, ReadOptions
from distgrow.storage import files, locks
from distgrow.storage.files import Location, PathOrUri
from distgrow.storage.migrations.prepared import keeps_duplicates
from distgrow.storage.remote import Remote
from distgrow.storage.settings_files import load_overrides


@declared_keywords
@entry_point
def prepare(log: Log, out: PathOrUri, **options: Unpack[PrepareOptions]) -> dict[str, Any]:
    """Read a log once into the folder `out`, which many runs can then train on.

    Returns the counts of its `events`, `users` and `items`, and what was dropped or filtered out.
    """
    request = ReadRequest(log, **select(ReadOptions, options))
    folder = output_folder(request, out)
    if not (prepared.is_prepared(folder) or files.holds_only(folder, *prepared.FILES, locks.LEASES)):
        raise UserError(f"{folder} exists and is not prepared data. Choose another --out.")
    # A local folder appears whole. In a bucket, two commands would mix their objects.
    with locks.locked(folder) if isinstance(folder, Remote) else nullcontext():
        address = cluster_address(options["address"])
        if address is not None and _is_in_files(request):
            return _prepare_on_cluster(request, folder, address)
        return preparing.keep(preparing.prepare(request, Executor(files.scratch_near(folder))), folder)


def _is_in_files(request: ReadRequest) -> bool:
    """A cluster cannot read a table that is in this process's memory."""
    return all(sources.is_named(part) for log in request.logs.values() for part in sources.parts(log))


def _prepare_on_cluster(request: ReadRequest, folder: Location, address: str) -> dict[str, Any]:
    log_folder = Path(tempfile.mkdtemp(prefix="distgrow-"))
    with ray_driver(address, log_folder / "prepare.log") as driver:
        summary: dict[str, Any] = driver.call(driver_calls.prepare, request, folder)
    files.remove(log_folder)  # after a failure it stays, and the message points to it
    return summary


@declared_keywords
@entry_point
def plan(
    data: PathOrUri | None = None,
    settings: Mapping[str, object] | None = None,
    **options: Unpack[PlanOptions],
) -> dict[str, Any]:
    """Estimate each worker's memory and traffic, in bytes.

    Give the folder of prepared `data`, or else the numbers of `items` and `events`.
    """
    from distgrow.retrieval import defaults, planning

    requested_settings = requested(load_overrides(options["config"], settings))
    items = options["items"]
    events = options["events"]
    users = options["users"]
    sizes = Sizes(items=0, events=0, users=0)
    if data is not None:
        log = prepared.load(files.locate(data))
        sizes = Sizes.of(log.whole_histories(), len(log.items), log.content)
        items = items or sizes.items
        events = events or sizes.events
        users = users or sizes.users
    if items is None or events is None:
        raise UserError("Give prepared data, or --items and --events.")
    if users is None:
        users = max(1, events // planning.USUAL_EVENTS)
    if min(items, users, options["workers"]) < 1 or events <= users:
        raise UserError("Items, users and workers must be at least 1, and the events more than the users.")
    sizes = replace(sizes, items=items, events=events, users=users)
    resolved_settings = defaults.for_sizes(requested_settings, sizes)
    return planning.estimate(sizes, resolved_settings, options["workers"]).as_dict()


def output_folder(request: ReadRequest, out: PathOrUri) -> Location:
    """`out`, if writing there harms none of the request's inputs."""
    return outputs.checked(out, logs=[*request.logs.values(), request.item_vectors, request.item_table])


def run_settings(request: ReadRequest, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A command's changes to the settings, with those that its flags for reading stand for."""
    changes = {**changes, **request.settings}
    target_types = changes.get("data.target_types")
    if isinstance(target_types, str | list | tuple):
        changes["data.target_types"] = joined_types(target_types)
    return changes


def read_log(request: ReadRequest, folder: Location, changes: Mapping[str, Any]) -> Prepared:
    """The events for the run or the sweep in `folder`, whose settings have these `changes`."""
    data = preparing.prepare(request, Executor(files.scratch_near(folder)), keeps_duplicates(folder))
    account.announce(data, changes.get("data.ties"))
    return data
