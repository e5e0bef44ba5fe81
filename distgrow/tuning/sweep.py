"""A sweep's folder. Each trial has a JSON record there from its start, and that record is the authority."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, TypedDict, cast

from distgrow.config import Settings
from distgrow.data.sizes import Sizes
from distgrow.storage import files
from distgrow.storage.files import Location
from distgrow.storage.migrations.sweeps import sweep_manifest
from distgrow.tuning.space import Point, Space, Values

RUNNING = "running"
FINISHED = "finished"
PRUNED = "pruned"
FAILED = "failed"
OUT_OF_TIME = "out of time"

FIRST = 0  # the number of the trial that has the defaults
RUNGS = (10, 30)  # the percentages of its steps at which ASHA may prune a trial
REDUCTION = 3  # one trial in this many passes each rung


class Manifest(TypedDict):
    """The content of `sweep.json`: what is swept, and how."""

    kind: str  # recommender or reranker
    metric: str  # the name of the score, for people
    data: str  # its fingerprint
    parent: str | None  # the identity of the model that trials start from
    sizes: dict[str, int] | None  # a reranker has none
    settings: dict[str, Any]  # all those of the first trial, by dotted name
    space: dict[str, Values]
    search: str  # optuna, random or grid
    pruning: bool


@dataclass
class Trial:
    """The record of one trial. Trials are numbered from 0, without gaps."""

    number: int
    settings: Point  # those that the space varies
    status: str = RUNNING
    score: float | None = None  # on validation: the whole model's if finished, or else the network's last
    curve: list[list[float]] = field(default_factory=list)  # pairs: percent of the steps, the network's score
    seconds: float = 0.0
    ended: float = 0.0  # in seconds of the sweep, over all its commands
    host: str = ""
    error: str = ""

    @property
    def objective(self) -> float | None:
        """The score that guides the search. A trial that failed or was cut off has none."""
        return self.score if self.status in (FINISHED, PRUNED) else None

    def end(self, status: str, ended: float, score: float | None = None) -> None:
        """Without a score of the whole model, the trial keeps its network's last one."""
        if score is None and self.curve:
            score = self.curve[-1][1]
        self.status = status
        self.ended = ended
        self.score = score


@dataclass(frozen=True)
class Budget:
    """What a sweep may use over all its commands. Either limit may be infinite."""

    trials: float
    seconds: float
    spent: float  # of the seconds, so far


@dataclass
class Sweep:
    """The layout of a sweep on disk or in a bucket."""

    path: Location

    def __post_init__(self) -> None:
        self.path = files.absolute(self.path)
        self.manifest = self.path / "sweep.json"
        self.log = self.path / "tune.log"
        self.best = self.path / "best"
        self.shared = self.path / "shared"  # the data, the split and the partitions
        self.tune_state = self.path / "tune"  # Ray Tune's pickles; the sweep can do without them
        self._records = self.path / "trials"
        self._runs = self.path / "runs"

    @cached_property
    def recorded(self) -> Manifest:
        return cast(Manifest, sweep_manifest(self.manifest))

    @property
    def settings(self) -> Settings:
        """Those of the first trial."""
        return Settings().updated(self.recorded["settings"])

    @property
    def sizes(self) -> Sizes | None:
        sizes = self.recorded["sizes"]
        return Sizes(**sizes) if sizes else None

    @property
    def space(self) -> Space:
        return Space({}, self.recorded["space"])

    @property
    def defaults(self) -> Point:
        """The first trial's point. It may lie outside the space."""
        return self.space.point_of(self.recorded["settings"])

    def run_folder(self, number: int) -> Location:
        return self._runs / f"{number:04d}"

    def _record_file(self, number: int) -> Location:
        return self._records / f"{number:04d}.json"

    def trial(self, number: int) -> Trial | None:
        location = self._record_file(number)
        return Trial(**files.read_json(location)) if location.exists() else None

    def trials(self) -> list[Trial]:
        records = files.entries(self._records, "[0-9]*.json")
        trials = [Trial(**files.read_json(record)) for record in records]
        return sorted(trials, key=lambda trial: trial.number)

    def record(self, trial: Trial) -> None:
        files.write_json(self._record_file(trial.number), asdict(trial))

    def remove_unneeded_runs(self, trials: list[Trial]) -> None:
        """Only the running trials and the best finished one keep their weights."""
        best = winner(trials)
        kept = {trial.number for trial in trials if trial.status == RUNNING or trial is best}
        for folder in files.entries(self._runs, "[0-9]*[0-9]"):
            if int(folder.name) not in kept:
                files.remove(folder)


def winner(trials: list[Trial]) -> Trial | None:
    """The finished trial with the best score. Of equal scores, the earliest."""
    finished = [trial for trial in trials if trial.status == FINISHED]
    return max(finished, key=lambda trial: trial.score or 0, default=None)


def running(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.status == RUNNING]


def seconds_spent(trials: list[Trial]) -> float:
    """How much of the time budget is used. What a kill cut short does not count."""
    return max((trial.ended for trial in trials), default=0.0)
