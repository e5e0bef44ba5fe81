"""Users' event sequences, as views of flat arrays that hold all events."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from distgrow.data.arrays import offsets_of, owners, ranges
from distgrow.data.schema import EventSchema


@dataclass(frozen=True)
class Histories:
    """Sequences of events. History h is the events `start[h]:stop[h]`, oldest first.

    `item`, `time`, `type` and each named column of `features` hold a value for every event. Indexing copies
    none of them. An item that is not below the size of the catalog is one that the model has never met.
    """

    item: np.ndarray  # [events]
    start: np.ndarray  # [histories]
    stop: np.ndarray  # [histories]
    features: Mapping[str, np.ndarray] = field(default_factory=dict)  # each [events, ...]
    time: np.ndarray | None = None  # [events] in ticks
    type: np.ndarray | None = None  # [events] as `type_code` gives them
    schema: EventSchema = field(default_factory=EventSchema)

    def __post_init__(self) -> None:
        for name, column in self.features.items():
            if len(column) != len(self.item):
                raise ValueError(f"Feature {name!r} has {len(column)} values for {len(self.item)} events.")

    @staticmethod
    def packed(
        item: np.ndarray, lengths: np.ndarray, features: Mapping[str, np.ndarray] | None = None
    ) -> Histories:
        """Histories of these `lengths` that lie end to end."""
        offsets = offsets_of(lengths)
        return Histories(item, offsets[:-1], offsets[1:], features or {})

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, which: slice | np.ndarray) -> Histories:
        return replace(self, start=self.start[which], stop=self.stop[which])

    @property
    def lengths(self) -> np.ndarray:
        return self.stop - self.start

    def share(self, worker: int, workers: int) -> Histories:
        """One worker's part: consecutive histories, with about as many events as each other part."""
        event_bounds = np.array([worker, worker + 1]) * len(self.item) / workers
        first, last = np.searchsorted(self.start, event_bounds)
        return self[first:last]

    def seconds(self, events: np.ndarray) -> np.ndarray:
        """The times of these places in the flat arrays, if the schema has a clock."""
        assert self.time is not None and self.schema.seconds_per_tick is not None
        return self.time[events].astype(np.float64) * self.schema.seconds_per_tick

    def tail(self, most: int) -> Histories:
        """The last `most` events of each history."""
        return replace(self, start=np.maximum(self.start, self.stop - most))

    def gathered(self, events: np.ndarray, lengths: np.ndarray) -> Histories:
        """Copies of these places in the flat arrays, as histories of these `lengths`."""
        return replace(
            Histories.packed(self.item[events], lengths, self.features_at(events)),
            time=None if self.time is None else self.time[events],
            type=None if self.type is None else self.type[events],
            schema=self.schema,
        )

    def compact(self) -> Histories:
        """A copy that holds no other events."""
        return self.gathered(ranges(self.start, self.lengths), self.lengths)

    def where(self, keep: np.ndarray) -> Histories:
        """A copy with only some events. The mask `keep` is in the order of `events`."""
        lengths = np.diff(offsets_of(keep)[offsets_of(self.lengths)])
        return self.gathered(ranges(self.start, self.lengths)[keep], lengths)

    def events(self) -> np.ndarray:
        """The items of every history, one history after the other."""
        return self.item[ranges(self.start, self.lengths)]

    def keys(self, items: np.ndarray | None = None) -> np.ndarray:
        """For each of `events`, its history's number and its item in one integer: history << 32 | item.

        With `items`, the low half is `items[item]`.
        """
        low_half = self.events() if items is None else items[self.events()]
        history = owners(self.lengths).astype(np.int64)
        return (history << 32) | low_half

    def contain(self, items: np.ndarray) -> np.ndarray:
        """Whether each of `items` [histories, n] is in its own history. −1 is in none."""
        history = np.arange(len(items))[:, None]
        return np.isin((history << 32) | items, self.keys())

    def features_at(self, events: np.ndarray) -> dict[str, np.ndarray]:
        """Each feature's values for these places in the flat arrays."""
        return {name: column[events] for name, column in self.features.items()}

    def latest_events(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the last `most` events of non-empty histories lie, and which are real: [histories, length].

        A shorter history is padded on the left with its first event.
        """
        length = min(most, self.lengths.max())
        events = self.stop[:, None] + np.arange(-length, 0)
        first_event = self.start[:, None]
        return np.maximum(events, first_event), events >= first_event

    def latest(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """As `latest_events`, with the events' items in place of where they lie."""
        events, is_real = self.latest_events(most)
        return self.item[events], is_real

    def repeat_rate(self) -> float:
        """Of the events of a type to predict, the share whose item occurred earlier in the same history.

        Of more than two histories, the one with the most repeats is left out, since it may be a bot's.
        """
        keys = self.keys()
        is_repeat = np.ones(len(keys), bool)
        is_repeat[np.unique(keys, return_index=True)[1]] = False
        is_target = np.ones(len(keys), bool)
        if self.type is not None:
            is_target = self.schema.is_target(self.type[ranges(self.start, self.lengths)])
        targets = np.bincount(keys[is_target] >> 32, minlength=len(self))
        repeats = np.bincount(keys[is_target & is_repeat] >> 32, minlength=len(self))
        is_counted = np.ones(len(self), bool)
        if np.count_nonzero(self.lengths) > 2:
            is_counted[repeats.argmax()] = False
        return float(repeats[is_counted].sum() / max(targets[is_counted].sum(), 1))
