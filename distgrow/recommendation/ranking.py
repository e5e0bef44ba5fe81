"""Top-k lists for any number of histories, in bounded memory. Evaluation and recommendation share it."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from distgrow.data.histories import Histories
from distgrow.model.network import Network

if TYPE_CHECKING:
    from distgrow.memory.mixture import Mixture

_USERS, _EVENTS, _RESULTS = 4096, 1 << 23, 1 << 21  # the most that a chunk holds of each


def chunks(histories: Histories, k: int) -> Iterator[slice]:
    cost = np.cumsum(np.maximum(histories.lengths / _EVENTS, max(1 / _USERS, k / _RESULTS)))
    first = 0
    while first < len(histories):
        last = int(np.searchsorted(cost, cost[first] + 1))
        yield slice(first, last)
        first = last


class Ranker:
    def __init__(self, model: "Network | Mixture", items: np.ndarray | None = None) -> None:
        """With `items`, only those are ever ranked."""
        self._model, self._allowed = model, model.tree.reaching(items)

    @cached_property
    def _popular(self) -> tuple[np.ndarray, np.ndarray]:
        tree = self._model.tree
        counts = tree.count[tree.row] + 1
        items = np.flatnonzero(self._allowed[tree.row])
        items = items[np.argsort(-counts[items], kind="stable")]
        return items, np.log(counts[items] / counts.sum(dtype=np.float64))

    def rank(self, histories: Histories, k: int, drop_seen: bool) -> tuple[np.ndarray, np.ndarray]:
        """Items and log probabilities [histories, k]. An empty history gets the most popular items."""
        known = histories.lengths > 0
        items, scores = np.full((len(histories), k), -1), np.full((len(histories), k), -np.inf, np.float32)
        if not known.all():
            popular, shares = (column[:k] for column in self._popular)
            items[:, : len(popular)], scores[:, : len(popular)] = popular, shares
        if len(users := np.flatnonzero(known)):
            # Users whose last items are neighbours read the same rows, while those are in cache.
            users = users[np.argsort(self._model.tree.row[histories.item[histories.stop[users] - 1]])]
            items[users], scores[users] = self._model.top_k(histories[users], k, drop_seen, self._allowed)
        return items, scores
