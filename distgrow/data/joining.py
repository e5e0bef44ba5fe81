"""A run's events and newer ones as one log, whose column `new` marks those that the run does not have."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import encoding, ids, spill, times
from distgrow.data.arrays import CHUNK_SIZE, offsets_of, owners, ranges, runs_within
from distgrow.data.filters import by_users, subset
from distgrow.data.prepared import Prepared


def joined(old: Prepared, new: Prepared, executor: encoding.Executor) -> Prepared:
    """The new log may repeat the old. An event with the user, item and time of an old one counts once."""
    timed = "time" in old.events.column_names
    user_places, users = ids.united(old.user_ids, [new.user_ids], "user")
    item_places, items = ids.united(old.item_ids, [new.item_ids], "item")
    time = None
    if timed:
        far = any(times.beyond_nanoseconds(data.time) for data in (old, new))
        time = times.common_type([old.time.type, new.time.type], far)
    lengths, starts = np.zeros((2, len(users)), np.int64), np.zeros((2, len(users)), np.int64)
    for side, data in enumerate((old, new)):
        lengths[side, user_places[side]], starts[side, user_places[side]] = (
            np.diff(data.offsets),
            data.offsets[:-1],
        )

    def part(side: int, some: slice) -> tuple[pa.Table, np.ndarray]:
        data, places = (old, new)[side], ranges(starts[side, some], lengths[side, some])
        columns = {"time": times.cast(data.time.take(places), time)} if timed else {}
        if "part" in new.events.column_names:
            columns["part"] = (
                new.events["part"].to_numpy()[places] if side else np.zeros(len(places), np.int8)
            )
        columns |= {"new": np.full(len(places), side, np.int8), "item": item_places[side][data.item[places]]}
        return pa.table(columns), owners(lengths[side, some])

    def merged(onto: spill.SpillStore, some: slice) -> spill.BlockRef:
        tables, user = zip(*(part(side, some) for side in (0, 1)), strict=True)
        return onto.put([encoding.by_user(pa.concat_tables(tables).combine_chunks(), np.concatenate(user))])[
            0
        ]

    tickets = encoding.on_threads(partial(merged, executor.shelf()), runs_within(lengths.sum(0), CHUNK_SIZE))
    events = spill.joined((ticket() for ticket in tickets), executor.folder)
    whole = Prepared(events, pa.table({"id": users, "events": lengths.sum(0)}), pa.table({"id": items}))
    if timed and not (keep := _not_repeated(whole)).all():
        return subset(whole, keep, executor.folder)
    return whole


def _not_repeated(data: Prepared) -> np.ndarray:
    """Each old event cancels one new event that equals it."""
    keep, new = np.ones(len(data.item), bool), data.events["new"].to_numpy()
    for _, events, user in by_users(data):
        time, mine = data.time[events], new[events]
        changes = np.append(True, pc.not_equal(time[1:], time[:-1]).to_numpy(False) | (user[1:] != user[:-1]))
        moment = np.cumsum(changes) - 1
        # Only a moment of a user's that has both old and new events can hold a repeat.
        mixed = np.zeros(moment[-1] + 1, bool)
        mixed[moment[1:][~changes[1:] & (mine[1:] != mine[:-1])]] = True
        if len(among := np.flatnonzero(mixed[moment])):
            keys = moment[among] << 32 | data.item[events][among]
            order = among[np.argsort(keys, kind="stable")]  # the old come first
            sizes = np.unique(keys, return_counts=True)[1]
            olds = np.repeat(
                sizes - np.add.reduceat(mine[order], offsets_of(sizes)[:-1], dtype=np.int64), sizes
            )
            place = ranges(np.zeros_like(sizes), sizes)
            keep[events][order] = (place < olds) | (place >= 2 * olds)
    return keep
