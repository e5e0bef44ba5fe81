"""A run folder: everything a trained model needs, with no pickle and no path to anything outside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from distgrow import files
from distgrow.catalog.tree import Tree
from distgrow.config import DECLARED, Settings, chosen
from distgrow.data import prepared
from distgrow.data.batches import Batches
from distgrow.data.split import Split
from distgrow.errors import UserError
from distgrow.fading.weights import has_negative
from distgrow.files import Location
from distgrow.run import claim, tensors
from distgrow.run.journal import Journal

RECOMMENDER, RERANKER = "recommender", "reranker"
# What a run of an earlier format was trained with, for the settings that it does not record.
_UNRECORDED = {
    "model.convolution": 0,
    "model.cluster_input": 1.0,
    "fading.offset": False,
    "table.format": "fp32",
}


@dataclass
class Run:
    path: Location
    token: str | None = None  # of the claim under which it is being trained
    shared: Location | None = None  # where a sweep keeps the data, the split and the partitions
    host: str = "127.0.0.1"  # of this worker
    terminated: Callable[[], bool] = bool  # whether this worker has been told to end
    preempted: Callable[[], bool] = bool  # whether a node has had notice; all workers must ask together
    private: bool = False  # whether it maps copies of its files, which nothing can change under it

    def __post_init__(self) -> None:
        self.path = files.absolute(self.path)
        self.manifest, self.log = self.path / "run.json", self.path / "train.log"
        self.progress, self.stop_request = self.path / "progress.jsonl", self.path / ".stop"
        self._maps: list[tensors.Mapped] = []
        self.journal = Journal(self.progress)
        self.checkpoints, self.metrics = self.path / "checkpoints", self.path / "metrics.json"
        self.memory, self.memory_record = self.path / "memory", self.path / "memory" / "memory.json"
        self.data_folder, self.split_file = (
            (self.shared or self.path) / name for name in ("data", "split.safetensors")
        )

    def __getstate__(self) -> dict[str, Any]:
        """What it has read is pickled by value."""
        return vars(self) | {"_maps": []}

    @property
    def catalog(self) -> Location:
        """The partition's folder. Trials share one if they agree in all that it depends on."""
        if self.shared is None or self.kind == RERANKER:
            return self.path
        model, fading = self.settings.model, self.settings.fading
        negative = model.head == "ratio" and has_negative(fading)
        parts = model.partition_width, fading.rank, fading.partition, int(negative), self.settings.seed
        return self.shared / "-".join(map(str, ("catalog", *parts)))

    @property
    def tree_file(self) -> Location:
        return self.catalog / "partition.safetensors"

    @property
    def start(self) -> Location:
        return self.catalog / "start"

    @property
    def start_record(self) -> Location:
        return self.start / "start.json"

    @property
    def kind(self) -> str:
        return str(self._recorded.get("kind", RECOMMENDER))

    def expect(self, kind: str | None) -> Run:
        if kind not in (None, self.kind):
            verb = (
                "`distgrow rerank`"
                if self.kind == RERANKER
                else "`distgrow evaluate`, `recommend` and the like"
            )
            raise UserError(f"{self.path} holds a {self.kind}, not a {kind}. It is for {verb}.")
        return self

    @property
    def fingerprint(self) -> str:
        """Of its data."""
        return str(self._recorded["data"])

    @property
    def parent(self) -> str | None:
        """The `identity` of the model that it went on from, where that is recorded."""
        return self._recorded.get("parent")

    @property
    def wants_memory(self) -> bool:
        """A run of format 1 has none, and is whole without."""
        return self.kind == RECOMMENDER and bool(self._recorded["settings"]["model"].get("memory"))

    @cached_property
    def _recorded(self) -> dict[str, Any]:
        if not self.manifest.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no {self.manifest.name}.")
        return files.read_json(self.manifest)

    @cached_property
    def settings(self) -> Settings:
        return Settings().updated(_UNRECORDED).updated(self._recorded["settings"])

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
        return Batches(
            self.split.learned(self.data), chosen(model.history), chosen(train.batch), self.settings.seed
        )

    def _mapped(self, location: Location) -> dict[str, np.ndarray]:
        self._maps.append(tensors.Mapped(location, private=self.private))
        return self._maps[-1].arrays()

    def forget(self) -> None:
        """Give back the pages of files that a finished stage has read."""
        vars(self).pop("data", None)
        for mapped in self._maps:
            mapped.release()

    def remembered(self) -> dict[str, Any]:
        """What validation made of the transition memory. Empty where the run has none, or wants none."""
        wanted = self.settings.model.memory and self.memory_record.exists()
        return files.read_json(self.memory_record) if wanted else {}

    def stored_settings(self, kind: str | None = None) -> Settings | None:
        """The settings of the run that is here, or None where a new one may start."""
        if self.manifest.is_file():
            return Run(self.path).expect(kind).settings
        if not files.holds_only(self.path, *claim.NAMES, self.log.name):
            raise UserError(f"{self.path} exists and is not a run folder. Choose another --out.")
        return None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other trainers out."""
        with claim.claimed(self.path) as self.token:
            yield

    def check_same(self, settings: Settings, fingerprint: str, parent: str | None = None) -> None:
        """Refuse to go on with a run that has other data, other settings or another parent."""
        if (stored := self.stored_settings()) is None:
            return
        if Run(self.path).fingerprint != fingerprint:
            raise UserError(f"{self.path} holds a run on other data. Choose another --out.")
        if parent is not None and Run(self.path).parent not in (None, parent):
            raise UserError(f"{self.path} holds a run that went on from another model. Choose another --out.")
        old, new = stored.flat(), settings.flat()
        if changed := [
            key for key in new if old[key] != new[key] and not DECLARED[key].metadata["may_change"]
        ]:
            listed = ", ".join(f"{key} is {old[key]} there and {new[key]} here" for key in changed)
            raise UserError(f"{self.path} holds a run with other settings: {listed}. Choose another --out.")

    def record(self, settings: Settings, fingerprint: str, kind: str, parent: str | None = None) -> None:
        """Figures that were taken under other settings go first."""
        if self.manifest.is_file():
            before = Run(self.path)
            parent = parent or before.parent
            if before.settings != settings:
                files.remove(self.metrics)
        content = {"kind": kind, "data": fingerprint, "parent": parent, "settings": asdict(settings)}
        files.write_json(self.manifest, content)

    def remove(self) -> None:
        """Its own files, the manifest first. What a user has put beside them stays."""
        own = self.manifest, self.metrics, self.checkpoints, self.memory, self.start, self.tree_file
        for location in (*own, self.split_file, self.data_folder, self.progress):
            files.remove(location)

    def copy_to(self, other: Run) -> None:
        """As an ordinary run, with all that it shares."""
        for name in (
            "data_folder",
            "split_file",
            "tree_file",
            "checkpoints",
            "memory",
            "progress",
            "manifest",
        ):
            if getattr(self, name).exists():
                files.copy(getattr(self, name), getattr(other, name))

    def starting_vectors(self, low: int, high: int) -> Iterator[tuple[int, Tensor]]:
        """Pieces of these rows, each with the number of its first. The top clusters follow the last row."""
        for first, stored in tensors.read_rows(self.start, files.read_json(self.start_record), low, high):
            yield first, stored["vectors"]
