"""From a request to prepared data, and an account of what was read, chosen and dropped."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow.compute as pc

from distgrow import files
from distgrow.data import filters, ids, prepared, reader, vectors
from distgrow.data.numbering import Workshop, numbered
from distgrow.data.prepared import Prepared
from distgrow.data.request import Request
from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.scratch import release_memory

__all__ = ["Request", "Workshop", "announced", "keep", "prepare"]


def prepare(request: Request, workshop: Workshop = Workshop()) -> Prepared:  # noqa: B008
    """Read a log, or open prepared data."""
    named = [files.locate(part) for part in reader.parts(request.log) if reader.is_named(part)]
    if folders := [location for location in named if prepared.is_prepared(location)]:
        if len(reader.parts(request.log)) > 1 or len(request.logs) > 1:
            raise UserError(f"{folders[0]} is prepared data, which cannot be joined with other files.")
        if len(request.wanted) > 3:
            raise UserError(
                f"{folders[0]} is prepared data, which has no ratings or event types to filter by."
            )
        data = prepared.load(folders[0])
    else:
        tasks = [
            partial(request.tables, source, part)
            for part, log in request.logs.items()
            for source in reader.sources(log)
        ]
        data = numbered(tasks, workshop)
        met = data.notes.pop("type", [])
        if absent := [name for name in request.types if name not in met]:
            raise UserError(
                f"No event has the type {absent[0]!r}. "
                f"The log's types include {', '.join(map(repr, met[:20]))}."
            )
    data = filters.filtered(data, request, workshop.folder)
    if request.item_vectors is None:
        return data
    names, given = vectors.read_vectors(request.item_vectors)
    if not (shared := int((ids.Index(data.item_ids).find(names) >= 0).sum())):
        raise UserError(f"None of the items that have vectors, such as {names[0]}, is in the log.")
    data = replace(
        data, notes={"read": data.counts()} | data.notes | {"vectors": [len(names), len(names) - shared]}
    )
    return vectors.with_items(data, [], [*vectors.described(data), (names, given)], workshop.folder)


def announced(data: Prepared) -> Prepared:
    summary, notes = data.summary(), data.notes
    logger.info("Read {events:,} events of {users:,} users on {items:,} items.".format(**summary))
    if chosen := [
        f"{role} {' or '.join(map(repr, names))}" for role, names in notes.get("columns", {}).items()
    ]:
        logger.info("Columns: %s.", ", ".join(chosen))
    if summary["order"] == "file":
        logger.warning(
            "No time column was found, so events are taken in file order. --time-column names one."
        )
    elif chosen:
        first, last = (
            re.sub(r"\.0+(?!\d)|(\.\d+?)0+(?!\d)", r"\1", end.cast("string").as_py())
            for end in pc.min_max(data.time).values()
        )
        logger.info(
            "Times run from %s to %s%s.", first, last, f", read {notes['dates']}" if "dates" in notes else ""
        )
    if data.dropped:
        logger.warning("Dropped %d rows that have no user or no item.", data.dropped)
    for role, blank in notes.get("blank", {}).items():
        if blank > (rows := summary["events"] + data.dropped) / 2:
            name = notes["columns"][role][0]
            logger.warning(
                f"The {role} column {name!r} is empty in {blank / rows:.0%} of the rows. "
                f"--{role}-column names another."
            )
    if "filtered" in notes:
        why = ", ".join(f"{count:,} {reason}" for reason, count in notes["filtered"].items())
        logger.info(
            "Filtered out %s. %s",
            why,
            "Kept {events:,} events of {users:,} users on {items:,} items.".format(**data.counts()),
        )
    if "vectors" in notes:
        logger.info("Read vectors of {:,} items, {:,} of which have no event.".format(*notes["vectors"]))
    return data


def keep(data: Prepared, folder: files.Location) -> dict[str, Any]:
    release_memory()
    if not prepared.is_prepared(folder):
        announced(data).save(folder)
    elif prepared.load(folder).fingerprint != announced(data).fingerprint:
        raise UserError(f"{folder} holds other prepared data. Choose another --out.")
    return data.summary()
