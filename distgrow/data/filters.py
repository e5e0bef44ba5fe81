"""Which of a log's events stay, and the prepared data that has only those."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from distgrow.data import duplicates, spill
from distgrow.data.arrays import CHUNK_SIZE, chunk_slices, owners, runs_within
from distgrow.data.prepared import Prepared
from distgrow.data.request import LOW_RATING, OTHER_TYPE, Filters
from distgrow.errors import UserError

# Why events are filtered out.
OF_OTHER_TYPES = "of other types"
RATED_TOO_LOW = "rated too low"
REPEATS = "repeats"
RARE = "of rare users or items"


def by_users(data: Prepared) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Some users at a time: they, their events, and each event's user, counted from the first of them."""
    lengths = np.diff(data.offsets)
    for users in runs_within(lengths, CHUNK_SIZE):
        yield users, slice(data.offsets[users.start], data.offsets[users.stop]), owners(lengths[users])


def filtered(data: Prepared, filters: Filters, folder: Path | None) -> Prepared:
    """In this order: the event type and the rating, repeats, and then the minimum counts until both hold.

    Events that a parent run has learned always stay.
    """
    least = max(filters.min_user_events, filters.min_item_events)
    if not ("reason" in data.events.column_names or filters.drop_repeats or least > 1):
        return data
    keep = np.ones(len(data.item), bool)
    dropped: dict[str, int] = {}

    def count(why: str) -> None:
        if data.new is not None:
            keep[~data.new] = True
        dropped[why] = len(keep) - int(np.count_nonzero(keep)) - sum(dropped.values())

    if "reason" in data.events.column_names:
        for asked, reason, why in (
            (filters.event_types, OTHER_TYPE, OF_OTHER_TYPES),
            (filters.min_rating is not None, LOW_RATING, RATED_TOO_LOW),
        ):
            if asked:
                keep &= data.events["reason"].to_numpy() != reason
                count(why)
        data = replace(data, events=data.events.drop_columns("reason"))
    if filters.drop_repeats:
        _drop_repeats(data, keep)
        count(REPEATS)
    rare = None
    if least > 1:
        passed = keep.copy()
        _drop_rare(data, keep, filters)
        count(RARE)
        rare = subset(_bare(data), passed & ~keep, folder) if dropped[RARE] else None
    if not keep.any():
        raise UserError(
            f"The filters leave no events: {', '.join(f'{n:,} are {why}' for why, n in dropped.items())}."
        )
    notes = {"read": data.counts()} | data.notes | {"filtered": data.notes.get("filtered", {}) | dropped}
    return subset(replace(data, notes=notes, rare=rare or data.rare), keep, folder)


def _bare(data: Prepared) -> Prepared:
    names = [name for name in ("time", "item") if name in data.events.column_names]
    return Prepared(data.events.select(names), data.users, data.items.select(["id"]))


def _drop_repeats(data: Prepared, keep: np.ndarray) -> None:
    for _, events, user in by_users(data):
        left = np.flatnonzero(keep[events])
        pairs = user[left].astype(np.int64) << 32 | data.item[events][left]
        _, first = np.unique(pairs, return_index=True)
        keep[events] = False
        keep[events][left[first]] = True


def _drop_rare(data: Prepared, keep: np.ndarray, filters: Filters) -> None:
    while True:
        before = np.count_nonzero(keep)
        of_users, of_items = _counts(data, keep)
        for users, events, user in by_users(data):
            often = (of_users[users] >= filters.min_user_events)[user]
            often &= of_items[data.item[events]] >= filters.min_item_events
            keep[events] &= often if data.new is None else often | ~data.new[events]
        if np.count_nonzero(keep) == before:
            return


def without_duplicates(data: Prepared, folder: Path | None) -> Prepared:
    """For data that was prepared with them, before format 4."""
    keep = np.ones(len(data.item), bool)
    for _, events, user in by_users(data):
        keep[events][duplicates.find(data.events[events], user)] = False
    if keep.all():
        return data
    notes = {"read": data.counts()} | data.notes | {"duplicates": len(keep) - int(np.count_nonzero(keep))}
    users = data.users.set_column(1, "events", [_counts(data, keep)[0]])
    events = renumbered(data, np.arange(len(data.items), dtype=np.int32), keep, folder)
    return replace(data, events=events, users=users, notes=notes)


def _counts(data: Prepared, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    of_users, of_items = np.zeros(len(data.users), np.int64), np.zeros(len(data.items), np.int32)
    for users, events, user in by_users(data):
        of_users[users] = np.bincount(user[keep[events]], minlength=users.stop - users.start)
        np.add.at(of_items, data.item[events][keep[events]], np.int32(1))
    return of_users, of_items


def subset(data: Prepared, keep: np.ndarray, folder: Path | None) -> Prepared:
    """Users and items that are left with no event go too."""
    of_users, of_items = _counts(data, keep)
    users = pa.table({"id": data.user_ids, "events": of_users}).filter(of_users > 0).combine_chunks()
    events = renumbered(data, np.cumsum(of_items > 0, dtype=np.int32) - 1, keep, folder)
    return replace(data, events=events, users=users, items=data.items.filter(of_items > 0).combine_chunks())


def renumbered(data: Prepared, number: np.ndarray, keep: np.ndarray | None, folder: Path | None) -> pa.Table:
    """The events, or those to `keep`, with each item's new `number`."""
    column = data.events.column_names.index("item")
    parts = (
        (some, data.events[some].set_column(column, "item", [number[data.item[some]]]))
        for some in chunk_slices(len(data.item))
    )
    return spill.joined((part if keep is None else part.filter(keep[some]) for some, part in parts), folder)
