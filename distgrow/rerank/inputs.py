"""Lists as the network reads them: padded, and in rows of the table. No feedback is among them."""

from dataclasses import dataclass

import numpy as np
import torch

from distgrow.config import Settings
from distgrow.errors import UserError
from distgrow.rerank.layout import Layout
from distgrow.rerank.lists import CONTEXT_ROLES, Lists
from distgrow.rerank.vocabulary import UNKNOWN_CONTEXT_ROWS, Vocabulary

_FARTHEST_SCORE = 6  # standard deviations


@dataclass(frozen=True)
class Padded:
    """Some lists, padded to one size. `item`, `context` and `history` hold rows of the table."""

    layout: Layout
    source: np.ndarray  # [lists, candidates] each one's row in the `Lists`; padding repeats the last
    item: np.ndarray  # [lists, candidates]
    context: np.ndarray  # [lists, 2] the user and the query
    history: np.ndarray  # [lists, events], −1 for padding
    score: np.ndarray  # [lists, candidates], standardised


class Inputs:
    """A set of lists whose ids have been looked up in a vocabulary, from which `Padded` lists are cut."""

    def __init__(self, lists: Lists, vocabulary: Vocabulary, settings: Settings) -> None:
        self.lists = lists
        self.vocabulary = vocabulary
        self.item = vocabulary.rows("item", lists.item.ids)[lists.item.code]  # [rows of the lists]
        self.context = np.tile(UNKNOWN_CONTEXT_ROWS, (len(lists), 1))  # [lists, 2]
        for role, coded in lists.context.items():
            self.context[:, CONTEXT_ROLES.index(role)] = vocabulary.rows(role, coded.ids)[coded.code]

        self._score = np.zeros(len(self.item), np.float32)
        if settings.rerank.use_score:
            if lists.score is None:
                raise UserError("The lists have no score column, and this reranker reads the first stage's.")
            standardised = (lists.score - vocabulary.score_mean) / vocabulary.score_spread
            self._score[:] = standardised.clip(-_FARTHEST_SCORE, _FARTHEST_SCORE)

        self._history_length = settings.model.history
        self._history = lists.earlier if settings.rerank.use_history else None
        if self._history is not None:
            # The history numbers its items in its own way.
            self._row_of_history_item = vocabulary.rows("item", self._history.ids)
            self._history_item_of_code = self._history.index.find(lists.item.ids)

    def padded(self, which: np.ndarray) -> Padded:
        """The lists with these numbers."""
        lists = self.lists
        source = lists.padded_rows(which)
        return Padded(
            layout=Layout.of(torch.from_numpy(lists.shown[which]), torch.from_numpy(lists.size[which])),
            source=source,
            item=self.item[source],
            context=self.context[which],
            history=self._history_rows(which, source),
            score=self._score[source],
        )

    def _history_rows(self, which: np.ndarray, source: np.ndarray) -> np.ndarray:
        if self._history is None:
            return np.empty((len(which), 0), np.int64)
        candidates = self._history_item_of_code[self.lists.item.code[source]]
        items = self._history.take(which).latest(self._history_length, candidates)
        return np.where(items >= 0, self._row_of_history_item[items], -1)
