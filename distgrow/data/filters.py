"""Which of a log's events stay, and the prepared data that has only those."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from distgrow.data import shelf
from distgrow.data.arrays import STRETCH, owners, runs_within, stretches
from distgrow.data.prepared import Prepared
from distgrow.data.request import LOW_RATING, OTHER_TYPE, Request
from distgrow.errors import UserError


def by_users(data: Prepared) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Some users at a time: they, their events, and each event's user, counted from the first of them."""
    lengths = np.diff(data.offsets)
    for users in runs_within(lengths, STRETCH):
        yield users, slice(data.offsets[users.start], data.offsets[users.stop]), owners(lengths[users])


def filtered(data: Prepared, request: Request, folder: Path | None) -> Prepared:
    """In this order: the rating and the event type, repeats, and then the minimum counts until both hold."""
    least = max(request.min_user_events, request.min_item_events)
    if not ("reason" in data.events.column_names or request.drop_repeats or least > 1):
        return data
    keep, dropped = np.ones(len(data.item), bool), dict[str, int]()

    def count(why: str) -> None:
        dropped[why] = len(keep) - int(np.count_nonzero(keep)) - sum(dropped.values())

    for asked, reason, why in (
        (request.types, OTHER_TYPE, "of other types"),
        (request.min_rating is not None, LOW_RATING, "rated too low"),
    ):
        if asked:
            keep &= data.events["reason"].to_numpy() != reason
            count(why)
    if request.drop_repeats:
        for _, events, user in by_users(data):
            left = np.flatnonzero(keep[events])
            first = np.unique(user[left].astype(np.int64) << 32 | data.item[events][left], return_index=True)[
                1
            ]
            keep[events] = False
            keep[events][left[first]] = True
        count("repeats")
    while least > 1:
        before, (of_users, of_items) = np.count_nonzero(keep), _counts(data, keep)
        for users, events, user in by_users(data):
            keep[events] &= (of_users[users] >= request.min_user_events)[user]
            keep[events] &= of_items[data.item[events]] >= request.min_item_events
        if np.count_nonzero(keep) == before:
            count("of rare users or items")
            break
    if not keep.any():
        raise UserError(
            f"The filters leave no events: {', '.join(f'{n:,} are {why}' for why, n in dropped.items())}."
        )
    events = data.events.select([name for name in data.events.column_names if name != "reason"])
    notes = data.notes | {"read": data.counts(), "filtered": dropped}
    return subset(replace(data, events=events, notes=notes), keep, folder)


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
        for some in stretches(len(data.item))
    )
    return shelf.joined((part if keep is None else part.filter(keep[some]) for some, part in parts), folder)
