"""What Ray Tune calls during an experiment: the scheduler that prunes, and the callback that records."""

import pickle
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler
from ray.tune.search import ConcurrencyLimiter

from distgrow.launch.resources import last_line
from distgrow.messages import logger
from distgrow.storage import files
from distgrow.storage.run_folder import RunFolder
from distgrow.tuning.progress import announce
from distgrow.tuning.sweep import (
    FAILED,
    FIRST,
    PRUNED,
    REDUCTION,
    RUNGS,
    RUNNING,
    Sweep,
    Trial,
    seconds_spent,
)


class Pruner(FIFOScheduler):
    """Tune's ASHA, which spares the first trial and keeps its rungs from one experiment to the next.

    `Tuner.restore` does not restore a scheduler, so this one saves itself.
    """

    def __init__(self, sweep: Sweep, uses_ray_train: bool) -> None:
        super().__init__()
        self._sweep = sweep
        self._uses_ray_train = uses_ray_train
        self._state_file = sweep.tune_state / f"asha-{ray.__version__}.pkl"

    @cached_property
    def _asha(self) -> ASHAScheduler:
        asha = ASHAScheduler(
            time_attr="percent",
            metric="score",
            mode="max",
            grace_period=RUNGS[0],
            reduction_factor=REDUCTION,
            max_t=RUNGS[-1] + 1,  # no rung lies beyond this
            stop_last_trials=False,  # and a trial that passes them all runs to its end
        )
        # Without its file, ASHA compares only the trials that are still to come.
        with suppress(Exception), files.fetched(self._state_file) as path:
            asha.restore(str(path))
        return asha

    def on_trial_add(self, tune_controller: Any, trial: TuneTrial) -> None:
        self._asha.on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]) -> str:
        decision = self._asha.on_trial_result(tune_controller, trial, result)
        number = trial.config["number"]
        if decision != self.STOP or number == FIRST:
            return self.CONTINUE
        if self._uses_ray_train:
            # Tune would end the trial's process. Without Ray's dashboard, nothing would then free the
            # resources of its workers. So they are asked to stop, and the trial reports itself as pruned.
            RunFolder(self._sweep.run_folder(number)).stop_request.touch()
            return self.CONTINUE
        return self.STOP

    def on_trial_complete(self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]) -> None:
        with files.atomic(self._state_file) as draft:
            self._asha.save(str(draft))


class OutOfStep(RuntimeError):
    """A restored experiment disagrees with the trials' records, or its own files with each other."""


class Recorder(tune.Callback):
    """The callback that writes each trial's JSON record, and tells the user of its end."""

    def __init__(self, sweep: Sweep, limiter: ConcurrencyLimiter, seeded: int, spent: float) -> None:
        """The experiment starts with `seeded` records, after `spent` seconds of the sweep."""
        self._sweep = sweep
        self._limiter = limiter
        self._seeded = seeded
        self._spent = spent

    def setup(self, *arguments: Any, **info: Any) -> None:
        """Tune restores a callback as it was constructed, so all that changes is read here."""
        self._records = self._sweep.trials()
        self._began = time.monotonic() - max(self._spent, seconds_spent(self._records))
        self._is_first_step = True

    def on_step_begin(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        """Give each trial that the searcher has added a record."""
        configs = {trial.config["number"]: trial.config for trial in trials}
        while len(self._records) in configs:
            number = len(self._records)
            self._records.append(Trial(number, self._sweep.space.point_of(configs[number])))
            self._sweep.record(self._records[number])
        self._check_in_step(trials)
        if self._is_first_step and trials:
            logger.info("Ray Tune has restored its experiment.")
        self._is_first_step = False

    def _check_in_step(self, trials: list[TuneTrial]) -> None:
        """Tune saves its state only now and then, and in several files. A kill can come in between."""
        added = sorted(trial.config["number"] for trial in trials if trial.config["number"] >= self._seeded)
        if added != list(range(self._seeded, len(self._records))):
            raise OutOfStep("Ray Tune's trials are not those that the sweep has recorded.")
        unfinished = {trial.trial_id for trial in trials if not trial.is_finished()}
        if self._limiter.live_trials - unfinished:
            raise OutOfStep("Ray Tune's searcher waits for a trial that is not running.")

    def on_trial_result(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, result: dict[str, Any], **info: Any
    ) -> None:
        record = self._records[trial.config["number"]]
        if record.status != RUNNING:  # it ended after Tune last saved its state
            return
        record.seconds = result["time_total_s"]
        record.host = result["node_ip"]
        if "status" in result:  # the trial's last report
            record.settings |= result["ranking"]
            self._end(record, result["status"], result["score"], result["error"])
            return
        reached = record.curve[-1][0] if record.curve else -1
        if result["percent"] > reached:  # a resumed trial repeats its earlier scores
            record.curve.append([result["percent"], result["score"]])
        if result["done"]:
            self._end(record, PRUNED)
        else:
            self._sweep.record(record)

    def on_trial_error(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        """Its second try has failed too."""
        record = self._records[trial.config["number"]]
        if record.status == RUNNING:
            self._end(record, FAILED, error=_cause_of_failure(trial))

    def _end(self, record: Trial, status: str, score: float | None = None, error: str = "") -> None:
        record.error = error
        record.end(status, time.monotonic() - self._began, score)
        self._sweep.record(record)
        announce(self._sweep, record, self._records)
        with suppress(OSError):  # a failed trial's workers may still be writing; a later call removes that
            self._sweep.remove_unneeded_runs(self._records)


def _cause_of_failure(trial: TuneTrial) -> str:
    # `get_pickled_error` reads the experiment's storage, which Tune has not yet copied this file to.
    file = trial.pickled_error_file
    error = pickle.loads(Path(file).read_bytes()) if file else None
    if error is None or isinstance(error, ray.exceptions.RayActorError | ray.exceptions.OutOfMemoryError):
        return "Its process died, perhaps out of memory."
    return last_line(error)
