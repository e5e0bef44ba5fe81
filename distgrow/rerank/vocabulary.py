"""The rows of the one table: an unknown item, user and query, then those that training met."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distgrow.data import ids
from distgrow.data.arrays import offsets_of, ranges
from distgrow.partition.tree import Tree
from distgrow.rerank.lists import CodedIds, Lists

ROLES = ("item", "user", "query")  # the row of a role's unknown id is the role's place here


@dataclass(frozen=True)
class Vocabulary:
    known: dict[str, pa.Array]  # each role's sorted ids
    score_mean: float
    score_spread: float

    @staticmethod
    def of(training: Lists) -> Vocabulary:
        rows = ranges(training.start, training.size)
        known = dict.fromkeys(ROLES, pa.array([], pa.int64()))
        for role, named in {
            "item": CodedIds(training.item.code[rows], training.item.ids),
            **training.context,
        }.items():
            known[role] = named.ids.take(np.unique(named.code[named.code >= 0]))
        if training.earlier:
            both = [known["item"], training.earlier.ids]
            if both[0].type != both[1].type:
                both = [part.cast(pa.large_string()) for part in both]
            known["item"] = pa.concat_arrays(both).unique().sort()
        score = np.zeros(1) if training.score is None else training.score[rows]
        return Vocabulary(known, float(score.mean()), float(score.std()) or 1.0)

    def table(self) -> pa.Table:
        """One row, to be stored and given to `stored`."""
        columns = {role: pa.LargeListArray.from_arrays([0, len(x)], x) for role, x in self.known.items()}
        return pa.table(columns | {"score": [[self.score_mean, self.score_spread]]})

    @staticmethod
    def stored(table: pa.Table) -> Vocabulary:
        return Vocabulary({role: table[role][0].values for role in ROLES}, *table["score"][0].as_py())

    @property
    def _first(self) -> np.ndarray:
        return len(ROLES) + offsets_of(np.array([len(self.known[role]) for role in ROLES]))

    def __len__(self) -> int:
        return int(self._first[-1])

    def rows(self, role: str, wanted: pa.Array) -> np.ndarray:
        """The row of each id, and then the unknown one's, which a code of −1 finds."""
        known, unknown = self.known[role], ROLES.index(role)
        found = ids.IdIndex(known).find(wanted) if len(known) and len(wanted) else np.full(len(wanted), -1)
        return np.append(np.where(found >= 0, self._first[unknown] + found, unknown), unknown)

    def tree(self, lists: int) -> Tree:
        """A tree of rank 1. Its counts add up to the training lists, an epoch of `train.table_decay`."""
        return Tree.of(np.zeros((len(self), 1), np.int64), np.full(len(self), lists / len(self)), False)

    def starting_vectors(self, items: pa.Array, vectors: Tensor) -> Tensor:
        """[rows, width]: these items' vectors, centred and of mean length 1, and zeros for all other rows."""
        centred = vectors.float() - vectors.float().mean(0)
        result = torch.zeros(len(self), vectors.shape[1])
        result[self.rows("item", items)[:-1]] = centred / centred.norm(dim=1).mean().clamp_min(1e-12)
        result[ROLES.index("item")] = 0
        return result
