"""What each list's user did before it.

A log of events usually holds the lists' own clicks too, and those are the labels. Where lists and log both
have times, a history ends strictly before its list. Otherwise it loses every event on the list's candidates.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import clocks, times
from distgrow.data.arrays import owners
from distgrow.data.histories import Histories
from distgrow.data.ids import IdIndex
from distgrow.data.prepared import Prepared
from distgrow.errors import UserError


@dataclass(frozen=True)
class ListHistory:
    histories: Histories  # one for each list
    ids: pa.Array  # of their items
    timed: bool

    @staticmethod
    def of(log: Prepared, user: np.ndarray, user_ids: pa.Array, time: pa.ChunkedArray | None) -> ListHistory:
        found = np.append(IdIndex(log.user_ids).find(user_ids), -1)[user].astype(np.int64)
        start, stop = log.offsets[found], log.offsets[found + 1]
        timed = time is not None and "time" in log.events.column_names
        if timed:
            moments = _moments(log.events["time"], time)
            events = owners(np.diff(log.offsets)).astype(np.int64) << 32 | moments[: len(log.item)]
            stop = np.searchsorted(events, found << 32 | moments[len(log.item) :])
        return ListHistory(
            Histories(log.item, start * (found >= 0), stop * (found >= 0)), log.item_ids, timed
        )

    @property
    def index(self) -> IdIndex:
        return IdIndex(self.ids)

    def take(self, which: np.ndarray) -> ListHistory:
        return replace(self, histories=self.histories[which])

    def latest(self, most: int, candidates: np.ndarray) -> np.ndarray:
        """[lists, at most `most`] items, newest first, then −1. `candidates` are places in `ids`, or −1."""
        histories, reach = self.histories, most
        while True:
            places = histories.stop[:, None] - 1 - np.arange(min(reach, histories.lengths.max()))
            items = np.where(places >= histories.start[:, None], histories.item[places.clip(0)], -1)
            if not self.timed:
                items[(items[:, :, None] == candidates[:, None]).any(2)] = -1
            if (((items >= 0).sum(1) >= most) | (histories.lengths <= reach)).all():
                return np.take_along_axis(items, np.argsort(items < 0, 1, kind="stable"), 1)[:, :most]
            reach *= 2


def _moments(of_events: pa.ChunkedArray, of_lists: pa.ChunkedArray) -> np.ndarray:
    """The times of the events and then of the lists, as small numbers in the same order."""
    if clocks.is_number(of_events.type) != clocks.is_number(of_lists.type):
        raise UserError(
            f"Cannot compare the lists' times, like {of_lists[0]}, with the history's, like {of_events[0]}."
        )
    clocks.check_same_unit({"the lists": of_lists, "the history": of_events})
    far = times.beyond_nanoseconds(of_events) or times.beyond_nanoseconds(of_lists)
    kind = times.common_type([of_events.type, of_lists.type], far)
    chunks = [chunk for each in (of_events, of_lists) for chunk in times.cast(each, kind).chunks]
    return pc.rank(pa.chunked_array(chunks, kind), tiebreaker="dense").to_numpy().astype(np.int64)
