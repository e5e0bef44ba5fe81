"""The data of a run that continues another: new events, read as the old ones were, and joined with them."""

from dataclasses import replace

from distgrow.data import compatibility, item_table, preparing, vectors
from distgrow.data.account import announce, announce_table
from distgrow.data.executor import Executor
from distgrow.data.joining import joined
from distgrow.data.prepared import Prepared, PreparedNotes, empty_notes
from distgrow.data.request import ReadRequest
from distgrow.errors import UserError
from distgrow.messages import logger


def updated(
    old: Prepared, request: ReadRequest, executor: Executor, keep_duplicates: bool = False
) -> Prepared:
    """The old events and those of the request. The column `new` marks the ones that `old` does not have."""
    _check_filters_are_known(old, request)
    request = preparing.following(old, request)

    new = preparing.read(request, executor, keep_duplicates)
    tables = item_table.stored_in(old) + item_table.stored_in(new)
    # A user's repeats and an item's count are those of both logs, so those filters wait for the join.
    new = preparing.filtered(new, request.filters.by_row(), executor)
    announce(new)
    compatibility.check_times(old, new)
    compatibility.check_ids(old, new)
    compatibility.check_types(old, new)
    item_vectors = vectors.stored_in(old) + vectors.stored_in(new)
    notes = _joined_notes(old.notes, new.notes)

    for rare in (new.rare, old.rare):  # together, they may now reach the minimum counts
        if rare is not None:
            new = joined(rare, new, executor)
    both = joined(old, new, executor)
    both = preparing.filtered(replace(both, notes=notes), request.filters, executor)
    if both.notes["filtered"]:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in both.notes["filtered"].items())
        logger.info("Of the new events, counted with the run's, filtered out %s.", reasons)
    # Those counts mix both logs, and describe neither.
    both.notes["filtered"] = {}
    both.notes["read"] = None
    if not both.events["new"].to_numpy().any():
        raise UserError("The log has no event that the run does not have already, or that its filters keep.")

    both = vectors.extend_catalog(both, [old.item_ids], item_vectors, executor.folder)
    both = preparing.with_vectors(both, request, executor)
    both = preparing.with_table(both, tables, request, executor)
    announce_table(both)
    return both


def _check_filters_are_known(old: Prepared, request: ReadRequest) -> None:
    for options in old.notes["unknown_filters"]:
        if any(name in old.notes["filters"] or getattr(request, name) is not None for name in options):
            continue
        flags = " or ".join(f"--{name.replace('_', '-')}" for name in options)
        raise UserError(
            f"The run's log was filtered with {flags}, and the run does not record the value. "
            "Give it once more; later runs inherit it."
        )


def _joined_notes(old: PreparedNotes, new: PreparedNotes) -> PreparedNotes:
    """How the joined log counts as read: as the new one was, and otherwise as the old one."""
    notes = empty_notes()
    notes["columns"] = old["columns"] | new["columns"]
    notes["names"] = new["names"] or old["names"]
    notes["separator"] = new["separator"] or old["separator"]
    notes["time_format"] = new["time_format"] or old["time_format"]
    notes["dates"] = new["dates"] or old["dates"]
    notes["duplicates"] = 0
    notes["table"] = old["table"] or new["table"]  # the old columns keep their tokens
    notes["types"] = sorted({*old["types"], *new["types"]})
    notes["ties"] = new["ties"] or old["ties"]
    notes["target_types"] = new["target_types"] or old["target_types"]
    return notes
