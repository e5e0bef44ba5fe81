"""A sweep as experiments of Ray Tune, in the driver's process.

Tune searches, prunes, keeps the time and retries, and it saves an experiment's state in the sweep's folder.
A killed experiment is restored from there. That state is pickled, though, and fixes a budget, a path and a
version of Ray. Where it does not fit, a further experiment is seeded with the trials' JSON records.
"""

import math
import os
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import optuna
import pyarrow.fs
import ray
from ray import tune
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

from distgrow.launch.job import Cluster, WorkerSpec
from distgrow.launch.trial import TrialContext, run_trial
from distgrow.launch.tune_hooks import Pruner, Recorder
from distgrow.storage import files
from distgrow.storage.remote import Remote
from distgrow.storage.uris import without_secrets
from distgrow.tuning.search import STUDY_NAME, DefineByRun, DistinctSampler, seeded_storage, trials_to_run
from distgrow.tuning.sweep import Budget, Sweep, Trial

_TRAIN_DRIVER_BYTES = 1 << 28


def search(cluster: Cluster, sweep: Sweep, worker_spec: WorkerSpec, at_once: int, budget: Budget) -> None:
    """Run trials until the budget is spent. Those that the end of the time stops stay recorded as running."""
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"
    began = time.monotonic() - budget.spent
    experiment = _Experiment(
        TrialContext(cluster, sweep, worker_spec), at_once, budget.trials, budget.seconds
    )
    experiment.restore()
    spent = time.monotonic() - began
    if spent < budget.seconds:
        experiment.start(spent)


def make_searcher(sweep: Sweep, trials: list[Trial], budget: float) -> OptunaSearch:
    """It suggests the running trials first, then new points. A grid is a queue, so it never samples."""
    return OptunaSearch(
        DefineByRun(sweep.space),
        metric="score",
        mode="max",
        sampler=DistinctSampler(sweep, trials),
        study_name=STUDY_NAME,
        storage=seeded_storage(sweep, trials, budget),
    )


@dataclass(frozen=True)
class _Experiment:
    """One experiment of Ray Tune. Its budgets count the earlier experiments of the sweep too."""

    context: TrialContext
    at_once: int
    budget: float  # trials
    seconds: float

    def restore(self) -> None:
        """Go on with the stored experiment, if it was started for this same budget and place."""
        try:
            if not self._is_stored():
                return
            path, filesystem = self._storage()
            tuner = tune.Tuner.restore(f"{path}/experiment", self._trainable(), storage_filesystem=filesystem)
            tuner.fit()
        except Exception:
            # A kill can leave Tune's files cut short or out of date. A real fault recurs in `start`.
            print("Ray Tune's stored experiment cannot go on. A new one follows.", flush=True)
            traceback.print_exc()

    def start(self, spent: float) -> None:
        """Replace the stored experiment with a new one, if any trial is left to run."""
        sweep = self.context.sweep
        trials = sweep.trials()
        count = trials_to_run(sweep, trials, self.budget)
        if not count:
            return
        files.remove(self._stamp_file)
        files.remove(self._home / "experiment")

        limiter = ConcurrencyLimiter(make_searcher(sweep, trials, self.budget), self.at_once)
        tune_config = tune.TuneConfig(
            search_alg=limiter,
            scheduler=Pruner(sweep, self.context.uses_ray_train) if sweep.recorded["pruning"] else None,
            num_samples=int(count) if math.isfinite(count) else -1,
            time_budget_s=self.seconds - spent if math.isfinite(self.seconds) else None,
            reuse_actors=True,
            trial_dirname_creator=attrgetter("trial_id"),
        )
        path, filesystem = self._storage()
        run_config = tune.RunConfig(
            name="experiment",
            storage_path=path,
            storage_filesystem=filesystem,
            verbose=0,
            callbacks=[Recorder(sweep, limiter, len(trials), spent)],
            failure_config=tune.FailureConfig(max_failures=1),
        )
        tuner = tune.Tuner(self._trainable(), tune_config=tune_config, run_config=run_config)
        files.write_json(self._stamp_file, self._stamp())
        tuner.fit()

    def _trainable(self) -> Callable[[dict[str, Any]], None]:
        worker_spec = self.context.worker_spec
        resources: dict[str, float]
        if self.context.uses_ray_train:
            # It takes no CPU, so it can never hold one that its workers wait for.
            resources = {"CPU": 0, "memory": _TRAIN_DRIVER_BYTES}
        else:
            resources = {"CPU": worker_spec.threads, "GPU": 1 if worker_spec.device == "cuda" else 0}
        trainable = tune.with_parameters(run_trial, context=self.context)
        return tune.with_resources(trainable, tune.PlacementGroupFactory([resources]))

    @property
    def _home(self) -> files.Location:
        """The folder of Tune's state. Tune would pickle a URI's credentials, so with those none is kept."""
        location = self.context.sweep.tune_state
        if isinstance(location, Remote) and without_secrets(location.root) != location.root:
            return Path(self.context.cluster.scratch, "tune")
        return location

    def _storage(self) -> tuple[str, pyarrow.fs.FileSystem | None]:
        """`_home`, as Tune takes it."""
        home = self._home
        if isinstance(home, Remote):
            return home.key, home.filesystem
        return str(home), None

    @property
    def _stamp_file(self) -> files.Location:
        return self._home / "experiment.json"

    def _is_stored(self) -> bool:
        if not self._stamp_file.exists():
            return False
        stored = files.read_json(self._stamp_file)
        sweep = self.context.sweep
        # Towards its end, a sweep has fewer trials left than the stored experiment may run at once.
        stored["at_once"] = min(stored["at_once"], trials_to_run(sweep, sweep.trials(), self.budget))
        return stored == self._stamp()

    def _stamp(self) -> dict[str, Any]:
        """All that Tune's state fixes, and that a later command may want otherwise."""
        return {
            "ray": ray.__version__,
            "optuna": optuna.__version__,
            "path": str(self.context.sweep.path),
            "trials": str(self.budget),  # as text, since JSON has no infinity
            "seconds": str(self.seconds),
            "at_once": self.at_once,
            "ray_train": self.context.uses_ray_train,
        }
