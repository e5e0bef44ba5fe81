"""Each item's strongest neighbours. They lie on the worker that holds the item's row of the table."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from distgrow.catalog.table import Table
from distgrow.data.arrays import offsets_of, ranges
from distgrow.data.histories import Histories
from distgrow.memory import counting


@dataclass(frozen=True)
class Transitions:
    table: Table
    offsets: np.ndarray  # [this shard's rows + 1] into `entries`
    entries: np.ndarray  # as `counting.strongest` gives them
    late: np.ndarray  # [all rows] an item's events, each halved for every later one of its user

    @staticmethod
    def count(table: Table, training: Histories) -> Transitions:
        tree, item = table.tree, table.tree.item[table.low : table.high]
        occurrences, sizes = counting.Occurrences.of(training, len(tree.row)), np.zeros(len(item), np.int64)
        sizes[item >= 0], entries = counting.strongest(occurrences, item[item >= 0])
        last, real = training[training.lengths > 0].latest(8)
        late = np.bincount(
            tree.row[last].ravel(), (real * 0.5 ** np.arange(real.shape[1])[::-1]).ravel(), len(tree.item)
        )
        return Transitions(table, offsets_of(sizes), entries, late.astype(np.float32))

    def fetch(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Entries, and where those of each row start and stop. Every worker asks for the same rows."""
        table, team = self.table, self.table.team
        if team.size == 1:
            return self.entries, self.offsets[rows], self.offsets[rows + 1]
        wanted, places = np.unique(rows, return_inverse=True)
        start, stop = (
            self.offsets[(at - table.low).clip(0, table.high - table.low)] for at in (wanted, wanted + 1)
        )
        offsets = offsets_of(team.sum(torch.from_numpy(stop - start)).numpy())
        entries = np.zeros(offsets[-1], np.int64)
        entries[ranges(offsets[:-1], stop - start)] = self.entries[ranges(start, stop - start)]
        return team.sum(torch.from_numpy(entries)).numpy(), offsets[places], offsets[places + 1]
