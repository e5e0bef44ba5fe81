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
from distgrow.data.histories import Histories
from distgrow.data.split import Split, nothing_held_out, with_rehearsal
from distgrow.data.visits import Questions, questions_of
from distgrow.model.known_items import KnownItems
from distgrow.partition.tree import Tree
from distgrow.storage import tensors
from distgrow.storage.files import Location
from distgrow.storage.migrations.runs import rows_manifest
from distgrow.storage.run_folder import RECOMMENDER, RunFolder
from distgrow.training.checkpoint import has_caught_up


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
        return CaughtUpRun.of(self) if has_caught_up(self) else self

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

    def learned(self) -> Histories:
        """The events that its batches are made of."""
        return self.split.learned(self.data)

    def known_items(self) -> KnownItems:
        """A model that is tested on the future, or before it catches up, must not know the items to come."""
        if self.split.cut is None and not self.settings.data.catch_up:
            return KnownItems(self.tree)
        has_events = (self.tree.count > 0)[self.tree.row]
        return KnownItems(self.tree, has_events | self.data.is_described)

    def batches(self) -> Batches:
        settings = self.settings
        model = settings.model
        return Batches(
            self.learned(), model.history, settings.train.batch, settings.seed, model.event_features
        )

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


class CaughtUpRun(Run):
    """The part of a run that goes on from the tested model, and learns the held-out events too.

    It has a tree, checkpoints and a rescorer of its own. Its events and its lock are the tested run's.
    """

    tested: Run

    @staticmethod
    def of(tested: Run) -> CaughtUpRun:
        run = CaughtUpRun(tested.caught_up, tested.token, private=tested.private)
        run.tested = tested
        run.manifest = tested.manifest
        run.data_folder = tested.data_folder
        run.lock_folder = tested.lock_folder
        run.stop_request = tested.stop_request
        return run

    @cached_property
    def data(self) -> prepared.Prepared:
        return self.tested.data

    @cached_property
    def split(self) -> Split:
        return nothing_held_out(self.data)

    @cached_property
    def delivered(self) -> Run:
        return self

    def learned(self) -> Histories:
        """The held-out events, each user's with a few before them."""
        return with_rehearsal(self.split.training(self.data), self.tested.split.train_stop)

    def known_items(self) -> KnownItems:
        return KnownItems(self.tree)

    def release_pages(self) -> None:
        super().release_pages()
        self.tested.release_pages()
