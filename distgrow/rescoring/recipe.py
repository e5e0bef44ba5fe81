"""What a rescorer is made of, which follows from what its log has."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distgrow.data.arrays import owners
from distgrow.data.histories import Histories

_PACE_SHARE = 0.1  # of a log's events
_PACE_WITHOUT_CLOCK = 16.0  # events
_RECENT_HALF_LIFE = 0.25  # of the recent transitions, in paces
_SAMPLED_USERS = 20_000
_SAMPLED_EVENTS = 200  # of each, for the weights of types
_CONVERSION_EVENTS = 10  # within which an event counts as having led to another on its item
_MOST_TYPES = 64


class Decay(NamedTuple):
    """Weights that halve with the age of events. Both fields are in seconds."""

    now: float
    half_life: float


@dataclass(frozen=True)
class Recipe:
    """The sources and the evidence of a rescorer. The defaults give the transitions of all time alone."""

    # The unit of every age and half-life: the seconds in which the log had its last tenth of events.
    pace: float = _PACE_WITHOUT_CLOCK
    history: bool = False  # the user's whole history, and statistics of the items
    trends: bool = False  # counts that fade by the clock
    content: bool = False  # the item table or the item vectors
    # Each type's code, and how often an event of it leads to a wanted event on the same item.
    type_weights: tuple[tuple[int, float], ...] = ()

    def recent(self, now: float | None) -> Decay | None:
        """How the recent transitions fade, if there are any."""
        if not self.trends or now is None:
            return None
        return Decay(now, _RECENT_HALF_LIFE * self.pace)

    def weights_of(self, types: np.ndarray) -> np.ndarray:
        """The weight of each of these types. One that the log did not have gets the mean."""
        codes, weights = (np.array(column) for column in zip(*self.type_weights, strict=True))
        places = np.searchsorted(codes, types).clip(max=len(codes) - 1)
        return np.where(codes[places] == types, weights[places], weights.mean())


def pace_of(usual: Histories) -> float:
    """As in `Recipe`, from a sample of the log's users."""
    if not usual.schema.has_clock:
        return _PACE_WITHOUT_CLOCK
    sample = usual[:: max(1, len(usual) // _SAMPLED_USERS)].compact()
    seconds = sample.seconds(np.arange(len(sample.item)))
    distinct = np.unique(seconds)
    if len(distinct) < 2:
        return 1.0
    return float(distinct[-1] - min(np.quantile(seconds, 1 - _PACE_SHARE), distinct[-2]))


def type_weights_of(training: Histories) -> tuple[tuple[int, float], ...]:
    """As in `Recipe`, for the most frequent types, in the order of their codes."""
    sample = training[:: max(1, len(training) // _SAMPLED_USERS)].tail(_SAMPLED_EVENTS).compact()
    if sample.type is None:
        return ()
    keys = (owners(sample.lengths).astype(np.int64) << 32) | sample.item
    is_target = sample.schema.is_target(sample.type)
    converts = np.zeros(len(keys), bool)
    for distance in range(1, _CONVERSION_EVENTS + 1):
        converts[:-distance] |= (keys[:-distance] == keys[distance:]) & is_target[distance:]

    codes, type_of_event, events = np.unique(sample.type, return_inverse=True, return_counts=True)
    weights = (np.bincount(type_of_event, converts) + converts.mean()) / (events + 1)
    frequent = np.sort(np.argsort(-events, kind="stable")[:_MOST_TYPES])
    return tuple(zip(codes[frequent].tolist(), weights[frequent].tolist(), strict=True))
