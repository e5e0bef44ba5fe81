"""From a request to prepared data."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from distgrow.data import filters, ids, prepared, sources, vectors
from distgrow.data.account import announce
from distgrow.data.columns import Precedent
from distgrow.data.encoding import Executor, numbered
from distgrow.data.prepared import Prepared
from distgrow.data.request import Filters, ReadRequest, checked_separator
from distgrow.errors import UserError
from distgrow.host_memory import release_memory
from distgrow.storage import files

__all__ = ["Executor", "ReadRequest", "keep", "prepare"]


def prepare(request: ReadRequest, executor: Executor = Executor(), keep_duplicates: bool = False) -> Prepared:  # noqa: B008
    """Read a log, or open prepared data."""
    data = read(request, executor, keep_duplicates)
    return described(filtered(data, request.filters, executor), request, executor)


def read(request: ReadRequest, executor: Executor, keep_duplicates: bool) -> Prepared:
    """Before any filter. Events that their rating or type will filter out have a `reason`."""
    named = [files.locate(part) for part in sources.parts(request.log) if sources.is_named(part)]
    if folders := [location for location in named if prepared.is_prepared(location)]:
        return _opened(folders[0], request, executor, keep_duplicates)
    tasks = [
        partial(request.chunks, source, part)
        for part, log in request.logs.items()
        for source in sources.find(log)
    ]
    data, found = numbered(tasks, executor, keep_duplicates)
    # A day's events need not have all the types that the days before had.
    asked = request.filters.event_types if request.event_types is not None else ()
    if absent := [name for name in asked if name not in found.types]:
        met = ", ".join(map(repr, found.types[:20]))
        raise UserError(f"No event has the type {absent[0]!r}. The log's types include {met}.")
    counts = data.counts()
    counts["events"] += data.notes["duplicates"]
    notes = {
        "read": counts,
        "columns": found.columns,
        "names": found.names,
        "dropped": dict(found.dropped),
        "problem": found.problem,
        "separator": checked_separator(request.separator) or request.precedent.separator,
        "time_format": data.notes.get("dates") or request.time_format or request.precedent.time_format,
    }
    return replace(data, notes=data.notes | notes)


def _opened(
    folder: files.Location, request: ReadRequest, executor: Executor, keep_duplicates: bool
) -> Prepared:
    if len(sources.parts(request.log)) > 1 or len(request.logs) > 1:
        raise UserError(f"{folder} is prepared data, which cannot be joined with other files.")
    data = prepared.load(folder)
    asked = request.filters
    if request.event_types or (request.min_rating is not None and asked.min_rating is not None):
        raise UserError(f"{folder} is prepared data, which has no ratings or event types to filter by.")
    own = filters_of(data)
    differs = (set(asked.event_types), asked.min_rating) != (set(own.event_types), own.min_rating)
    if (asked.event_types or asked.min_rating is not None) and differs:
        raise UserError(
            f"{folder} was not prepared with the --event-types and --min-rating of the run. "
            "Give its log instead."
        )
    if keep_duplicates or "duplicates" in data.notes:
        return data
    return filters.without_duplicates(data, executor.folder)


def filtered(data: Prepared, asked: Filters, executor: Executor) -> Prepared:
    """The data notes all filters that it has passed, so that newer events can pass the same."""
    given = {
        name: value for name, value in asdict(asked).items() if value and value != getattr(Filters, name)
    }
    if asked.min_rating is not None:
        given["min_rating"] = asked.min_rating
    data = filters.filtered(data, asked, executor.folder)
    return replace(data, notes=data.notes | {"filters": data.notes.get("filters", {}) | given})


def described(data: Prepared, request: ReadRequest, executor: Executor) -> Prepared:
    """With the request's item vectors, if it has any."""
    if request.item_vectors is None:
        return data
    column = None if request.vector_column is None else str(request.vector_column)
    names, given = vectors.read_vectors(request.item_vectors, column)
    if not (shared := int((ids.IdIndex(data.item_ids).find(names) >= 0).sum())):
        raise UserError(f"None of the items that have vectors, such as {names[0]}, is in the log.")
    notes = {"read": data.counts()} | data.notes | {"vectors": [len(names), len(names) - shared]}
    data = replace(data, notes=notes)
    return vectors.with_items(data, [], [*vectors.described(data), (names, given)], executor.folder)


def filters_of(data: Prepared) -> Filters:
    return Filters(**data.notes.get("filters", {}))


def precedent_of(data: Prepared) -> Precedent:
    notes = data.notes
    chosen = notes.get("columns", {})
    used = {name for names in chosen.values() for name in names}
    passed_over = [name for name in notes.get("names", ()) if name not in used]
    return Precedent(
        chosen, passed_over, notes.get("separator"), notes.get("time_format") or notes.get("dates")
    )


def keep(data: Prepared, folder: files.Location) -> dict[str, Any]:
    release_memory()
    announce(data)
    if not prepared.is_prepared(folder):
        data.save(folder)
    elif prepared.load(folder).fingerprint != data.fingerprint:
        raise UserError(f"{folder} holds other prepared data. Choose another --out.")
    return data.summary()
