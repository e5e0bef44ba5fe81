"""Training batches with no padding.

An epoch shuffles the users, lays all their (event, next event) pairs end to end, and cuts that sequence into
rows of one length. So every event but a user's first is a target once an epoch, however long the history,
and a row may hold several users. A batch is a function of the seed and the step alone.

A basket is read in another random order in each epoch.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic

import numpy as np
from typing_extensions import TypeVar

from distgrow.data import event_codes, noise
from distgrow.data.arrays import containing, offsets_of
from distgrow.data.histories import Histories
from distgrow.data.visits import visit_bounds

if TYPE_CHECKING:
    from torch import Tensor

# A `Batch` lies on the host, and a `Batch[Tensor]` on a device.
Array = TypeVar("Array", np.ndarray, "Tensor", default=np.ndarray)

_COLUMNS = ("pairs", "segments", "weight", "keys")
_FEATURE_PREFIX = "features."
_RECENT_EVENTS = 10
_RECENCY_POWER = 0.5
# Primes above any basket's size, so that multiplying by one permutes the basket's places.
_PRIMES = 2**31 - np.array([1, 19, 61, 69, 85, 99, 105, 151, 159, 171, 225, 249, 295, 325, 379, 399])


@dataclass(frozen=True)
class Batch(Generic[Array]):
    """One worker's rows of a global batch. Each position holds an input event and its target."""

    pairs: Array  # [2, rows, length] each event's item, and the next event's
    segments: Array  # [rows, length]; a run of equal values in a row is one user's events
    weight: Array  # [rows, length] of each target in the loss; zero for the filler at an epoch's end
    keys: Array  # [rows, length] seeds of each target's random draws
    targets: int  # how many are not filler, over all workers
    step: int
    features: Mapping[str, Array] = field(default_factory=dict)  # each [rows, length, ...], of the inputs

    @property
    def item(self) -> Array:
        return self.pairs[0]

    @property
    def target(self) -> Array:
        return self.pairs[1]

    def arrays(self) -> dict[str, Array]:
        """Every column by name, the features among them."""
        arrays = {name: getattr(self, name) for name in _COLUMNS}
        for name, column in self.features.items():
            arrays[_FEATURE_PREFIX + name] = column
        return arrays

    @staticmethod
    def of_arrays(arrays: Mapping[str, Array], targets: int, step: int) -> Batch[Array]:
        """The inverse of `arrays`."""
        columns = {name: arrays[name] for name in _COLUMNS}
        features = {
            name.removeprefix(_FEATURE_PREFIX): column
            for name, column in arrays.items()
            if name.startswith(_FEATURE_PREFIX)
        }
        return Batch(**columns, targets=targets, step=step, features=features)


def _recency_weight(later_events: np.ndarray) -> np.ndarray:
    """A target's weight, given how many of its user's events come after it.

    A model is asked what follows the end of a history, for light and heavy users alike. So the old events
    of heavy users count for less.
    """
    return (1 + later_events / _RECENT_EVENTS) ** -_RECENCY_POWER


class Batches:
    """The batch of every training step: about `size` targets over all workers, in rows of `length`."""

    def __init__(
        self, histories: Histories, length: int, size: int, seed: int, with_event_codes: bool = False
    ) -> None:
        self._with_event_codes = with_event_codes
        self._histories = histories
        self._length = length
        self._seed = seed
        user_targets = histories.lengths - 1
        user_targets = user_targets[user_targets > 0]
        self.targets = int(user_targets.sum())  # of an epoch
        self._rows = -(-self.targets // length)  # of an epoch
        rows_per_step = max(1, size // length)
        self.steps_per_epoch = -(-self._rows // rows_per_step)
        summed_weights = np.cumsum(_recency_weight(np.arange(user_targets.max())))
        self._mean_weight = summed_weights[user_targets - 1].sum() / self.targets
        self._epoch = -1

    def _shuffle(self, epoch: int) -> None:
        rng = np.random.default_rng([self._seed, epoch])
        lengths = self._histories.lengths
        self._users = rng.permutation(np.flatnonzero(lengths > 1).astype(np.uint32))
        self._first_pair = offsets_of(lengths[self._users] - 1)  # of each user, in the epoch's sequence
        self._row_order = rng.permutation(self._rows)
        self._epoch = epoch

    def batch(self, step: int, worker: int = 0, workers: int = 1) -> Batch:
        """One worker's part of a step's batch. A worker for whom no row is left gets a row of filler."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch)
        rows = self._row_order[step_in_epoch :: self.steps_per_epoch]
        targets = int(np.minimum(self._length, self.targets - rows * self._length).sum())
        own_rows = rows[worker::workers] if worker < len(rows) else np.array([self._rows])

        pair = own_rows[:, None] * self._length + np.arange(self._length)
        is_real = pair < self.targets
        # Filler repeats a real pair, so it touches no row of the table that the batch would not touch.
        pair = np.where(is_real, pair, rows[0] * self._length)
        segments = containing(self._first_pair, pair)
        histories = self._histories[self._users[segments]]
        place = histories.start + pair - self._first_pair[segments]
        event = self._event_at(histories, place)
        following = self._event_at(histories, place + 1)

        features = histories.features_at(event)
        if self._with_event_codes:
            features[event_codes.FEATURE] = event_codes.event_codes(histories, place, event, following)
        recency = _recency_weight(histories.stop - 2 - place)
        return Batch(
            pairs=histories.item[np.stack([event, following])],
            segments=segments,
            weight=np.where(is_real, recency / self._mean_weight, 0).astype(np.float32),
            keys=noise.mix(noise.mix(pair, self._seed), step).view(np.int64),
            targets=targets,
            step=step,
            features=features,
        )

    def _event_at(self, histories: Histories, places: np.ndarray) -> np.ndarray:
        """The events that this epoch reads at these places."""
        if not histories.schema.baskets:
            return places
        start, stop = visit_bounds(histories, places)
        in_basket = stop - start > 1
        start = start[in_basket]
        size = stop[in_basket] - start
        key = (noise.mix(start, self._seed + (self._epoch << 31)) >> np.uint64(32)).astype(np.int64)
        factor = _PRIMES[key % len(_PRIMES)]
        events = places.copy()
        events[in_basket] = start + (factor * (places[in_basket] - start) + key // len(_PRIMES)) % size
        return events
