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
    """The earlier events of each list's user."""

    histories: Histories  # one for each list
    ids: pa.Array  # of the items that the histories number
    timed: bool  # whether each history has been cut at its list's time

    @staticmethod
    def of(log: Prepared, user: np.ndarray, user_ids: pa.Array, time: pa.ChunkedArray | None) -> ListHistory:
        """For lists with these times, and these users: places in `user_ids`, or −1 for a blank."""
        log_user_of = np.append(IdIndex(log.user_ids).find(user_ids), -1)
        log_user = log_user_of[user].astype(np.int64)
        start = log.offsets[log_user]
        stop = log.offsets[log_user + 1]
        timed = time is not None and "time" in log.events.column_names
        if timed:
            stop = _first_events_from(log, log_user, time)
        is_known = log_user >= 0
        histories = Histories(log.item, np.where(is_known, start, 0), np.where(is_known, stop, 0))
        return ListHistory(histories, log.item_ids, timed)

    @property
    def index(self) -> IdIndex:
        return IdIndex(self.ids)

    def take(self, which: np.ndarray) -> ListHistory:
        """That of the lists with these numbers."""
        return replace(self, histories=self.histories[which])

    def latest(self, most: int, candidates: np.ndarray) -> np.ndarray:
        """[lists, at most `most`] each history's last items, newest first, then −1.

        `candidates` [lists, n] are the lists' own items, as places in `ids`, or −1.
        """
        histories = self.histories
        reach = most
        while True:  # look further back until each list has enough events that are not on its candidates
            ages = np.arange(min(reach, histories.lengths.max()))
            events = histories.stop[:, None] - 1 - ages
            items = np.where(events >= histories.start[:, None], histories.item[events.clip(0)], -1)
            if not self.timed:
                is_candidate = (items[:, :, None] == candidates[:, None]).any(2)
                items[is_candidate] = -1
            has_enough = (items >= 0).sum(1) >= most
            has_no_more = histories.lengths <= reach
            if (has_enough | has_no_more).all():
                break
            reach *= 2
        gaps_last = np.argsort(items < 0, 1, kind="stable")
        return np.take_along_axis(items, gaps_last, 1)[:, :most]


def _first_events_from(log: Prepared, user: np.ndarray, time: pa.ChunkedArray) -> np.ndarray:
    """For each list, the place in the log of its user's first event that is not before its time."""
    event_times, list_times = _time_ranks(log.events["time"], time)
    event_user = owners(np.diff(log.offsets)).astype(np.int64)
    # The log is sorted by user and then by time, and so are these keys.
    return np.searchsorted((event_user << 32) | event_times, (user << 32) | list_times)


def _time_ranks(of_events: pa.ChunkedArray, of_lists: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """The times of the events and of the lists, as small numbers that compare as the times do."""
    if clocks.is_number(of_events.type) != clocks.is_number(of_lists.type):
        raise UserError(
            f"Cannot compare the lists' times, like {of_lists[0]}, with the history's, like {of_events[0]}."
        )
    clocks.check_same_unit({"the lists": of_lists, "the history": of_events})
    beyond_nanoseconds = times.beyond_nanoseconds(of_events) or times.beyond_nanoseconds(of_lists)
    common_type = times.common_type([of_events.type, of_lists.type], beyond_nanoseconds)
    chunks = times.cast(of_events, common_type).chunks + times.cast(of_lists, common_type).chunks
    ranks = pc.rank(pa.chunked_array(chunks, common_type), tiebreaker="dense").to_numpy().astype(np.int64)
    return ranks[: len(of_events)], ranks[len(of_events) :]
