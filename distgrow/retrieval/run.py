"""A run folder with its contents: the recommender's events, split and partition."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from distgrow.data import outliers, prepared
from distgrow.data.batches import Batches
from distgrow.data.describing import described
from distgrow.data.split import Split
from distgrow.data.visits import Questions, questions_of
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
        data = prepared.load(self.expect(RECOMMENDER).data_folder, self.private)
        return described(data, self.settings.data)

    @cached_property
    def split(self) -> Split:
        return Split(**self._map_arrays(self.expect(RECOMMENDER).split_file))

    @cached_property
    def tree(self) -> Tree:
        return Tree.stored(self._map_arrays(self.expect(RECOMMENDER).tree_file))

    @cached_property
    def delivered(self) -> Run:
        """The run whose model recommends: the one that has caught up, or else this one, which was tested."""
        return self

    @cached_property
    def learned_until(self) -> float | None:
        """The time, in seconds, of the newest event that its model has learned. None without a clock."""
        if not self.data.schema.has_clock:
            return None
        usual = outliers.usual_events(self.data)
        stop = np.minimum(usual.stop, self.split.train_stop)
        last_events = stop[stop > self.data.offsets[:-1]] - 1
        return float(usual.seconds(last_events).max())

    def validation_questions(self) -> Questions:
        """In a random order, so that any prefix is a sample."""
        seed = 0 if self.shared else self.settings.seed  # a sweep's trials are compared on one sample
        questions = questions_of(self.data, self.split.valid)
        return questions[np.random.default_rng(seed).permutation(len(questions))]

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
