"""The network and the memory as one distribution.

P(item | user) ∝ P_network(item | user) · factor, where the gate gives the factor on the user's shortlist
and it is one elsewhere. The shortlist follows from the history alone, not from k or from any filter.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import owners, stable_order
from distgrow.data.histories import Histories
from distgrow.embedding.queries import Queries
from distgrow.embedding.topk import log_probabilities, top_k
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.rescoring.gate import Gate, inputs_of, with_rest
from distgrow.rescoring.shortlist import EVENTS, FROM_NETWORK, shortlist
from distgrow.rescoring.transitions import Transitions


@dataclass(frozen=True)
class RescoredModel:
    network: RetrievalModel
    transitions: Transitions
    gate: Gate
    described: bool = False  # items with no event have rows from their descriptions, and counts say nothing

    @property
    def tree(self) -> Tree:
        return self.network.tree

    @cached_property
    def _keep_seen(self) -> bool:
        return bool(self.network.settings.data.keep_seen)

    def shortlists(self, histories: Histories, search: Queries) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """Items [users, places], the network's log probabilities of them, and the gate's inputs."""
        table, seen = self.network.table, None if self._keep_seen else histories
        likeliest, scores = top_k(table, search, FROM_NETWORK, seen, self.tree.everything)
        items, evidence = shortlist(self.transitions, histories, likeliest, self._keep_seen)
        scores = np.concatenate([scores, log_probabilities(table, search, items[:, FROM_NETWORK:])], 1)
        return items, scores, inputs_of(evidence, scores)

    @torch.inference_mode()
    def top_k(
        self, histories: Histories, k: int, drop_seen: bool, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `RetrievalModel.top_k`."""
        search = self.network.search(histories)
        listed, plain, inputs = self.shortlists(histories, search)
        factors = self.gate(inputs) * (inputs[..., EVENTS] > 0) if self.described else self.gate(inputs)
        weights = with_rest(torch.from_numpy(plain), factors)
        total, scores = weights.logsumexp(1, keepdim=True).numpy(), weights.numpy()[:, :-1]
        scores[~allowed[self.tree.row[listed]] | (listed < 0)] = -np.inf
        if drop_seen and self._keep_seen:
            scores[np.isin(np.arange(len(listed))[:, None] << 32 | listed, histories.keys())] = -np.inf
        items, scores = _best(listed, scores, k)
        # Off the shortlist, no item beats the last of the network's likeliest, unless it has been seen.
        unsure = ~(scores[:, -1] > plain[:, FROM_NETWORK - 1]) | (not drop_seen and not self._keep_seen)
        # Workers must agree on this, even if their processors round the gate differently.
        users = np.flatnonzero(
            self.network.comm.all_reduce(torch.from_numpy(unsure.astype(np.int32))).numpy()
        )
        if len(users):
            left_out = _joined(listed[users], histories[users] if drop_seen else None)
            more, theirs = top_k(self.network.table, search[users], k, left_out, allowed)
            items[users], scores[users] = _best(
                np.hstack([items[users], more]), np.hstack([scores[users], theirs]), k
            )
        return items, np.where(np.isfinite(total), scores - np.nan_to_num(total), np.inf)  # damaged weights


def _best(items: np.ndarray, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    if scores.shape[1] < k:
        short = (0, 0), (0, k - scores.shape[1])
        items, scores = np.pad(items, short), np.pad(scores, short, constant_values=-np.inf)
    best = np.arange(len(items))[:, None], np.argsort(-scores, axis=1, kind="stable")[:, :k]
    scores = scores[best]
    return np.where(scores > -np.inf, items[best], -1), scores


def _joined(listed: np.ndarray, histories: Histories | None) -> Histories:
    user, item = np.nonzero(listed >= 0)[0], listed[listed >= 0]
    if histories is not None:
        user, item = np.append(user, owners(histories.lengths)), np.append(item, histories.events())
    return Histories.packed(item[stable_order(user)], np.bincount(user, minlength=len(listed)))
