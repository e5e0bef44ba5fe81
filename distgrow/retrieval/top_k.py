"""Top-k lists for any number of histories, in bounded memory. Evaluation and recommendation share it."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from distgrow.data.arrays import largest
from distgrow.data.histories import Histories
from distgrow.model.retrieval_model import RetrievalModel

if TYPE_CHECKING:
    from distgrow.rescoring.rescored import RescoredModel

_USERS, _EVENTS, _RESULTS = 4096, 1 << 23, 1 << 21  # the most that a chunk holds of each


def chunks(histories: Histories, k: int) -> Iterator[slice]:
    cost = np.cumsum(np.maximum(histories.lengths / _EVENTS, max(1 / _USERS, k / _RESULTS)))
    first = 0
    while first < len(histories):
        last = int(np.searchsorted(cost, cost[first] + 1))
        yield slice(first, last)
        first = last


class TopK:
    def __init__(
        self,
        model: "RetrievalModel | RescoredModel",
        items: np.ndarray | None = None,
        excluded: np.ndarray | None = None,
        popularity: Callable[[], np.ndarray] | None = None,
    ) -> None:
        """With `items`, only those are ever ranked. `popularity` gives each item a count above zero."""
        tree = model.tree
        self._model, self._allowed = model, tree.reaching(items)
        if excluded is not None:
            self._allowed = self._allowed.copy()
            self._allowed[tree.row[excluded]] = False
        self._popularity = popularity or (lambda: tree.count[tree.row] + 1)
        self._popular = np.empty(0, np.int64), np.empty(0)

    def popular(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Items and the logs of their shares."""
        if len(self._popular[0]) < k:
            counts, allowed = self._popularity(), self._allowed[self._model.tree.row]
            items = largest(counts * allowed, k)
            items = items[allowed[items]]
            self._popular = items, np.log(counts[items] / counts.sum(dtype=np.float64))
        return self._popular[0][:k], self._popular[1][:k]

    def rank(self, histories: Histories, k: int, drop_seen: bool) -> tuple[np.ndarray, np.ndarray]:
        """Items and log probabilities [histories, k]. An empty history gets the most popular items."""
        known = histories.lengths > 0
        items, scores = np.full((len(histories), k), -1), np.full((len(histories), k), -np.inf, np.float32)
        if not known.all():
            popular, shares = self.popular(k)
            items[:, : len(popular)], scores[:, : len(popular)] = popular, shares
        if len(users := np.flatnonzero(known)):
            # Users whose last items are neighbours read the same rows, while those are in cache.
            users = users[np.argsort(self._model.tree.row[histories.item[histories.stop[users] - 1]])]
            items[users], scores[users] = self._model.top_k(histories[users], k, drop_seen, self._allowed)
        return items, scores
