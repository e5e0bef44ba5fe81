"""Histories that come without the times or the types that a model has learned with."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from distgrow.data.arrays import owners
from distgrow.data.histories import Histories
from distgrow.retrieval.run import Run

_SAMPLED_USERS = 2000
_SAMPLED_EVENTS = 50  # of each


@dataclass(frozen=True)
class Completer:
    """A function that gives histories the run's schema, and usual values for what they lack.

    Events without times are separate visits at the log's median gap, up to the model's newest event. Events
    without types have the most frequent of the types to predict.
    """

    run: Run

    def __call__(self, histories: Histories) -> Histories:
        """The histories lie end to end, and any times that they have are in seconds."""
        data = self.run.data
        schema = data.schema
        time = histories.time
        if schema.has_clock:
            schema = replace(schema, seconds_per_tick=1.0)
            if time is None:
                later_events = histories.stop[owners(histories.lengths)] - 1 - np.arange(len(histories.item))
                time = self.run.learned_until - self._usual_gap * later_events
        types = None if data.type is None else histories.type
        if data.type is not None and types is None:
            types = np.full(len(histories.item), self._usual_type, np.uint32)
        return _with_sorted_baskets(replace(histories, time=time, type=types, schema=schema))

    @cached_property
    def _sample(self) -> Histories:
        everyone = self.run.data.whole_histories()
        return everyone[:: max(1, len(everyone) // _SAMPLED_USERS)].tail(_SAMPLED_EVENTS).compact()

    @cached_property
    def _usual_gap(self) -> float:
        sample = self._sample
        gaps = np.diff(sample.seconds(np.arange(len(sample.item))))
        gaps = gaps[(np.diff(owners(sample.lengths)) == 0) & (gaps > 0)]
        return float(np.median(gaps)) if len(gaps) else 1.0

    @cached_property
    def _usual_type(self) -> int:
        sample = self._sample
        assert sample.type is not None
        codes, events = np.unique(sample.type[sample.schema.is_target(sample.type)], return_counts=True)
        return int(codes[events.argmax()]) if len(codes) else sample.schema.target_types[0]


def _with_sorted_baskets(histories: Histories) -> Histories:
    """In the order of the run's own baskets. That of a file's ids depends on what other ids it has."""
    time = histories.time
    if not histories.schema.baskets or time is None:
        return histories
    user = owners(histories.lengths)
    starts_basket = np.ones(len(time), bool)
    starts_basket[1:] = (time[1:] != time[:-1]) | (user[1:] != user[:-1])
    keys = (np.cumsum(starts_basket) << 32) | histories.item
    order = np.lexsort([keys] if histories.type is None else [histories.type, keys])
    return histories.gathered(order, histories.lengths)
