"""Which row of the reranker's one table stands for each item, user and query."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distgrow.data import ids
from distgrow.data.arrays import offsets_of, ranges
from distgrow.partition.tree import Tree
from distgrow.rerank.lists import CONTEXT_ROLES, Lists

ROLES = ("item", *CONTEXT_ROLES)
# The table's first rows stand for each role's unknown ids.
UNKNOWN_ITEM_ROW = 0
UNKNOWN_CONTEXT_ROWS = np.arange(1, len(ROLES))


@dataclass(frozen=True)
class Vocabulary:
    """The ids that training met, and the scale of its scores.

    The table has a row for each role's unknown ids, and then one for each known id, role by role.
    """

    known: dict[str, pa.Array]  # each role's sorted ids
    score_mean: float
    score_spread: float

    @staticmethod
    def of(training: Lists) -> Vocabulary:
        rows = ranges(training.start, training.size)
        columns = {"item": training.item.take(rows), **training.context}
        known = dict.fromkeys(ROLES, pa.array([], pa.int64()))
        for role, coded in columns.items():
            known[role] = coded.ids.take(np.unique(coded.code[coded.code >= 0]))
        if training.earlier is not None:
            known["item"] = _sorted_union(known["item"], training.earlier.ids)
        score = np.zeros(1) if training.score is None else training.score[rows]
        return Vocabulary(known, float(score.mean()), float(score.std()) or 1.0)

    def table(self) -> pa.Table:
        """The vocabulary as a table of one row, to be stored and given to `stored`."""
        columns = {}
        for role, known in self.known.items():
            columns[role] = pa.LargeListArray.from_arrays([0, len(known)], known)
        columns["score"] = pa.array([[self.score_mean, self.score_spread]])
        return pa.table(columns)

    @staticmethod
    def stored(table: pa.Table) -> Vocabulary:
        known = {role: table[role][0].values for role in ROLES}
        score_mean, score_spread = table["score"][0].as_py()
        return Vocabulary(known, score_mean, score_spread)

    @property
    def _row_offsets(self) -> np.ndarray:
        """[roles + 1] where each role's known ids begin."""
        return len(ROLES) + offsets_of(np.array([len(self.known[role]) for role in ROLES]))

    def __len__(self) -> int:
        return int(self._row_offsets[-1])

    def rows(self, role: str, wanted: pa.Array) -> np.ndarray:
        """[wanted + 1] the row of each id, and last the role's unknown row, which a code of −1 finds."""
        known = self.known[role]
        role_number = ROLES.index(role)
        rows = np.full(len(wanted) + 1, role_number)
        if len(known) and len(wanted):
            places = ids.IdIndex(known).find(wanted)
            rows[:-1] = np.where(places >= 0, self._row_offsets[role_number] + places, role_number)
        return rows

    def tree(self, lists: int) -> Tree:
        """A tree of one cluster. Its counts add up to `lists`, which is an epoch to `train.table_decay`."""
        clusters = np.zeros((len(self), 1), np.int64)
        counts = np.full(len(self), lists / len(self))
        return Tree.of(clusters, counts, False)

    def starting_vectors(self, items: pa.Array, vectors: Tensor) -> Tensor:
        """[rows, width]: these items' vectors, centred and of mean length 1, and zeros for all other rows."""
        centred = vectors.float() - vectors.float().mean(0)
        mean_length = centred.norm(dim=1).mean().clamp_min(1e-12)
        result = torch.zeros(len(self), vectors.shape[1])
        result[self.rows("item", items)[:-1]] = centred / mean_length
        result[UNKNOWN_ITEM_ROW] = 0
        return result


def _sorted_union(first: pa.Array, second: pa.Array) -> pa.Array:
    """The ids of both, as text if their types differ."""
    if first.type != second.type:
        first = first.cast(pa.large_string())
        second = second.cast(pa.large_string())
    return pa.concat_arrays([first, second]).unique().sort()
