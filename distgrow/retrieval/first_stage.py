"""A recommender as the stage before a reranker, which knows it only as a `rerank.first_stage.FirstStage`."""

import numpy as np
import torch
from torch import Tensor

from distgrow.data.histories import Histories
from distgrow.data.ids import IdIndex
from distgrow.data.prepared import Prepared
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.topk import log_probabilities
from distgrow.rerank.reranker import LoadedReranker
from distgrow.retrieval.completing import Completer
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import Run
from distgrow.storage.run_folder import RunFolder

_LEAST_SCORE = -40.0  # keeps the reranker's input finite


class RetrievalStage:
    """A recommender's network, which gives a reranker its item vectors and its candidates' scores."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._network, self.step = load_network(run.delivered, Communicator())
        self._complete = Completer(run.delivered)
        self.items = IdIndex(run.data.item_ids)

    @property
    def data(self) -> Prepared:
        return self.run.data

    def embed(self, items: np.ndarray) -> Tensor:
        """[items, dim]: what the encoder reads for these items."""
        return self._network.embed(items)

    @torch.inference_mode()
    def scores(self, histories: Histories, items: np.ndarray) -> np.ndarray:
        """Log probabilities of `items` [users, n], where −1 is an item outside the catalog.

        The network scores the known items of users who have a history. All others get their popularity.
        """
        scores = self._log_popularity(items)
        has_history = histories.lengths > 0
        if has_history.any():
            candidates = items[has_history]
            queries = self._network.search(self._complete(histories)[has_history])
            predicted = np.maximum(log_probabilities(self._network.table, queries, candidates), _LEAST_SCORE)
            scores[has_history] = np.where(candidates >= 0, predicted, scores[has_history])
        return scores

    def _log_popularity(self, items: np.ndarray) -> np.ndarray:
        """The log of each item's share of the training events, after adding one to every count."""
        tree = self._network.tree
        counts = np.where(items >= 0, tree.count[tree.row[items]], 0)
        total = tree.events[tree.top_groups].sum() + len(tree.row)
        return np.log((counts + 1) / total)


def open_reranker(run: RunFolder) -> LoadedReranker:
    """A reranker, with the first stage that its folder may keep."""
    return LoadedReranker(run, lambda stage: RetrievalStage(Run(stage.path, private=stage.private)))
