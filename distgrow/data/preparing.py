"""From a request to prepared data: read, filter, describe the items, and store."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from distgrow.data import event_types, filters, ids, item_table, prepared, sources, vectors
from distgrow.data.account import announce
from distgrow.data.columns import Precedent
from distgrow.data.describing import check_target_types
from distgrow.data.encoding import encode_log
from distgrow.data.executor import Executor
from distgrow.data.prepared import Prepared
from distgrow.data.request import Filters, ReadRequest, checked_separator
from distgrow.errors import UserError
from distgrow.host_memory import release_memory
from distgrow.storage import files
from distgrow.storage.files import Location

__all__ = ["Executor", "ReadRequest", "keep", "prepare"]

_ON_THREADS = Executor()


def prepare(
    request: ReadRequest, executor: Executor = _ON_THREADS, keep_duplicates: bool = False
) -> Prepared:
    """Read a log, or open prepared data, and apply the request's filters, item vectors and item table.

    With `keep_duplicates` a log is read as it was before format 4: with its duplicates, and without types.
    """
    data = read(request, executor, keep_duplicates)
    kept = with_vectors(filtered(data, request.filters, executor), request, executor)
    check_target_types(kept, kept.notes["target_types"])
    if kept.items is data.items and request.item_table is None:
        return kept
    return with_table(kept, item_table.stored_in(data), request, executor)


def read(request: ReadRequest, executor: Executor, keep_duplicates: bool) -> Prepared:
    """The request's events before any filter. Those that their rating or type rules out have a `reason`."""
    locations = [files.locate(part) for part in sources.parts(request.log) if sources.is_named(part)]
    folder = next(filter(prepared.is_prepared, locations), None)
    if folder is None:
        data = _read_log(request, executor, keep_duplicates)
    else:
        data = _open_prepared(folder, request, executor, keep_duplicates)
    notes = data.notes.copy()
    notes["ties"] = request.settings.get("data.ties", notes["ties"])
    notes["target_types"] = request.settings.get("data.target_types", notes["target_types"])
    return replace(data, notes=notes)


def _read_log(request: ReadRequest, executor: Executor, keep_duplicates: bool) -> Prepared:
    chunk_sources = [
        partial(request.chunks, source, part)
        for part, log in request.logs.items()
        for source in sources.find(log)
    ]
    data = encode_log(chunk_sources, executor, keep_duplicates)
    # Inherited types are not checked: a day's events need not have all those that the days before had.
    if request.event_types is not None:
        event_types.check_present(data, request.filters.event_types)
    data = event_types.without_types(data) if keep_duplicates else event_types.settled(data, request)

    notes = data.notes.copy()
    notes["separator"] = checked_separator(request.separator) or request.precedent.separator
    notes["time_format"] = notes["dates"] or request.time_format or request.precedent.time_format
    return replace(data, notes=notes)


def _open_prepared(
    folder: Location, request: ReadRequest, executor: Executor, keep_duplicates: bool
) -> Prepared:
    if len(sources.parts(request.log)) > 1 or len(request.logs) > 1:
        raise UserError(f"{folder} is prepared data, which cannot be joined with other files.")
    data = prepared.load(folder)

    asked = request.filters
    if request.min_rating is not None and asked.min_rating is not None:
        raise UserError(f"{folder} is prepared data, which has no ratings to filter by.")
    if request.event_types and data.type is None:
        raise UserError(f"{folder} is prepared data that has no event types to filter by.")
    # Any other filter that the data cannot apply was inherited, and it must have passed that already.
    passed = filters_of(data)
    lacks_types = (
        data.type is None and asked.event_types and set(asked.event_types) != set(passed.event_types)
    )
    lacks_ratings = asked.min_rating is not None and asked.min_rating != passed.min_rating
    if lacks_types or lacks_ratings:
        raise UserError(
            f"{folder} was not prepared with the --event-types and --min-rating of the run. "
            "Give its log instead."
        )
    if request.event_types:
        event_types.check_present(data, asked.event_types)
    if asked.event_types and data.type is not None:
        data = event_types.with_others_marked(data, asked.event_types)

    may_have_duplicates = data.notes["duplicates"] is None
    if may_have_duplicates and not keep_duplicates:
        return filters.without_duplicates(data, executor.folder)
    return data


def filtered(data: Prepared, asked: Filters, executor: Executor) -> Prepared:
    """The data after some filters. It notes all that it has passed, so newer events can pass the same."""
    defaults = asdict(Filters())
    given = {name: value for name, value in asdict(asked).items() if value and value != defaults[name]}
    if asked.min_rating is not None:  # a rating of zero counts too
        given["min_rating"] = asked.min_rating
    data = filters.apply(data, asked, executor.folder)
    notes = data.notes.copy()
    notes["filters"] = notes["filters"] | given
    return replace(data, notes=notes)


def with_vectors(data: Prepared, request: ReadRequest, executor: Executor) -> Prepared:
    """The data with the request's item vectors, if it has any."""
    if request.item_vectors is None:
        return data
    column = None if request.vector_column is None else str(request.vector_column)
    given = vectors.read_vectors(request.item_vectors, column)
    in_log = int(np.count_nonzero(ids.IdIndex(data.item_ids).find(given.ids) >= 0))
    if not in_log:
        raise UserError(f"None of the items that have vectors, such as {given.ids[0]}, is in the log.")
    notes = data.notes.copy()
    notes["read"] = data.counts_as_read()
    notes["vectors"] = [len(given.ids), len(given.ids) - in_log]
    data = replace(data, notes=notes)
    return vectors.extend_catalog(data, [], [*vectors.stored_in(data), given], executor.folder)


def with_table(
    data: Prepared, stored: list[item_table.ItemTable], request: ReadRequest, executor: Executor
) -> Prepared:
    """The data with the `stored` item tables, and with the rows of the request's on top."""
    tables = list(stored)
    if request.item_table is not None:
        id_columns = data.notes["columns"].get("item", [])
        tables.append(
            item_table.read_table(request.item_table, data.item_ids, id_columns, data.notes["separator"])
        )
    return item_table.with_tables(data, tables, executor.folder) if tables else data


def filters_of(data: Prepared) -> Filters:
    """The filters that the data has passed."""
    return Filters(**data.notes["filters"])


def precedent_of(data: Prepared) -> Precedent:
    """How the data's log was read, for a later log to follow."""
    notes = data.notes
    used = {name for names in notes["columns"].values() for name in names}
    passed_over = [name for name in notes["names"] if name not in used]
    return Precedent(notes["columns"], passed_over, notes["separator"], notes["time_format"])


def following(earlier: Prepared, request: ReadRequest) -> ReadRequest:
    """The request, with what it leaves open as it was for an earlier log."""
    return replace(request, precedent=precedent_of(earlier), inherited=filters_of(earlier))


def keep(data: Prepared, folder: Location) -> dict[str, Any]:
    """Store the data, unless the folder has the same already, and return its summary."""
    release_memory()
    announce(data)
    if not prepared.is_prepared(folder):
        data.save(folder)
    elif _identity(prepared.load(folder)) != _identity(data):
        raise UserError(f"{folder} holds other prepared data. Choose another --out.")
    return data.summary()


def _identity(data: Prepared) -> tuple[str | None, ...]:
    return data.fingerprint, data.notes["ties"], data.notes["target_types"]
