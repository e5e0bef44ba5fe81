"""Join a run's events and newer ones into one log, whose column `new` marks those that the run lacks."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import ids, times
from distgrow.data.arrays import CHUNK_SIZE, owners, ranges, runs_within, stable_order
from distgrow.data.clocks import beyond_nanoseconds
from distgrow.data.encoding.events import sort_by_user
from distgrow.data.executor import Executor
from distgrow.data.prepared import Prepared
from distgrow.data.schema import NO_TYPE
from distgrow.data.spill import BlockRef, SpillStore
from distgrow.data.subsets import subset, user_chunks


class _Side:
    """One of the two logs, seen with the codes of the joined one."""

    def __init__(
        self, data: Prepared, is_new: bool, user_codes: np.ndarray, item_codes: np.ndarray, users: int
    ) -> None:
        self.data = data
        self.is_new = is_new
        self.item_codes = item_codes  # [its own items]
        # [users of the joined log]: where each one's events are in this log.
        self.starts = np.zeros(users, np.int64)
        self.starts[user_codes] = data.offsets[:-1]
        self.lengths = np.zeros(users, np.int64)
        self.lengths[user_codes] = np.diff(data.offsets)


@dataclass(frozen=True)
class _Join:
    """The two logs, and the columns that their events get."""

    sides: tuple[_Side, _Side]  # the old comes first
    time_type: pa.DataType | None
    has_parts: bool
    has_types: bool


def joined(old: Prepared, new: Prepared, executor: Executor) -> Prepared:
    """The new log may repeat the old. An event with an old one's user, item, time and type counts once."""
    (old_users, new_users), user_ids = ids.union(old.user_ids, [new.user_ids], "user")
    (old_items, new_items), item_ids = ids.union(old.item_ids, [new.item_ids], "item")
    old_side = _Side(old, False, old_users, old_items, len(user_ids))
    new_side = _Side(new, True, new_users, new_items, len(user_ids))
    time_type = None
    if old.has_times:
        far = beyond_nanoseconds(old.time) or beyond_nanoseconds(new.time)
        time_type = times.common_type([old.time.type, new.time.type], far)
    join = _Join(
        (old_side, new_side),
        time_type,
        has_parts="part" in new.events.column_names,
        has_types=old.type is not None or new.type is not None,
    )

    lengths = old_side.lengths + new_side.lengths
    on_threads = Executor(executor.folder)  # both logs are in this process
    blocks = on_threads.run_stage(partial(_merge_users, join), runs_within(lengths, CHUNK_SIZE))
    events = on_threads.concatenate(blocks)
    both = Prepared(events, pa.table({"id": user_ids, "events": lengths}), pa.table({"id": item_ids}))
    if not both.has_times:
        return both
    keep = _not_repeated(both)
    return both if keep.all() else subset(both, keep, executor.folder)


def _merge_users(join: _Join, store: SpillStore, users: slice) -> BlockRef:
    """Some users' events from both logs, in order. At equal times the old come first."""
    events = pa.concat_tables([_events_of(join, side, users) for side in join.sides]).combine_chunks()
    user = np.concatenate([owners(side.lengths[users]) for side in join.sides])
    (block,) = store.put([sort_by_user(events, user)])
    return block


def _events_of(join: _Join, side: _Side, users: slice) -> pa.Table:
    data = side.data
    indices = ranges(side.starts[users], side.lengths[users])
    columns = {}
    if join.time_type is not None:
        columns["time"] = times.cast(data.time.take(indices), join.time_type)
    if join.has_parts:
        if side.is_new:
            columns["part"] = data.events["part"].to_numpy()[indices]
        else:  # whatever the run held out is training data now
            columns["part"] = np.zeros(len(indices), np.int8)
    if join.has_types:
        columns["type"] = (
            np.full(len(indices), NO_TYPE, np.uint32) if data.type is None else data.type[indices]
        )
    columns["new"] = np.full(len(indices), side.is_new, np.int8)
    columns["item"] = side.item_codes[data.item[indices]]
    return pa.table(columns)


def _not_repeated(data: Prepared) -> np.ndarray:
    """A mask of the events to keep. Each old event cancels one new event that equals it."""
    keep = np.ones(len(data.item), bool)
    all_new = data.events["new"].to_numpy()
    for _, events, user in user_chunks(data):
        time = data.time[events]
        new = all_new[events]
        # A moment is one user's events at one time. Only one with both old and new events can hold a repeat.
        time_changes = pc.not_equal(time[1:], time[:-1]).to_numpy(zero_copy_only=False)
        starts_moment = time_changes | (user[1:] != user[:-1])
        moment = np.cumsum(np.append(True, starts_moment)) - 1
        side_changes = ~starts_moment & (new[1:] != new[:-1])
        is_mixed = np.zeros(moment[-1] + 1, bool)
        is_mixed[moment[1:][side_changes]] = True
        candidates = np.flatnonzero(is_mixed[moment])
        if len(candidates):
            keys = (moment[candidates] << 32) | data.item[events][candidates]
            types = None if data.type is None else data.type[events][candidates]
            keep[events][candidates] = ~_cancelled(keys, types, new[candidates].view(bool))
    return keep


def _cancelled(keys: np.ndarray, types: np.ndarray | None, is_new: np.ndarray) -> np.ndarray:
    """A mask of the new events that have an old partner of their key: of their type, or else with none."""
    if types is None:
        return is_new & _paired(keys, is_new)
    _, key_rank = np.unique(keys, return_inverse=True)
    has_partner = _paired((key_rank << 32) | types, is_new)
    for is_of_untyped_side in (~is_new, is_new):
        free = np.flatnonzero(~has_partner & (~is_of_untyped_side | (types == NO_TYPE)))
        has_partner[free] = _paired(keys[free], is_new[free])
    return is_new & has_partner


def _paired(keys: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Pair off old and new events with equal keys, in their order. A mask of those that get a partner."""
    _, group = np.unique(keys, return_inverse=True)
    side = 2 * group + is_new
    sizes = np.bincount(side, minlength=2 * len(keys))
    position = np.empty(len(keys), np.int64)
    position[stable_order(side)] = ranges(np.zeros_like(sizes), sizes)
    return position < sizes[side ^ 1]
