"""A run folder: everything a trained model needs, with no pickle and no path to anything outside it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

from distgrow.config import Settings, changed_settings
from distgrow.errors import UserError
from distgrow.storage import files, locks
from distgrow.storage.event_log import EventLog
from distgrow.storage.files import Location
from distgrow.storage.migrations.runs import RunManifest, run_manifest

RECOMMENDER = "recommender"
RERANKER = "reranker"
_COMMANDS = {RECOMMENDER: "`distgrow evaluate`, `recommend` and the like", RERANKER: "`distgrow rerank`"}


@dataclass
class RunFolder:
    """The layout of a run on disk or in a bucket, and the settings that it records."""

    path: Location
    token: str | None = None  # of the lock under which it is being trained
    shared: Location | None = None  # where a sweep keeps the data, the split and the partitions
    private: bool = False  # whether it maps copies of its files, which nothing can change under it

    def __post_init__(self) -> None:
        self.path = files.absolute(self.path)
        self.lock_folder = self.path
        self.manifest = self.path / "run.json"
        self.log = self.path / "train.log"
        self.progress = self.path / "progress.jsonl"
        self.event_log = EventLog(self.progress)
        self.stop_request = self.path / ".stop"
        self.checkpoints = self.path / "checkpoints"
        self.metrics = self.path / "metrics.json"
        self.memory = self.path / "memory"  # the rescorer's files
        self.rescorer_record = self.memory / "memory.json"
        self.caught_up = self.path / "caught-up"  # the model after it has learned the held-out events
        self.catch_up_record = self.caught_up / "caught-up.json"
        self.data_folder = (self.shared or self.path) / "data"
        self.split_file = (self.shared or self.path) / "split.safetensors"

    @property
    def catalog(self) -> Location:
        """The partition's folder. Trials share one if they agree in all that it depends on."""
        if self.shared is None or self.kind == RERANKER:
            return self.path
        settings = self.settings
        parts = (
            settings.model.partition_width,
            settings.fading.rank,
            settings.fading.partition,
            int(settings.has_negative_rows),
            settings.seed,
        )
        return self.shared / "-".join(map(str, ("catalog", *parts)))

    @property
    def tree_file(self) -> Location:
        return self.catalog / "partition.safetensors"

    @property
    def start(self) -> Location:
        """The folder of the weights that training starts from."""
        return self.catalog / "start"

    @property
    def start_record(self) -> Location:
        return self.start / "start.json"

    @property
    def kind(self) -> str:
        return self._recorded.kind

    def expect(self, kind: str | None) -> Self:
        if kind not in (None, self.kind):
            commands = _COMMANDS[self.kind]
            raise UserError(f"{self.path} holds a {self.kind}, not a {kind}. It is for {commands}.")
        return self

    @property
    def fingerprint(self) -> str:
        """A hash of the data that it trains on."""
        return self._recorded.fingerprint

    @property
    def parent(self) -> str | None:
        """The `identity` of the model that it went on from, where that is recorded."""
        return self._recorded.parent

    @property
    def wants_rescorer(self) -> bool:
        return self.kind == RECOMMENDER and self._recorded.needs_rescorer

    @cached_property
    def _recorded(self) -> RunManifest:
        if not self.manifest.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no {self.manifest.name}.")
        return run_manifest(self.manifest)

    @cached_property
    def settings(self) -> Settings:
        return Settings().updated(self._recorded.settings)

    def rescorer_report(self) -> dict[str, Any]:
        """What validation made of the transition memory. Empty where the run has none, or wants none."""
        wanted = self.settings.model.memory and self.rescorer_record.exists()
        return files.read_json(self.rescorer_record) if wanted else {}

    def stored_settings(self, kind: str | None = None) -> Settings | None:
        """The settings of the run that is here, or None where a new one may start."""
        if self.manifest.is_file():
            return RunFolder(self.path).expect(kind).settings
        if not files.holds_only(self.path, *locks.NAMES, self.log.name):
            raise UserError(f"{self.path} exists and is not a run folder. Choose another --out.")
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out."""
        with locks.locked(self.path) as self.token:
            yield

    def check_same(self, settings: Settings, fingerprint: str, parent: str | None = None) -> None:
        """Refuse to go on with a run that has other data, other settings or another parent."""
        stored = self.stored_settings()
        if stored is None:
            return
        if RunFolder(self.path).fingerprint != fingerprint:
            raise UserError(f"{self.path} holds a run on other data. Choose another --out.")
        if parent is not None and RunFolder(self.path).parent not in (None, parent):
            raise UserError(f"{self.path} holds a run that went on from another model. Choose another --out.")
        changed = changed_settings(stored, settings, "resume")
        if changed:
            old = stored.flat()
            new = settings.flat()
            listed = ", ".join(f"{key} is {old[key]} there and {new[key]} here" for key in changed)
            raise UserError(f"{self.path} holds a run with other settings: {listed}. Choose another --out.")

    def record(self, settings: Settings, fingerprint: str, kind: str, parent: str | None = None) -> None:
        """Write the manifest. Metrics that were taken under other settings are removed first."""
        if self.manifest.is_file():
            before = RunFolder(self.path)
            parent = parent or before.parent
            if before.settings != settings:
                files.remove(self.metrics)
        content = {"kind": kind, "data": fingerprint, "parent": parent, "settings": asdict(settings)}
        files.write_json(self.manifest, content)

    def remove(self) -> None:
        """Remove its own files, the manifest first. What a user has put beside them stays."""
        own = self.manifest, self.metrics, self.caught_up, self.checkpoints, self.memory, self.start
        for location in (*own, self.tree_file, self.split_file, self.data_folder, self.progress):
            files.remove(location)

    def copy_to(self, other: RunFolder) -> None:
        """Copy it as a self-contained run, with the files that it shares. The manifest comes last."""
        for name in (
            "data_folder",
            "split_file",
            "tree_file",
            "checkpoints",
            "memory",
            "caught_up",
            "progress",
            "manifest",
        ):
            if getattr(self, name).exists():
                files.copy(getattr(self, name), getattr(other, name))
