"""Decide which of a log's events stay."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from distgrow.data import duplicates
from distgrow.data.prepared import Prepared
from distgrow.data.request import LOW_RATING, OTHER_TYPE, Filters
from distgrow.data.subsets import count_events, recoded_events, subset, user_chunks
from distgrow.errors import UserError

# Why events are filtered out.
OF_OTHER_TYPES = "of other types"
RATED_TOO_LOW = "rated too low"
REPEATS = "repeats"
RARE = "of rare users or items"


def apply(data: Prepared, filters: Filters, folder: Path | None) -> Prepared:
    """Filter by event type and rating, then by repeats, and then by the minimum counts until both hold.

    Events that a parent run has learned always stay. `folder` is for working files.
    """
    has_reasons = "reason" in data.events.column_names
    has_minimum = max(filters.min_user_events, filters.min_item_events) > 1
    if not (has_reasons or filters.drop_repeats or has_minimum):
        return data
    keep = np.ones(len(data.item), bool)
    removed: dict[str, int] = {}

    def finish_filter(reason: str) -> None:
        if data.new is not None:
            keep[~data.new] = True
        removed_so_far = len(keep) - int(np.count_nonzero(keep))
        removed[reason] = removed_so_far - sum(removed.values())

    if has_reasons:
        if filters.event_types:
            keep &= data.events["reason"].to_numpy() != OTHER_TYPE
            finish_filter(OF_OTHER_TYPES)
        if filters.min_rating is not None:
            keep &= data.events["reason"].to_numpy() != LOW_RATING
            finish_filter(RATED_TOO_LOW)
        data = replace(data, events=data.events.drop_columns("reason"))
    if filters.drop_repeats:
        _drop_repeats(data, keep)
        finish_filter(REPEATS)
    rare = data.rare
    if has_minimum:
        passed_others = keep.copy()
        _drop_rare(data, keep, filters)
        finish_filter(RARE)
        if removed[RARE]:
            rare = subset(_without_extras(data), passed_others & ~keep, folder)

    if not keep.any():
        reasons = ", ".join(f"{count:,} are {reason}" for reason, count in removed.items())
        raise UserError(f"The filters leave no events: {reasons}.")
    notes = data.notes.copy()
    notes["read"] = data.counts_as_read()
    notes["filtered"] = notes["filtered"] | removed
    if filters.event_types and data.new is None:
        notes["types"] = [name for name in notes["types"] if name in filters.event_types]
    return subset(replace(data, notes=notes, rare=rare), keep, folder)


def _without_extras(data: Prepared) -> Prepared:
    """Only the ids, the times and the types."""
    names = [name for name in ("time", "type", "item") if name in data.events.column_names]
    return Prepared(data.events.select(names), data.users, data.items.select(["id"]))


def _drop_repeats(data: Prepared, keep: np.ndarray) -> None:
    """Leave each user's first event of an item in the mask `keep`."""
    for _, events, user in user_chunks(data):
        chunk_keep = keep[events]
        kept = np.flatnonzero(chunk_keep)
        pairs = (user[kept].astype(np.int64) << 32) | data.item[events][kept]
        _, firsts = np.unique(pairs, return_index=True)
        chunk_keep[:] = False
        chunk_keep[kept[firsts]] = True


def _drop_rare(data: Prepared, keep: np.ndarray, filters: Filters) -> None:
    """Take the events of rare users and items out of the mask `keep`, until that makes no others rare."""
    while True:
        kept_before = np.count_nonzero(keep)
        by_user, by_item = count_events(data, keep)
        for users, events, user in user_chunks(data):
            stays = (by_user[users] >= filters.min_user_events)[user]
            stays &= by_item[data.item[events]] >= filters.min_item_events
            if data.new is not None:
                stays |= ~data.new[events]
            keep[events] &= stays
        if np.count_nonzero(keep) == kept_before:
            return


def without_duplicates(data: Prepared, folder: Path | None) -> Prepared:
    """Drop the duplicates of data that was prepared with them. Every user and item keeps its code."""
    keep = np.ones(len(data.item), bool)
    for _, events, user in user_chunks(data):
        keep[events][duplicates.find(data.events[events], user)] = False
    notes = data.notes.copy()
    notes["duplicates"] = len(keep) - int(np.count_nonzero(keep))
    if keep.all():
        return replace(data, notes=notes)

    notes["read"] = data.counts_as_read()
    by_user, _ = count_events(data, keep)
    users = data.users.set_column(1, "events", [by_user])
    same_code = np.arange(len(data.items), dtype=np.int32)
    return replace(data, events=recoded_events(data, same_code, keep, folder), users=users, notes=notes)
