"""The one path of a request: look up its ids, find the top items, and let a reranker order them.

`Recommender`, `distgrow recommend` and the HTTP service all call `Pipeline.answer`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.data import recent
from distgrow.data.histories import Histories
from distgrow.data.ids import ExtendedIds, cast_where_exact
from distgrow.data.prepared import Prepared
from distgrow.distributed.communicator import Communicator
from distgrow.errors import UserError
from distgrow.rerank.second_stage import SecondStage
from distgrow.rescoring.rescored import RescoredModel
from distgrow.retrieval.first_stage import open_reranker
from distgrow.retrieval.id_lookup import IdLookup, Subjects
from distgrow.retrieval.loading import load_network, with_rescorer
from distgrow.retrieval.request import Request
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK, chunks
from distgrow.training.checkpoint import delivered_steps


@dataclass(frozen=True)
class RankedLists:
    """Lists of items, best first, each for one user or one item."""

    owner_ids: pa.Array  # [lists]
    item: np.ndarray  # [lists, k] positions in `item_ids`; −1 pads a list whose candidates ran out
    score: np.ndarray  # [lists, k]
    item_ids: ExtendedIds | pa.Array
    popular: np.ndarray | None = None  # [lists] whether its user has no known event; None for everyone's

    def table(self, owner_column: str = "user_id", item_column: str = "item_id") -> pa.Table:
        """A row for each listed item."""
        row, position = np.nonzero(self.item >= 0)
        columns = {
            owner_column: self.owner_ids.take(row),
            "rank": position + 1,
            item_column: self.item_ids.take(self.item[row, position]),
            "score": self.score[row, position],
        }
        if self.popular is not None:
            columns["popular"] = self.popular[row]
        return pa.table(columns)


@dataclass
class _RecentPopularity:
    """Each item's recent events, counted only when the first user without a history needs them."""

    data: Prepared

    @cached_property
    def _counts(self) -> np.ndarray:
        return recent.popularity(self.data)

    def __call__(self) -> np.ndarray:
        return self._counts


class Pipeline:
    """A run's model, and perhaps a reranker, loaded to answer requests.

    With several workers in `comm`, each holds a shard of the item table, and all must make the same requests.
    """

    def __init__(self, run: Run, reranker_run: Run | None = None, comm: Communicator | None = None) -> None:
        self.run = run
        delivered = run.delivered
        self.network, self.step = load_network(delivered, comm or Communicator())
        if delivered is not run:
            self.step = delivered_steps(run)[0]
        self._second_stage = None if reranker_run is None else SecondStage(open_reranker(reranker_run))
        self._model = with_rescorer(delivered, self.network)
        reads_unknown = isinstance(self._model, RescoredModel) and self._model.sources.recipe.history
        self.ids = IdLookup(delivered, keeps_unknown=reads_unknown)
        self._popularity = _RecentPopularity(run.data)
        self._whole_catalog = TopK(self._model, popularity=self._popularity)

    def answer(self, request: Request) -> Iterator[RankedLists]:
        """The request's lists, in the order of its users, a few thousand at a time."""
        subjects = self.ids.subjects(request)
        item_ids = subjects.item_ids
        allowed_beyond = _allowed_beyond(request, item_ids.beyond)
        top_k = self._top_k_for(request, has_other_candidates=bool(allowed_beyond.any()))
        k = min(request.k, len(item_ids))
        keep_seen = self.run.settings.data.keep_seen if request.keep_seen is None else request.keep_seen

        for chunk in chunks(subjects.histories, k):
            some = Subjects(subjects.user_ids[chunk], subjects.histories[chunk], item_ids)
            items, scores = self._rank(top_k, some, k, keep_seen, allowed_beyond)
            popular = None if request.is_for_everyone else self._is_popular(some.histories, items)
            yield RankedLists(some.user_ids, items, scores, item_ids, popular)

    def _is_popular(self, histories: Histories, items: np.ndarray) -> np.ndarray:
        """[users] whether each has no known event, and none of their own items on their list."""
        lists_own_items = (items >= len(self.ids.items.known)).any(axis=1)
        return (self.network.known.events_of(histories).lengths == 0) & ~lists_own_items

    def _top_k_for(self, request: Request, has_other_candidates: bool) -> TopK:
        if request.items is None and request.exclude is None:
            return self._whole_catalog
        allowed = None
        if request.items is not None:
            allowed = self.ids.known_items(
                request.items, lenient=request.lenient, needed=not has_other_candidates
            )
        excluded = None
        if request.exclude is not None:
            excluded = self.ids.known_items(request.exclude, lenient=request.lenient)
        return TopK(self._model, allowed, excluded, self._popularity)

    def _rank(
        self, top_k: TopK, subjects: Subjects, k: int, keep_seen: bool, allowed_beyond: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Items and their scores, [users, k]."""
        second_stage = self._second_stage
        candidates = k if second_stage is None else max(k, second_stage.candidates)
        items, scores = top_k.rank(subjects.histories, candidates, not keep_seen, allowed_beyond)
        if (scores == np.inf).any():  # top-k reports NaN as infinity
            raise UserError(f"The model in {self.run.path} gives NaN scores: its weights are damaged.")
        if second_stage is None:
            return items, scores
        known_events = self.network.known.events_of(subjects.histories)
        order = second_stage.reorder(subjects.user_ids, known_events, subjects.item_ids, items, scores, k)
        return np.take_along_axis(items, order, axis=1), np.take_along_axis(scores, order, axis=1)


def _allowed_beyond(request: Request, item_ids: pa.Array) -> np.ndarray:
    """Which of these items, which the catalog lacks, the request may be given."""
    if not len(item_ids):
        return np.empty(0, bool)
    allowed = item_ids.is_valid()
    if request.items is not None:
        allowed = pc.and_(allowed, pc.is_in(item_ids, cast_where_exact(request.items, item_ids.type)))
    if request.exclude is not None:
        allowed = pc.and_not(allowed, pc.is_in(item_ids, cast_where_exact(request.exclude, item_ids.type)))
    return allowed.to_numpy(zero_copy_only=False)
