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
    """A run whose files are mapped at first use. A reranker's run refuses those of a recommender."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._maps: list[tensors.Mapped] = []

    def __getstate__(self) -> dict[str, Any]:
        """What it has read is pickled by value."""
        return vars(self) | {"_maps": []}

    @cached_property
    def data(self) -> prepared.Prepared:
        return prepared.load(self.expect(RECOMMENDER).data_folder, self.private)

    @cached_property
    def split(self) -> Split:
        return Split(**self._mapped(self.expect(RECOMMENDER).split_file))

    @cached_property
    def tree(self) -> Tree:
        return Tree.stored(self._mapped(self.expect(RECOMMENDER).tree_file))

    def validation_order(self) -> np.ndarray:
        """A sweep's trials get one sample, whatever their seeds."""
        return np.random.default_rng(0 if self.shared else self.settings.seed).permutation(self.split.valid)

    def batches(self) -> Batches:
        model, train = self.settings.model, self.settings.train
        return Batches(self.split.learned(self.data), model.history, train.batch, self.settings.seed)

    def _mapped(self, location: Location) -> dict[str, np.ndarray]:
        self._maps.append(tensors.Mapped(location, private=self.private))
        return self._maps[-1].arrays()

    def release_pages(self) -> None:
        """Give back the pages of files that a finished stage has read."""
        vars(self).pop("data", None)
        for mapped in self._maps:
            mapped.release()

    def starting_vectors(self, low: int, high: int) -> Iterator[tuple[int, Tensor]]:
        """Pieces of these rows, each with the number of its first. The top clusters follow the last row."""
        for first, stored in tensors.read_rows(self.start, rows_manifest(self.start_record), low, high):
            yield first, stored["vectors"]
