"""Walk over prepared data a chunk of users at a time, and take some of its events."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distgrow.data import spill
from distgrow.data.arrays import CHUNK_SIZE, chunk_slices, owners, runs_within
from distgrow.data.prepared import Prepared


class UserChunk(NamedTuple):
    """Consecutive users, who have a few million events between them."""

    users: slice
    events: slice
    user: np.ndarray  # [events of the chunk]: each one's user, counted from the chunk's first


def user_chunks(data: Prepared) -> Iterator[UserChunk]:
    lengths = np.diff(data.offsets)
    for users in runs_within(lengths, CHUNK_SIZE):
        events = slice(data.offsets[users.start], data.offsets[users.stop])
        yield UserChunk(users, events, owners(lengths[users]))


def count_events(data: Prepared, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many of the events in the mask `keep` each user has, and each item."""
    by_user = np.zeros(len(data.users), np.int64)
    by_item = np.zeros(len(data.items), np.int32)
    for users, events, user in user_chunks(data):
        by_user[users] = np.bincount(user[keep[events]], minlength=users.stop - users.start)
        np.add.at(by_item, data.item[events][keep[events]], np.int32(1))
    return by_user, by_item


def subset(data: Prepared, keep: np.ndarray, folder: Path | None) -> Prepared:
    """The events in the mask `keep`. Users and items that are left with none go too."""
    by_user, by_item = count_events(data, keep)
    users = pa.table({"id": data.user_ids, "events": by_user}).filter(by_user > 0).combine_chunks()
    item_stays = by_item > 0
    new_code = np.cumsum(item_stays, dtype=np.int32) - 1
    events = recoded_events(data, new_code, keep, folder)
    items = data.items.filter(item_stays).combine_chunks()
    return replace(data, events=events, users=users, items=items)


def recoded_events(
    data: Prepared, new_code: np.ndarray, keep: np.ndarray | None, folder: Path | None
) -> pa.Table:
    """All events, or those in the mask `keep`, with `new_code` [items] in place of each item's code."""
    item_column = data.events.column_names.index("item")

    def recoded(span: slice) -> pa.Table:
        chunk = data.events[span].set_column(item_column, "item", [new_code[data.item[span]]])
        return chunk if keep is None else chunk.filter(keep[span])

    return spill.concatenate(map(recoded, chunk_slices(len(data.item))), folder)
