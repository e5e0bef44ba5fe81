"""Top-k lists for any number of histories, in bounded memory. Evaluation and recommendation share it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from distgrow.data.arrays import largest
from distgrow.data.histories import Histories
from distgrow.model.retrieval_model import RetrievalModel

if TYPE_CHECKING:  # the rescorer needs Numba, which the network alone may not
    from distgrow.rescoring.rescored import RescoredModel

# About the most that a chunk holds.
_CHUNK_USERS = 1024
_CHUNK_EVENTS = 1 << 23
_CHUNK_RESULTS = 1 << 21


def chunks(histories: Histories, k: int) -> Iterator[slice]:
    """Consecutive histories that can be ranked at once."""
    # Each history fills a share of a chunk, by whichever of the three limits it comes nearest to.
    least_share = max(1 / _CHUNK_USERS, k / _CHUNK_RESULTS)
    filled = np.cumsum(np.maximum(histories.lengths / _CHUNK_EVENTS, least_share))
    start = 0
    while start < len(histories):
        stop = int(np.searchsorted(filled, filled[start] + 1))
        yield slice(start, stop)
        start = stop


class TopK:
    """A model's top-k search among a fixed set of candidates, with popular items for empty histories."""

    def __init__(
        self,
        model: RetrievalModel | RescoredModel,
        items: np.ndarray | None = None,
        excluded: np.ndarray | None = None,
        popularity: Callable[[], np.ndarray] | None = None,
    ) -> None:
        """The candidates are `items`, or else the whole catalog, without the `excluded`.

        `popularity` gives each item a count above zero. By default that comes from the training events.
        """
        self._model = model
        self._popularity = popularity
        self._allowed = model.tree.reaching(items)  # [rows of the table]
        if excluded is not None:
            self._allowed = self._allowed.copy()
            self._allowed[model.tree.row[excluded]] = False
        # The longest popular list so far.
        self._popular = (np.empty(0, np.int64), np.empty(0))

    def rank(
        self, histories: Histories, k: int, drop_seen: bool, allowed_beyond: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Items and their log probabilities, [histories, k]. −1 pads a list whose candidates ran out.

        `allowed_beyond` is a mask of the histories' items beyond the catalog, counted from its end.
        """
        items = np.full((len(histories), k), -1)
        scores = np.full((len(histories), k), -np.inf, np.float32)
        users = np.flatnonzero(histories.lengths > 0)
        if len(users) < len(histories):
            popular_items, log_shares = self._most_popular(k)
            items[:, : len(popular_items)] = popular_items
            scores[:, : len(popular_items)] = log_shares
        if len(users) > 0:
            # Users whose last items are neighbours read the same rows, while those are in cache.
            last_items = histories.item[histories.stop[users] - 1]
            users = users[np.argsort(self._model.tree.row.take(last_items, mode="clip"))]
            search = (histories[users], k, drop_seen, self._allowed)
            if isinstance(self._model, RetrievalModel):
                items[users], scores[users] = self._model.top_k(*search)
            else:
                items[users], scores[users] = self._model.top_k(*search, allowed_beyond)
        return items, scores

    def _most_popular(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to k candidates, and the logs of their shares of all events."""
        items, log_shares = self._popular
        if len(items) < k:
            tree = self._model.tree
            counts = tree.count[tree.row] + 1 if self._popularity is None else self._popularity()
            allowed = self._model.known.rows_among(self._allowed)[tree.row]  # [items]
            items = largest(np.where(allowed, counts, 0), k)
            items = items[allowed[items]]
            log_shares = np.log(counts[items] / counts.sum(dtype=np.float64))
            self._popular = (items, log_shares)
        return items[:k], log_shares[:k]
