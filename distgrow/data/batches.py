"""Training batches with no padding.

An epoch lays all users' (event, next event) pairs end to end in a shuffled order of users and cuts the
line into rows of one length. So every event but a user's first is a target once an epoch, however long the
history, and a row may hold several users. A batch is a function of the seed and the step alone.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from distgrow.data import noise
from distgrow.data.arrays import containing, offsets_of
from distgrow.data.histories import Histories


@dataclass(frozen=True)
class Batch:
    """One worker's rows of a global batch. Arrays are [rows, length], on the host or on a device."""

    pairs: Any  # [2, rows, length] each event's item, and the next, which is its target
    user: Any  # attention stays within a run of equal values
    weight: Any  # of each target in the loss; zero for the filler at an epoch's end
    keys: Any  # of each target's random draws
    targets: int  # real ones, over all workers
    step: int

    @property
    def item(self) -> Any:
        return self.pairs[0]

    @property
    def target(self) -> Any:
        return self.pairs[1]


RECENT, FADE = 10, 0.5


def _recency(later: np.ndarray) -> np.ndarray:
    """A target's weight, given how many of its user's come after it.

    A model is asked what follows the end of a history, for light and heavy users alike.
    """
    return (1 + later / RECENT) ** -FADE


class Batches:
    def __init__(self, histories: Histories, length: int, size: int, seed: int) -> None:
        self._histories, self._length, self._seed = histories, length, seed
        pairs = histories.lengths - 1
        pairs = pairs[pairs > 0]
        self.targets = int(pairs.sum())
        self._rows = -(-self.targets // length)
        self.steps_per_epoch = -(-self._rows // max(1, size // length))
        self._mean_weight = np.cumsum(_recency(np.arange(pairs.max())))[pairs - 1].sum() / self.targets
        self._epoch = -1

    def _shuffle(self, epoch: int) -> None:
        rng = np.random.default_rng([self._seed, epoch])
        lengths = self._histories.lengths
        self._users = rng.permutation(np.flatnonzero(lengths > 1).astype(np.uint32))
        self._line = offsets_of(lengths[self._users] - 1)
        self._row_order = rng.permutation(self._rows)
        self._epoch = epoch

    def batch(self, step: int, worker: int = 0, workers: int = 1) -> Batch:
        epoch, number = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._shuffle(epoch)
        rows = self._row_order[number :: self.steps_per_epoch]
        targets = int(np.minimum(self._length, self.targets - rows * self._length).sum())
        mine = rows[worker::workers] if worker < len(rows) else np.array([self._rows])
        places = mine[:, None] * self._length + np.arange(self._length)
        real = places < self.targets
        # Filler repeats a real pair, so it touches no row of the table that the batch would not touch.
        places = np.where(real, places, rows[0] * self._length)
        user = containing(self._line, places)
        users = self._histories[self._users[user]]
        event = users.start + places - self._line[user]
        keys = noise.mix(noise.mix(places, self._seed), step).view(np.int64)
        weight = (real * _recency(users.stop - 2 - event) / self._mean_weight).astype(np.float32)
        return Batch(users.item[np.stack([event, event + 1])], user, weight, keys, targets, step)
