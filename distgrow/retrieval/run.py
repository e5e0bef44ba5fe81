"""A run folder with its contents: the recommender's events, split and partition."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from distgrow.data import prepared
from distgrow.data.batches import Batches
from distgrow.data.split import Split
from distgrow.partition.tree import Tree
from distgrow.storage import tensors
from distgrow.storage.files import Location
from distgrow.storage.migrations.runs import rows_manifest
from distgrow.storage.run_folder import RECOMMENDER, RunFolder


class Run(RunFolder):
    """A run folder that opens a recommender's files, each memory-mapped at first use.

    It can stand for a reranker's run too. Asking that for `data`, `split` or `tree` raises a `UserError`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._mapped_files: list[tensors.Mapped] = []

    def __getstate__(self) -> dict[str, Any]:
        """What it has read is pickled by value, so the copy has no mapped files."""
        return vars(self) | {"_mapped_files": []}

    @cached_property
    def data(self) -> prepared.Prepared:
        return prepared.load(self.expect(RECOMMENDER).data_folder, self.private)

    @cached_property
    def split(self) -> Split:
        return Split(**self._map_arrays(self.expect(RECOMMENDER).split_file))

    @cached_property
    def tree(self) -> Tree:
        return Tree.stored(self._map_arrays(self.expect(RECOMMENDER).tree_file))

    def validation_order(self) -> np.ndarray:
        """The validation events in a random order, so that any prefix is a sample."""
        seed = 0 if self.shared else self.settings.seed  # a sweep's trials are compared on one sample
        return np.random.default_rng(seed).permutation(self.split.valid)

    def batches(self) -> Batches:
        settings = self.settings
        histories = self.split.learned(self.data)
        return Batches(histories, settings.model.history, settings.train.batch, settings.seed)

    def starting_vectors(self, row_start: int, row_end: int) -> Iterator[tuple[int, Tensor]]:
        """The vectors that these rows start from, in chunks, each with the number of its first row.

        The top clusters' vectors are numbered on from the table's last row.
        """
        manifest = rows_manifest(self.start_record)
        for first_row, stored in tensors.read_rows(self.start, manifest, row_start, row_end):
            yield first_row, stored["vectors"]

    def release_pages(self) -> None:
        """Give back the pages of files that a finished stage has read."""
        vars(self).pop("data", None)  # it is opened again at its next use
        for mapped in self._mapped_files:
            mapped.release()

    def _map_arrays(self, location: Location) -> dict[str, np.ndarray]:
        mapped = tensors.Mapped(location, private=self.private)
        self._mapped_files.append(mapped)
        return mapped.arrays()
