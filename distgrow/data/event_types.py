"""Decide whether a column holds event types, and check the types that a user names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from distgrow.data.prepared import Prepared
from distgrow.data.request import MOST_TYPES, OTHER_TYPE, ReadRequest
from distgrow.data.schema import type_code
from distgrow.errors import UserError
from distgrow.messages import logger

_LISTED_TYPES = 20


def settled(data: Prepared, request: ReadRequest) -> Prepared:
    """A log as it was read, with its types if they are asked for or look like event types."""
    if data.type is None or request.needs_types:
        return data
    name = data.notes["columns"]["event"][0]
    if name in request.precedent.columns.get("event", ()):
        return data
    if name in request.precedent.passed_over or not data.notes["types"]:
        return without_types(data)
    if len(data.notes["types"]) <= MOST_TYPES:
        return data
    logger.info(
        "The column %r has over %d values, so it is not taken for event types. --event-column takes it.",
        name,
        MOST_TYPES,
    )
    return without_types(data)


def without_types(data: Prepared) -> Prepared:
    if data.type is None:
        return data
    notes = data.notes.copy()
    notes["types"] = []
    notes["columns"] = {role: names for role, names in notes["columns"].items() if role != "event"}
    return replace(data, events=data.events.drop_columns("type"), notes=notes)


def check_present(data: Prepared, names: Sequence[str]) -> None:
    """Refuse a type that no event has."""
    for name in names:
        if data.type is None or not (data.type == type_code(name)).any():
            raise UserError(f"No event has the type {name!r}. The log's types include {listed(data)}.")


def listed(data: Prepared) -> str:
    """Some of the types' names, for a message."""
    return ", ".join(map(repr, data.notes["types"][:_LISTED_TYPES])) or "none"


def with_others_marked(data: Prepared, kept: Sequence[str]) -> Prepared:
    """The data with a `reason` for each event whose type is not among the `kept`."""
    assert data.type is not None
    is_kept = np.isin(data.type, [type_code(name) for name in kept])
    reason = np.where(is_kept, np.int8(0), np.int8(OTHER_TYPE))
    return replace(data, events=data.events.append_column("reason", [reason]))
