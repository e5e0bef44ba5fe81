"""What a reranker's run keeps of its data: the lists as read, the histories, and any first stage."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
from torch import Tensor

from distgrow.data import prepared
from distgrow.data.prepared import Prepared, read_table, write_table
from distgrow.rerank.vocabulary import Vocabulary
from distgrow.storage import files, tensors
from distgrow.storage.run_folder import RunFolder


@dataclass
class StoredLists:
    folder: files.Location
    private: bool = False  # as for a `RunFolder`

    def __post_init__(self) -> None:
        self.manifest, self._history = self.folder / "lists.json", self.folder / "history"
        self._stage, self._start = (
            RunFolder(self.folder / "first-stage", private=self.private),
            self.folder / "start.safetensors",
        )

    def save(
        self, table: pa.Table, vocabulary: Vocabulary, history: Prepared | None, stage: RunFolder | None,
        start: Tensor | None, facts: dict[str, Any],
    ) -> None:  # fmt: skip
        """`stage` is kept whole, so that new lists are scored as the training lists were."""
        for name, content in (("lists", table), ("vocabulary", vocabulary.table())):
            with files.atomic(self.folder / f"{name}.arrow") as draft:
                write_table(content, draft)
        if history is not None and not prepared.is_prepared(self._history):
            history.save(self._history)
        if stage is not None:
            stage.copy_to(self._stage)
        if start is not None:
            tensors.write(self._start, {"vectors": start})
        files.write_json(self.manifest, facts)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The `seed` of the split, and the most `candidates` of a list."""
        return files.read_json(self.manifest)

    @property
    def table(self) -> pa.Table:
        return read_table(self.folder / "lists.arrow")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.stored(read_table(self.folder / "vocabulary.arrow", self.private))

    @cached_property
    def stage(self) -> RunFolder | None:
        return self._stage if self._stage.manifest.exists() else None

    @cached_property
    def history(self) -> Prepared | None:
        if prepared.is_prepared(self._history):
            return prepared.load(self._history, self.private)
        return (
            prepared.load(self.stage.data_folder, self.private)
            if self.stage and self.facts["users"]
            else None
        )

    @property
    def start(self) -> Tensor | None:
        return tensors.Mapped(self._start)["vectors"] if self._start.exists() else None
