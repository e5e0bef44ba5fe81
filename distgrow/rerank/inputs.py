"""Lists as the network reads them: padded, and in rows of the table. No feedback is among them."""

from dataclasses import dataclass

import numpy as np
import torch

from distgrow.config import Settings
from distgrow.errors import UserError
from distgrow.rerank.layout import Layout
from distgrow.rerank.lists import Lists
from distgrow.rerank.vocabulary import ROLES, Vocabulary

_FARTHEST_SCORE = 6  # standard deviations


@dataclass(frozen=True)
class Padded:
    layout: Layout
    source: np.ndarray  # [lists, candidates] each one's row in the `Lists`; padding repeats the last
    item: np.ndarray  # [lists, candidates]
    context: np.ndarray  # [lists, 2] the user and the query
    history: np.ndarray  # [lists, events], −1 for padding
    score: np.ndarray  # [lists, candidates], standardised


class Inputs:
    def __init__(self, lists: Lists, vocabulary: Vocabulary, settings: Settings) -> None:
        self.lists, self.vocabulary, self._most = lists, vocabulary, settings.model.history
        self.item = vocabulary.rows("item", lists.item.ids)[lists.item.code]
        self.context = np.tile(np.arange(1, len(ROLES)), (len(lists), 1))
        for role, named in lists.context.items():
            self.context[:, ROLES.index(role) - 1] = vocabulary.rows(role, named.ids)[named.code]
        self._score = np.zeros(len(self.item), np.float32)
        if settings.rerank.use_score:
            if lists.score is None:
                raise UserError("The lists have no score column, and this reranker reads the first stage's.")
            standard = (lists.score - vocabulary.score_mean) / vocabulary.score_spread
            self._score[:] = standard.clip(-_FARTHEST_SCORE, _FARTHEST_SCORE)
        self._earlier = lists.earlier if settings.rerank.use_history else None
        if self._earlier:
            self._event_rows = vocabulary.rows("item", self._earlier.ids)
            self._as_event = self._earlier.index.find(lists.item.ids)

    def padded(self, which: np.ndarray) -> Padded:
        lists, size = self.lists, self.lists.size[which]
        source = lists.padded_rows(which)
        history = np.empty((len(which), 0), np.int64)
        if self._earlier:
            events = self._earlier.take(which).latest(self._most, self._as_event[lists.item.code[source]])
            history = np.where(events >= 0, self._event_rows[events], -1)
        layout = Layout.of(torch.from_numpy(lists.shown[which]), torch.from_numpy(size))
        return Padded(layout, source, self.item[source], self.context[which], history, self._score[source])
