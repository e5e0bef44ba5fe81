"""Find what a log's times and types mean, and put its baskets in an order that the file's has no part in."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from distgrow.config import DataSettings
from distgrow.data import clocks, event_types, spill
from distgrow.data.arrays import ranges
from distgrow.data.prepared import Prepared
from distgrow.data.request import type_names
from distgrow.data.schema import EventSchema, type_code
from distgrow.data.subsets import UserChunk, user_chunks
from distgrow.errors import UserError

_SAMPLED_USERS = 2000
_SAMPLED_EVENTS = 50  # of each
_STEPS_OF_ONE = 0.9  # numbers that rise by one this often are positions
_MOST_USERS = 0.5  # and so are numbers at whose lowest this share of the users start


def described(data: Prepared, settings: DataSettings[None] | DataSettings) -> Prepared:
    """The data with the schema that follows from its times and from a run's settings."""
    schema = EventSchema(
        baskets=data.has_times and settings.ties == "basket",
        seconds_per_tick=seconds_per_tick(data),
        target_types=tuple(map(type_code, type_names(settings.target_types or ""))),
    )
    return replace(data, schema=schema)


def check_target_types(data: Prepared, given: str | None) -> None:
    """Refuse a type to predict that no event has."""
    names = type_names(given or "")
    if names and data.type is None:
        raise UserError("--target-types needs the events' types. Name their column with --event-column.")
    event_types.check_present(data, names)


def seconds_per_tick(data: Prepared) -> float | None:
    """As in `EventSchema`."""
    if not data.has_times:
        return None
    ticks_per_second = clocks.ticks_per_second(data.time)
    if pa.types.is_date32(data.time.type):
        return float(clocks.DAY)
    if pa.types.is_date64(data.time.type):
        return 1e-3
    if ticks_per_second is not None:
        return 1 / ticks_per_second
    return None if _are_positions(data) else 1.0


def _are_positions(data: Prepared) -> bool:
    """Whether numbers that are no dates count each user's events, or the rows of a file sorted by user."""
    users = data.whole_histories()[:: max(1, len(data.users) // _SAMPLED_USERS)]
    first_ticks = data.ticks[users.start]
    last_ticks = data.ticks[users.stop - 1]
    shared_starts = (first_ticks == first_ticks.min()).mean()
    shared_ends = (last_ticks == last_ticks.max()).mean()
    later_events = ranges(users.start + 1, np.minimum(users.lengths - 1, _SAMPLED_EVENTS))
    steps = data.ticks[later_events] - data.ticks[later_events - 1]
    steps = steps[steps != 0]
    if shared_ends > _MOST_USERS:  # regular customers, by the number of the week, miss some or come late
        return bool(shared_starts == 1 and (steps == 1).all())
    return bool(shared_starts > _MOST_USERS or (len(steps) and (steps == 1).mean() >= _STEPS_OF_ONE))


def with_sorted_baskets(data: Prepared, folder: Path | None) -> Prepared:
    """Each basket's events in the order of their items and types. `folder` is for working files."""
    if not data.schema.baskets:
        return data
    if all(_sorting_order(data, chunk) is None for chunk in user_chunks(data)):
        return data

    def sorted_events(chunk: UserChunk) -> pa.Table:
        order = _sorting_order(data, chunk)
        events = data.events[chunk.events]
        return events if order is None else events.take(order)

    return replace(data, events=spill.concatenate(map(sorted_events, user_chunks(data)), folder))


def _sorting_order(data: Prepared, chunk: UserChunk) -> np.ndarray | None:
    """None if the chunk's baskets are sorted already."""
    ticks = data.ticks[chunk.events]
    starts_basket = (ticks[1:] != ticks[:-1]) | (chunk.user[1:] != chunk.user[:-1])
    if "part" in data.events.column_names:
        starts_basket |= np.diff(data.events["part"][chunk.events].to_numpy()) != 0
    if starts_basket.all():
        return None
    basket = np.cumsum(np.append(False, starts_basket))
    keys = (basket << 32) | data.item[chunk.events]
    if data.type is None:
        order = np.argsort(keys, kind="stable")
    else:
        order = np.lexsort([data.type[chunk.events], keys])
    return None if (np.diff(order) == 1).all() else order
