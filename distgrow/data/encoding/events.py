"""Stages 4 and 5: shuffle the events to ranges of users, and sort each range by user and time."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import duplicates, times
from distgrow.data.arrays import group_by, owners, stable_order
from distgrow.data.encoding.chunks import ROLES, StoredChunk
from distgrow.data.encoding.id_ranges import CodeMap, EncodedIds
from distgrow.data.executor import Executor
from distgrow.data.schema import NO_TYPE
from distgrow.data.spill import BlockRef, SpillStore


@dataclass(frozen=True)
class ShuffledChunk:
    """One chunk's events, after stage 4. A chunk with a blank time sends none, since the log is refused."""

    by_range: list[BlockRef]
    blank_times: int = 0
    first_blank_user: int = 0  # the code of the first user with a blank time


@dataclass(frozen=True)
class SortedRange:
    """One range of users, after stage 5."""

    events: BlockRef
    counts: BlockRef  # how many events each user has, in the column `events`
    duplicates: int  # how many were dropped


@dataclass(frozen=True)
class _ShufflePlan:
    """What all tasks of stage 4 share."""

    range_offsets: dict[str, np.ndarray]  # by role, as in `EncodedIds`
    time_reading: times.Reading | None
    has_types: bool  # whether any chunk's events have a type


@dataclass(frozen=True)
class _ShuffleTask:
    """A chunk, and for each role the map to its final codes."""

    chunk: StoredChunk
    code_maps: dict[str, CodeMap]


@dataclass(frozen=True)
class _SortTask:
    """A range of users, and the events that each chunk sent it."""

    first_user: int
    users: int
    blocks: list[BlockRef]


def shuffle_events(
    chunks: list[StoredChunk],
    encoded: dict[str, EncodedIds],
    time_reading: times.Reading | None,
    executor: Executor,
) -> list[ShuffledChunk]:
    plan = _ShufflePlan(
        range_offsets={role: encoded[role].range_offsets for role in ROLES},
        time_reading=time_reading,
        has_types=any(chunk.has_types for chunk in chunks),
    )
    tasks = [
        _ShuffleTask(chunk, {role: encoded[role].code_maps[number] for role in ROLES})
        for number, chunk in enumerate(chunks)
    ]
    return executor.run_stage(partial(_shuffle_chunk, plan), tasks)


def _shuffle_chunk(plan: _ShufflePlan, store: SpillStore, task: _ShuffleTask) -> ShuffledChunk:
    """Stage 4, for one chunk."""
    events = _encoded_events(plan, task)
    user = events["user"].to_numpy()
    if plan.time_reading is not None and events["time"].null_count:
        first_blank = pc.index(pc.is_null(events["time"]), True).as_py()
        return ShuffledChunk([], events["time"].null_count, int(user[first_blank]))

    users_by_range = np.diff(plan.range_offsets["user"])
    ranges = len(users_by_range)
    if ranges == 1:
        return ShuffledChunk(store.put([events]))
    # The smallest type keeps this look-up table in the cache.
    range_of_user = np.repeat(np.arange(ranges, dtype=np.min_scalar_type(ranges)), users_by_range)
    order, spans = group_by(range_of_user[user], ranges)
    events = events.take(order)
    return ShuffledChunk(store.put(events[span] for span in spans))


def _encoded_events(plan: _ShufflePlan, task: _ShuffleTask) -> pa.Table:
    """A chunk's rows that have both ids: with final codes, and the same columns as every other chunk."""
    chunk = task.chunk
    local_codes = chunk.local_codes.fetch()
    codes = {}
    for role in ROLES:
        final_codes = task.code_maps[role].final_codes(plan.range_offsets[role])
        codes[role] = final_codes[local_codes[role].to_numpy()]

    others = chunk.other_columns.fetch()
    if plan.time_reading is not None and chunk.time_summary is not None:
        way, dtype = plan.time_reading
        own_ways = list(chunk.time_summary.types)
        time = others[way] if way in own_ways else pa.nulls(chunk.rows)
        others = others.drop_columns(own_ways).add_column(0, "time", times.cast(time, dtype))
    if plan.has_types and not chunk.has_types:
        others = others.append_column("type", [np.full(chunk.rows, NO_TYPE, np.uint32)])

    events = pa.table(codes | {name: others[name] for name in others.column_names})
    if any(codes[role].min() < 0 for role in ROLES):
        return events.filter((codes["user"] >= 0) & (codes["item"] >= 0))
    return events


def sort_ranges(
    shuffled: list[ShuffledChunk], user_offsets: np.ndarray, keep_duplicates: bool, executor: Executor
) -> list[SortedRange]:
    """`user_offsets` [ranges + 1] has the code of each range's first user."""
    tasks = [
        _SortTask(int(user_offsets[number]), int(users), [chunk.by_range[number] for chunk in shuffled])
        for number, users in enumerate(np.diff(user_offsets))
    ]
    return executor.run_stage(partial(_sort_range, keep_duplicates), tasks)


def _sort_range(keep_duplicates: bool, store: SpillStore, task: _SortTask) -> SortedRange:
    """Stage 5, for one range of users."""
    events = pa.concat_tables([block.fetch() for block in task.blocks]).combine_chunks()
    user = events["user"].to_numpy() - np.int32(task.first_user)
    counts = np.bincount(user, minlength=task.users)
    other_names = [name for name in events.column_names if name not in ROLES]
    events = sort_by_user(events.select([*other_names, "item"]), user)

    repeated = np.empty(0, np.int64) if keep_duplicates else duplicates.find(events, owners(counts))
    if len(repeated):
        counts -= np.bincount(owners(counts)[repeated], minlength=len(counts))
        keep = np.ones(len(events), bool)
        keep[repeated] = False
        events = events.filter(keep)
    event_block, count_block = store.put([events, pa.table({"events": counts})])
    return SortedRange(event_block, count_block, len(repeated))


def sort_by_user(events: pa.Table, user: np.ndarray) -> pa.Table:
    """Sort stably by `user` [events], then by the columns `part` and `time`. Parts must come in order."""
    order = stable_order(user)
    grouped = events.take(order)
    if "time" not in events.column_names or not len(events):
        return grouped

    # Most logs are written as things happen, so time only goes back where the next user starts.
    time = grouped["time"]
    user = user[order]
    goes_back = np.flatnonzero(pc.less(time[1:], time[:-1]).to_numpy())
    if (user[goes_back] != user[goes_back + 1]).all():
        return grouped

    keys = [(name, "ascending") for name in ("part", "time") if name in events.column_names]
    by_time = pc.sort_indices(grouped, keys).to_numpy()
    return grouped.take(by_time[stable_order(user[by_time])])
