"""A sweep's folder. Each trial has a record there from its start, so a killed sweep loses none that ended."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from distgrow.storage import files
from distgrow.storage.files import Location
from distgrow.tuning.space import Space

RUNNING, FINISHED, PRUNED, FAILED, OUT_OF_TIME = "running", "finished", "pruned", "failed", "out of time"
REDUCTION, RUNGS = 3, (10, 30)  # one trial in three passes each of these percentages of its steps


@dataclass
class Trial:
    number: int
    settings: dict[str, Any]  # those that the space varies
    status: str = RUNNING
    score: float | None = None  # on validation: of the whole model if finished, or else the network's last
    curve: list[list[float]] = field(default_factory=list)  # percent of the steps, and the network's score
    seconds: float = 0.0
    ended: float = 0.0  # in seconds of the sweep
    host: str = ""
    error: str = ""


@dataclass
class Sweep:
    path: Location

    def __post_init__(self) -> None:
        self.path = files.absolute(self.path)
        self.manifest, self.log = self.path / "sweep.json", self.path / "tune.log"
        self.best, self.shared = self.path / "best", self.path / "shared"
        self._records, self._runs = self.path / "trials", self.path / "runs"

    @cached_property
    def recorded(self) -> dict[str, Any]:
        """`data`, the first trial's `settings`, the `space`, and how it is searched."""
        return files.read_json(self.manifest)

    @cached_property
    def space(self) -> Space:
        return Space({}, self.recorded["space"])

    def run_folder(self, number: int) -> Location:
        return self._runs / f"{number:04d}"

    def trials(self) -> list[Trial]:
        found = [Trial(**files.read_json(path)) for path in files.entries(self._records, "[0-9]*.json")]
        return sorted(found, key=lambda trial: trial.number)

    def record(self, trial: Trial) -> None:
        files.write_json(self._records / f"{trial.number:04d}.json", asdict(trial))

    def tidy(self, trials: list[Trial]) -> None:
        """Of trials that have ended, only the best keeps its weights."""
        kept = {trial.number for trial in trials if trial.status == RUNNING or trial is winner(trials)}
        for folder in files.entries(self._runs, "[0-9]*[0-9]"):
            if int(folder.name) not in kept:
                files.remove(folder)


def winner(trials: list[Trial]) -> Trial | None:
    """Of equal scores, the earliest."""
    return max((t for t in trials if t.status == FINISHED), key=lambda t: t.score or 0, default=None)
