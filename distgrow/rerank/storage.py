"""What a reranker's run keeps of its data: the lists as read, the histories, and any first stage."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict, cast

import pyarrow as pa
from torch import Tensor

from distgrow.data import prepared
from distgrow.data.prepared import Prepared, read_table, write_table
from distgrow.rerank.vocabulary import Vocabulary
from distgrow.storage import files, tensors
from distgrow.storage.run_folder import RunFolder


class ListFacts(TypedDict):
    """The manifest of stored lists."""

    seed: int  # of the split
    candidates: int  # of the largest list
    users: bool  # whether the lists have a user column
    timed: bool  # whether their histories were cut by time


@dataclass
class StoredLists:
    """The data folder of a reranker's run. It is complete once it has its `manifest`."""

    folder: files.Location
    private: bool = False  # as for a `RunFolder`

    def __post_init__(self) -> None:
        self.manifest = self.folder / "lists.json"
        self._table_file = self.folder / "lists.arrow"
        self._vocabulary_file = self.folder / "vocabulary.arrow"
        self._start_file = self.folder / "start.safetensors"
        self._history_folder = self.folder / "history"
        self._stage = RunFolder(self.folder / "first-stage", private=self.private)

    def save(
        self,
        table: pa.Table,
        vocabulary: Vocabulary,
        history: Prepared | None,
        stage: RunFolder | None,
        start: Tensor | None,
        facts: ListFacts,
    ) -> None:
        """`stage` is kept whole, so that new lists are scored as the training lists were."""
        with files.atomic(self._table_file) as draft:
            write_table(table, draft)
        with files.atomic(self._vocabulary_file) as draft:
            write_table(vocabulary.table(), draft)
        if history is not None and not prepared.is_prepared(self._history_folder):
            history.save(self._history_folder)
        if stage is not None:
            stage.copy_to(self._stage)
        if start is not None:
            tensors.write(self._start_file, {"vectors": start})
        files.write_json(self.manifest, dict(facts))

    @cached_property
    def facts(self) -> ListFacts:
        return cast(ListFacts, files.read_json(self.manifest))

    @property
    def table(self) -> pa.Table:
        """The lists, as `Lists.of` takes them."""
        return read_table(self._table_file)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.stored(read_table(self._vocabulary_file, self.private))

    @cached_property
    def stage(self) -> RunFolder | None:
        """The recommender that scored the lists, if one did."""
        return self._stage if self._stage.manifest.exists() else None

    @cached_property
    def history(self) -> Prepared | None:
        """The users' events: those that were given, or else the first stage's."""
        if prepared.is_prepared(self._history_folder):
            return prepared.load(self._history_folder, self.private)
        if self.stage is not None and self.facts["users"]:
            return prepared.load(self.stage.data_folder, self.private)
        return None

    @property
    def start(self) -> Tensor | None:
        """[rows, width] the vectors that the table starts from, if a first stage gave any."""
        if not self._start_file.exists():
            return None
        return tensors.Mapped(self._start_file)["vectors"]
