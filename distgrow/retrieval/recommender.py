"""A trained model, in the user's own ids."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distgrow.caller_state import PickledWhole, entry_point
from distgrow.data import account, ids, preparing, recent, sources
from distgrow.data.arrays import offsets_of
from distgrow.data.histories import Histories
from distgrow.data.prepared import Prepared
from distgrow.data.request import ReadRequest
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.topk import log_probabilities
from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.rerank.reranker import Reranker
from distgrow.retrieval import representations
from distgrow.retrieval.loading import load_network, with_rescorer
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK, chunks
from distgrow.storage.run_folder import RunFolder

_LEAST_SCORE = -40.0


@dataclass
class _Popularity:
    """Counted at the first user who needs it."""

    data: Prepared

    @cached_property
    def _counts(self) -> np.ndarray:
        return recent.popularity(self.data)

    def __call__(self) -> np.ndarray:
        return self._counts


class Recommender(PickledWhole):
    """What `distgrow.train` and `distgrow.load` return."""

    def __init__(self, run: Run, comm: Communicator | None = None, reranker: Run | None = None) -> None:
        """With a team, every worker holds a shard and must make the same requests."""
        self.run, (self.network, self.step) = run, load_network(run, comm or Communicator())
        self._reranker = None
        if reranker:
            self._reranker = open_reranker(reranker)
            self._reranker.warn_if_unused()
        self._model = with_rescorer(run, self.network)
        self._popularity = _Popularity(run.data)
        self._ranker = TopK(self._model, popularity=self._popularity)
        self.users, self.items = ids.IdIndex(run.data.user_ids), ids.IdIndex(run.data.item_ids)
        self._everyone = Histories(run.data.item, run.data.offsets[:-1], run.data.offsets[1:])

    @property
    def data(self) -> Prepared:
        return self.run.data

    def embed(self, items: np.ndarray) -> Tensor:
        return self.network.embed(items)

    def recommend(self, users: Any = None, k: int = 10, **options: Any) -> pa.Table:
        """A table of `user_id, rank, item_id, score`. The options are those of `stream`."""
        return pa.concat_tables(self.stream(users, k, **options))

    @entry_point
    def stream(
        self,
        users: Any = None,
        k: int = 10,
        *,
        history: sources.Log = None,
        items: Any = None,
        exclude: Any = None,
        keep_seen: bool | None = None,
        **reading: Any,
    ) -> Iterator[pa.Table]:
        """Recommendations, a few thousand users at a time.

        They are for `users` (ids, or a file of them), or the users of the log `history`, or else everyone.
        `items` and `exclude` (ids, or files) limit the candidates. `score` is the log probability of the next
        item. With `users` or `history`, the column `popular` marks those who have no known event. `reading`
        takes `user_column`, `item_column`, `time_column`, `time_format` and `separator`.
        """
        if users is not None and history is not None:
            raise UserError("Give users or a history, not both.")
        request = request_for(self.run, history, reading)
        k = self._checked(k)
        if history is None:
            names, histories = self._stored(users, request)
        else:
            names, histories = self._brought(
                history if isinstance(history, Prepared) else read_history(request)
            )
        if strangers := int((histories.lengths == 0).sum()):
            logger.warning(
                "%d of %d users have no known event, and get recently popular items.", strangers, len(names)
            )
        ranker = self.ranker(*self._limits(items, exclude, request))
        for chunk in chunks(histories, k):
            found, scores = self.rank(ranker, histories[chunk], k, keep_seen, names[chunk])
            table, user = self._listed("user_id", names[chunk], "item_id", found, scores)
            marked = users is not None or history is not None
            yield table.append_column("popular", [(histories[chunk].lengths == 0)[user]]) if marked else table

    def similar(self, items: Any = None, k: int = 10, **options: Any) -> pa.Table:
        """A table of `item_id, rank, similar_item_id, score`, by the cosine of the items' vectors."""
        return pa.concat_tables(self.stream_similar(items, k, **options))

    @entry_point
    def stream_similar(
        self, items: Any = None, k: int = 10, *, item_column: str | None = None, separator: str | None = None
    ) -> Iterator[pa.Table]:
        request = request_for(self.run, None, {"item_column": item_column, "separator": separator})
        asked = np.arange(len(self.items.known)) if items is None else self._known_items(items, request)
        for some, found, scores in representations.nearest(self.network, asked, self._checked(k)):
            yield self._listed("item_id", self.items.known.take(some), "similar_item_id", found, scores)[0]

    def item_vectors(self) -> pa.Table:
        """`item_id, vector`: what the encoder reads for each item."""
        return pa.concat_tables(self.stream_vectors("item"))

    def user_vectors(self) -> pa.Table:
        """`user_id, vector`: what the encoder makes of each user's history."""
        return pa.concat_tables(self.stream_vectors("user"))

    @entry_point
    def stream_vectors(self, role: str) -> Iterator[pa.Table]:
        index = self.items if role == "item" else self.users
        parts = (
            representations.of_items(self.network)
            if role == "item"
            else representations.of_users(self.network, self._everyone)
        )
        for some, matrix in parts:
            column = pa.FixedSizeListArray.from_arrays(matrix.numpy().ravel(), matrix.shape[1])
            yield pa.table({f"{role}_id": index.known[some], "vector": column})

    def ranker(self, items: np.ndarray | None, excluded: np.ndarray | None) -> TopK:
        if items is None and excluded is None:
            return self._ranker
        return TopK(self._model, items, excluded, self._popularity)

    def rank(
        self,
        ranker: TopK,
        histories: Histories,
        k: int,
        keep_seen: bool | None,
        users: pa.Array | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        keep_seen = self.run.settings.data.keep_seen if keep_seen is None else keep_seen
        second = self._reranker
        found, scores = ranker.rank(histories, max(k, second.candidates if second else 0), not keep_seen)
        if (scores == np.inf).any():
            raise UserError(f"The model in {self.run.path} gives NaN scores: its weights are damaged.")
        if second is None:
            return found, scores
        names = pa.nulls(len(found), pa.int64()) if users is None else users
        places = second.reorder(names, histories, self.items.known, found, scores, k)
        return np.take_along_axis(found, places, 1), np.take_along_axis(scores, places, 1)

    @torch.inference_mode()
    def scores(self, histories: Histories, items: np.ndarray) -> np.ndarray:
        """The network's log probabilities of items [users, n], or popularity's for an empty history.

        An item of −1 scores as one without events does there.
        """
        tree, known = self.network.tree, histories.lengths > 0
        counts = np.where(items >= 0, tree.count[tree.row[items]], 0)
        scores = np.log((counts + 1) / (tree.events[tree.top_groups].sum() + len(tree.row)))
        if known.any():
            found = log_probabilities(self.network.table, self.network.search(histories[known]), items[known])
            scores[known] = np.where(items[known] >= 0, np.maximum(found, _LEAST_SCORE), scores[known])
        return scores

    def histories_of(self, users: np.ndarray) -> Histories:
        """A user of −1 has an empty one."""
        histories = self._everyone[users]
        return Histories(
            histories.item, histories.start, np.where(users < 0, histories.start, histories.stop)
        )

    def _checked(self, k: int) -> int:
        if k < 1:
            raise UserError(f"k must be at least 1, not {k}.")
        return min(k, len(self.items.known))

    def _listed(
        self, owner: str, names: pa.Array, listed: str, found: np.ndarray, scores: np.ndarray
    ) -> tuple[pa.Table, np.ndarray]:
        row, place = np.nonzero(found >= 0)
        columns = [names.take(row), place + 1, self.items.known.take(found[row, place]), scores[row, place]]
        return pa.table(columns, names=[owner, "rank", listed, "score"]), row

    def _stored(self, users: Any, request: ReadRequest) -> tuple[pa.Array, Histories]:
        if users is None:
            return self.users.known, self._everyone
        names = given_ids(users, "user", request)
        if not len(names):
            raise UserError("No user ids were given.")
        found = self.users.find(names)
        as_stored = names.type != self.users.known.type and found.min() >= 0
        return (self.users.known.take(found) if as_stored else names), self.histories_of(found)

    def _brought(self, log: Prepared) -> tuple[pa.Array, Histories]:
        item = self.items.find(log.item_ids).astype(np.int32)[log.item]
        if unknown := int((item < 0).sum()):
            logger.warning("%d of %d events are of items that the model does not know.", unknown, len(item))
        offsets = offsets_of(item >= 0)[log.offsets]
        return log.user_ids, Histories(item[item >= 0], offsets[:-1], offsets[1:])

    def _limits(
        self, items: Any, exclude: Any, request: ReadRequest
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        allowed = None if items is None else self._known_items(items, request)
        return allowed, None if exclude is None else self._known_items(exclude, request, needed=False)

    def _known_items(self, items: Any, request: ReadRequest, needed: bool = True) -> np.ndarray:
        found = self.items.find(given_ids(items, "item", request))
        if needed and (found < 0).all():
            raise UserError(
                "None of the given items is in the model's catalog."
                if len(found)
                else "No item ids were given."
            )
        if unknown := int((found < 0).sum()):
            logger.warning("%d of the %d given items are not in the model's catalog.", unknown, len(found))
        return found[found >= 0]


def open_reranker(run: RunFolder) -> Reranker:
    """With the first stage that its folder keeps."""
    return Reranker(run, lambda stage: Recommender(Run(stage.path, private=stage.private)))


def request_for(run: Run, history: sources.Log, reading: Mapping[str, Any]) -> ReadRequest:
    """A request's files are read by the columns of the run's log, where they have those."""
    precedent = replace(preparing.precedent_of(run.data), passed_over=())
    return ReadRequest(history, **reading, precedent=precedent)


def read_history(request: ReadRequest) -> Prepared:
    history = preparing.prepare(request)
    account.announce_dropped(history)
    return history


def given_ids(given: Any, role: str, request: ReadRequest) -> pa.Array:
    """The distinct ids of a list, a table or a file, in their order."""
    if sources.is_named(given) or hasattr(given, "columns"):
        return request.listed_ids(given, role)
    try:
        values = pa.chunked_array([given])
    except (pa.ArrowException, TypeError, OverflowError):
        values = pa.chunked_array([[str(value) for value in np.atleast_1d(given)]])
    return ids.listed(values, role)
