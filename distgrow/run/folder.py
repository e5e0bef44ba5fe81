"""A run folder: everything a trained model needs, with no pickle and no path to anything outside it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy

from distgrow import files
from distgrow.catalog.tree import Tree
from distgrow.config import DECLARED, Settings
from distgrow.data import prepared
from distgrow.data.split import Split
from distgrow.errors import UserError

# What a run of format 1 was trained with, for the settings that it does not record.
_SINCE_FORMAT_2 = {"model.convolution": 0, "model.cluster_input": 1.0, "fading.offset": False}


@dataclass
class Run:
    path: Path

    def __post_init__(self) -> None:
        self.path = self.path.expanduser().absolute()
        self.manifest, self.log = self.path / "run.json", self.path / "train.log"
        self.progress, self.stop_request = self.path / "progress.jsonl", self.path / ".stop"
        self.checkpoints, self.metrics = self.path / "checkpoints", self.path / "metrics.json"
        self.start, self.memory = self.path / "start.safetensors", self.path / "memory"
        self.memory_record = self.memory / "memory.json"
        self._data, self._split = self.path / "data", self.path / "split.safetensors"
        self._tree, self._lock = self.path / "partition.safetensors", self.path / ".lock"

    @cached_property
    def _recorded(self) -> dict[str, Any]:
        if not self.manifest.is_file():
            raise UserError(f"{self.path} is not a run folder: it has no {self.manifest.name}.")
        return files.read_json(self.manifest)

    @cached_property
    def settings(self) -> Settings:
        return Settings().updated(_SINCE_FORMAT_2).updated(self._recorded["settings"])

    @cached_property
    def data(self) -> prepared.Prepared:
        return prepared.load(self._data)

    @cached_property
    def split(self) -> Split:
        return Split(**_read_arrays(self._split))

    @cached_property
    def tree(self) -> Tree:
        return Tree(**_read_arrays(self._tree))

    @property
    def has_tree(self) -> bool:
        return self._tree.exists()

    def remembered(self) -> dict[str, Any]:
        """What validation made of the transition memory. Empty where the run has none, or wants none."""
        wanted = self.settings.model.memory and self.memory_record.exists()
        return files.read_json(self.memory_record) if wanted else {}

    def stored_settings(self) -> Settings | None:
        """The settings of the run that is here, or None where a new one may start."""
        if self.manifest.is_file():
            return Run(self.path).settings
        if self.path.exists() and not (self.path.is_dir() and all(map(self._is_debris, self.path.iterdir()))):
            raise UserError(f"{self.path} exists and is not a run folder. Choose another --out.")
        return None

    def _is_debris(self, entry: Path) -> bool:
        return entry == self._lock or entry.name.endswith(files.UNFINISHED)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other trainers out. The lock dies with its process."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self._lock).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"Another distgrow is training in {self.path}.") from None
        with held:
            yield

    def check_same(self, settings: Settings, data: prepared.Prepared) -> None:
        """Refuse to go on with a run that has other data or settings."""
        if (stored := self.stored_settings()) is None:
            return
        if files.read_json(self.manifest)["data"] != data.fingerprint:
            raise UserError(f"{self.path} holds a run on other data. Choose another --out.")
        old, new = stored.flat(), settings.flat()
        if changed := [
            key for key in new if old[key] != new[key] and not DECLARED[key].metadata["may_change"]
        ]:
            listed = ", ".join(f"{key} is {old[key]} there and {new[key]} here" for key in changed)
            raise UserError(f"{self.path} holds a run with other settings: {listed}. Choose another --out.")

    def begin(self, settings: Settings, data: prepared.Prepared, split: Split) -> None:
        """Record what is to be trained. Parts that an earlier attempt wrote are kept."""
        self.check_same(settings, data)
        files.write_json(self.manifest, {"data": data.fingerprint, "settings": asdict(settings)})
        if not self._data.exists():
            data.save(self._data)
        if not self._split.exists():
            _write_arrays(self._split, vars(split))
        self.stop_request.unlink(missing_ok=True)

    def save_catalog(self, tree: Tree, starting_vectors: np.ndarray) -> None:
        _write_arrays(self.start, {"vectors": starting_vectors})
        _write_arrays(self._tree, tree.arrays())

    @contextmanager
    def starting_vectors(self) -> Iterator[Any]:
        """Something to slice, so that a worker reads only its own rows."""
        with damage_named(self.start), safetensors.safe_open(self.start, "pt") as file:
            yield file.get_slice("vectors")

    def report(self, event: str, **values: Any) -> None:
        """Add a line to the progress file, which the command that started the run follows."""
        with self.progress.open("a") as file:
            file.write(json.dumps({"event": event, **values}) + "\n")


def _write_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    with files.atomic(path) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays))  # `save_file` would leave it to its owner alone


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    with damage_named(path):
        return safetensors.numpy.load_file(path)


@contextmanager
def damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error
