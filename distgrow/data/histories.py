"""Users' event sequences, as views of one flat array of items."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distgrow.data.arrays import offsets_of, owners, ranges


@dataclass(frozen=True)
class Histories:
    """History h is `item[start[h]:stop[h]]`, oldest event first."""

    item: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    @staticmethod
    def packed(item: np.ndarray, lengths: np.ndarray) -> Histories:
        offsets = offsets_of(lengths)
        return Histories(item, offsets[:-1], offsets[1:])

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, which: slice | np.ndarray) -> Histories:
        return Histories(self.item, self.start[which], self.stop[which])

    @property
    def lengths(self) -> np.ndarray:
        return self.stop - self.start

    def share(self, worker: int, workers: int) -> Histories:
        """Consecutive histories, which hold about an equal part of the events."""
        low, high = np.searchsorted(self.start, np.array([worker, worker + 1]) * len(self.item) / workers)
        return self[low:high]

    def keys(self, items: np.ndarray | None = None) -> np.ndarray:
        """A number for each event, from its history's and its item, or what `items` has for that."""
        events = self.events()
        return owners(self.lengths).astype(np.int64) << 32 | (events if items is None else items[events])

    def events(self) -> np.ndarray:
        """The items of every history, one history after the other."""
        return self.item[ranges(self.start, self.lengths)]

    def latest(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """The last events of non-empty histories, aligned right: items and which of them are real, [H, L]."""
        places = self.stop[:, None] + np.arange(-min(most, self.lengths.max()), 0)
        return self.item[np.maximum(places, self.start[:, None])], places >= self.start[:, None]

    def repeat_rate(self) -> float:
        """The share of events whose item its user had met before, without the user who repeats most."""
        pairs = np.sort(self.keys())
        repeats = np.bincount(pairs[1:][pairs[1:] == pairs[:-1]] >> 32, minlength=len(self))
        others = np.arange(len(self)) != (repeats.argmax() if np.count_nonzero(self.lengths) > 2 else -1)
        return float(repeats[others].sum() / max(self.lengths[others].sum(), 1))
