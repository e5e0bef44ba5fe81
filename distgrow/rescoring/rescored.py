"""The network and the rescorer as one distribution.

P(item | user) ∝ P_network(item | user) · factor, where the gate gives the factor on the user's shortlist.
All other items share one factor. The shortlist follows from the history alone, not from k or from any filter.
On the shortlist, the repeat model's probability of a user's own item replaces the network's. So an item
that the network does not know can be recommended to a user who has it in their history.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import owners, stable_order
from distgrow.data.histories import Histories
from distgrow.embedding.queries import Queries
from distgrow.embedding.topk import log_probabilities, top_k
from distgrow.model.known_items import KnownItems
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.rescoring.gate import Gate, logs_of, rescored_logits
from distgrow.rescoring.neighbours import EVENTS
from distgrow.rescoring.shortlist import FROM_NETWORK, Sources

_UNKNOWN_SCORE = -12.0  # stands for the log probability of an item that the network does not know
_LOWEST_SCORE = -30.0  # among the gate's inputs
_LOWEST_REPEAT_SCORE = -12.0
_LEAST_REST = 1e-6


class Shortlists(NamedTuple):
    """Some users' shortlists, ready for the gate."""

    items: np.ndarray  # [users, places], −1 where there is none
    network_scores: np.ndarray  # [users, places] log probabilities
    scores: np.ndarray  # [users, places + 1] the logits before the gate; the last is of all other items
    inputs: Tensor  # [users, places, inputs]


def shortlists_of(
    network: RetrievalModel, sources: Sources, histories: Histories, queries: Queries
) -> Shortlists:
    """`queries` are the network's, for these histories. This is a collective."""
    known = network.known
    keep_seen = bool(network.settings.data.keep_seen)
    left_out = None if keep_seen else known.events_of(histories)
    likeliest, likeliest_scores = top_k(network.table, queries, FROM_NETWORK, left_out, known.rows)
    items, columns, repeat_scores = sources.shortlist(histories, known, likeliest, keep_seen)

    others = known.or_none(items[:, FROM_NETWORK:])
    network_scores = np.hstack([likeliest_scores, log_probabilities(network.table, queries, others)])
    rest = np.log(np.maximum(1 - np.exp(network_scores).sum(1, keepdims=True), _LEAST_REST))
    scores = network_scores.copy()
    scores[:, FROM_NETWORK:][others != items[:, FROM_NETWORK:]] = _UNKNOWN_SCORE

    # Of the item itself, of the user's likeliest, and of the last that the network put on the shortlist.
    bounded = np.maximum(scores, _LOWEST_SCORE)
    score_columns = [bounded, bounded[:, :1], bounded[:, FROM_NETWORK - 1, None]]
    if repeat_scores is not None:
        score_columns.append(np.maximum(repeat_scores, _LOWEST_REPEAT_SCORE))
        scores = np.where(np.isfinite(repeat_scores), repeat_scores, scores)
    inputs = logs_of(columns, spare_columns=len(score_columns))
    for place, column in enumerate(score_columns, start=-len(score_columns)):
        inputs[..., place] = column
    return Shortlists(items, network_scores, np.hstack([scores, rest]), torch.from_numpy(inputs))


@dataclass(frozen=True)
class RescoredModel:
    """A network with its rescorer. It ranks as the network does, and its methods are collectives too."""

    network: RetrievalModel
    sources: Sources
    gate: Gate
    # With item vectors, the network can score items that have no event. A gate that has no evidence
    # from the vectors must leave those as they are.
    skips_cold_items: bool = False

    @property
    def tree(self) -> Tree:
        return self.network.tree

    @property
    def known(self) -> KnownItems:
        return self.network.known

    @property
    def _shortlists_seen_items(self) -> bool:
        return bool(self.network.settings.data.keep_seen)

    @torch.inference_mode()
    def top_k(
        self,
        histories: Histories,
        k: int,
        drop_seen: bool,
        allowed: np.ndarray,
        allowed_beyond: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest items and their log probabilities [users, k], as from `RetrievalModel.top_k`.

        `allowed_beyond` is a mask of the items beyond the catalog, counted from its end. None allows all.
        """
        queries = self.network.search(histories)
        shortlists = shortlists_of(self.network, self.sources, histories, queries)
        logits, log_rest_factor, log_normalizer = self._rescore(shortlists)

        logits[~self._is_allowed(shortlists.items, allowed, allowed_beyond)] = -np.inf
        if drop_seen and self._shortlists_seen_items:
            logits[histories.contain(shortlists.items)] = -np.inf
        items, logits = _best(shortlists.items, logits, k)

        users = self._users_to_search_further(shortlists, logits[:, -1] - log_rest_factor[:, 0], drop_seen)
        if len(users):
            seen = self.known.events_of(histories[users]) if drop_seen else None
            left_out = _items_to_leave_out(self.known.or_none(shortlists.items[users]), seen)
            rows = self.known.rows_among(allowed)
            other_items, other_logits = top_k(self.network.table, queries[users], k, left_out, rows)
            merged_items = np.hstack([items[users], other_items])
            merged_logits = np.hstack([logits[users], other_logits + log_rest_factor[users]])
            items[users], logits[users] = _best(merged_items, merged_logits, k)

        # Damaged weights give NaN. That ranks first, as +inf, just as it does in the network's own lists.
        scores = np.where(np.isfinite(log_normalizer), logits - np.nan_to_num(log_normalizer), np.inf)
        return items, scores

    def _is_allowed(
        self, items: np.ndarray, allowed: np.ndarray, allowed_beyond: np.ndarray | None
    ) -> np.ndarray:
        catalog_size = len(self.tree.row)
        is_beyond = items >= catalog_size
        is_allowed = (items >= 0) & allowed[self.tree.row[np.where(is_beyond, 0, items)]]
        is_allowed[is_beyond] = (
            True if allowed_beyond is None else allowed_beyond[items[is_beyond] - catalog_size]
        )
        return is_allowed

    def _rescore(self, shortlists: Shortlists) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Logits [users, places], and [users, 1] the other items' log factor and the log normalizer."""
        log_factors = self.gate(shortlists.inputs)
        has_events = shortlists.inputs[..., EVENTS] > 0
        if self.skips_cold_items:
            log_factors = log_factors * has_events
        logits = rescored_logits(torch.from_numpy(shortlists.scores), log_factors)
        listed = logits.numpy()[:, :-1]
        log_rest_factor = np.zeros((len(listed), 1), np.float32)
        if self.sources.recipe.history:
            log_rest_factor = self._log_rest_factor(shortlists, listed)
            # A gate that has seen no cold item sell would put shortlisted ones behind all other cold ones.
            least = shortlists.network_scores + log_rest_factor
            np.maximum(listed, least, out=listed, where=~has_events.numpy())
        return listed, log_rest_factor, logits.logsumexp(1, keepdim=True).numpy()

    def _log_rest_factor(self, shortlists: Shortlists, logits: np.ndarray) -> np.ndarray:
        """[users, 1]: the lowest factor among the network's less likely items on the shortlist, or one.

        A network that has aged is too sure of its favourites, so the gate lowers them. The next few would
        otherwise overtake them. What this takes from the items off the shortlist goes to no item.
        """
        places = slice(FROM_NETWORK // 2, FROM_NETWORK)
        with np.errstate(invalid="ignore"):  # at empty places
            log_factors = logits[:, places] - shortlists.network_scores[:, places]
        return np.fmin.reduce(log_factors, axis=1, keepdims=True, initial=0)

    def _users_to_search_further(
        self, shortlists: Shortlists, kth_logits: np.ndarray, drop_seen: bool
    ) -> np.ndarray:
        """The users whose top k may hold an item that is not on their shortlist."""
        if not drop_seen and not self._shortlists_seen_items:
            # Seen items were kept off the shortlists, however likely they are.
            return np.arange(len(kth_logits))
        bound = shortlists.network_scores[:, FROM_NETWORK - 1]  # no item off the shortlist is likelier
        is_complete = kth_logits > bound
        # Workers must agree on this, even if their processors round the gate differently.
        votes = self.network.table.comm.all_reduce(torch.from_numpy((~is_complete).astype(np.int32)))
        return np.flatnonzero(votes.numpy())


def _best(items: np.ndarray, scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each user's k best items and their scores, best first; −1 and −inf where a list is short."""
    if scores.shape[1] < k:
        padding = ((0, 0), (0, k - scores.shape[1]))
        items = np.pad(items, padding)
        scores = np.pad(scores, padding, constant_values=-np.inf)
    users = np.arange(len(items))[:, None]
    places = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    best_scores = scores[users, places]
    return np.where(best_scores > -np.inf, items[users, places], -1), best_scores


def _items_to_leave_out(shortlisted: np.ndarray, seen: Histories | None) -> Histories:
    """Each user's shortlisted items and any `seen` ones, in the form that `top_k` takes."""
    users, places = np.nonzero(shortlisted >= 0)
    items = shortlisted[users, places]
    if seen is not None:
        users = np.append(users, owners(seen.lengths))
        items = np.append(items, seen.events())
    return Histories.packed(items[stable_order(users)], np.bincount(users, minlength=len(shortlisted)))
