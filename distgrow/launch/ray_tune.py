"""A sweep on Ray Tune. The sweep's folder is its only memory, so a killed one is begun anew from there."""

import math
import os
import time
from collections import deque
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from distgrow.launch.job import Cluster, WorkerSpec
from distgrow.launch.resources import last_line
from distgrow.launch.trial import TrialActor, TrialContext
from distgrow.messages import logger
from distgrow.tuning.search import next_settings
from distgrow.tuning.sweep import FAILED, FINISHED, PRUNED, REDUCTION, RUNGS, RUNNING, Sweep, Trial, winner


class _Trials(Searcher):
    """Hands out trials, those that a kill cut short first, and records what becomes of them."""

    def __init__(self, order: TrialContext, budget: float, seconds: float, at_once: int) -> None:
        super().__init__(metric="score", mode="max")
        self._order, self._sweep, self._budget, self._at_once = order, order.sweep, budget, at_once
        self.trials, self._live = order.sweep.trials(), dict[str, Trial]()
        self._cut_short = deque(trial for trial in self.trials if trial.status == RUNNING)
        self._began = time.monotonic() - max((trial.ended for trial in self.trials), default=0)
        self._deadline = self._began + seconds

    def suggest(self, trial_id: str) -> Any:
        if len(self._live) >= self._at_once:
            return None
        left = self._deadline - time.monotonic()
        if self._cut_short:
            trial = self._cut_short.popleft()
        elif (
            len(self.trials) >= self._budget
            or (left < 0 and self.trials)
            or (settings := next_settings(self._sweep, self.trials)) is None
        ):
            return Searcher.FINISHED
        else:
            self.trials.append(trial := Trial(len(self.trials), settings))
            self._sweep.record(trial)
        self._live[trial_id] = trial
        # The defaults run to their end, so that a sweep always has a model, and none worse than theirs.
        return {
            "order": self._order,
            "number": trial.number,
            "settings": trial.settings,
            "seconds": left if trial.number else math.inf,
        }

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        trial = self._live[trial_id]
        if result["status"] == RUNNING and [result["percent"], result["score"]] not in trial.curve:
            trial.curve.append([result["percent"], result["score"]])

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if result is None or error:
            return  # `_Failures` has the cause
        self.on_trial_result(trial_id, result)
        trial = self._live[trial_id]
        trial.settings |= dict(result.get("ranking", ()))
        trial.seconds, trial.host = result["seconds"], result["host"]
        trial.score = (
            result["score"] if result["status"] == FINISHED else trial.curve[-1][1] if trial.curve else None
        )
        self.end(
            trial_id, PRUNED if result["status"] == RUNNING else result["status"], result.get("error", "")
        )

    def end(self, trial_id: str, status: str, error: str) -> None:
        trial = self._live.pop(trial_id)
        trial.status, trial.error, trial.ended = status, error, time.monotonic() - self._began
        self._sweep.record(trial)
        if status in (FINISHED, FAILED):  # the others are still stopping, and then remove themselves
            self._sweep.tidy(
                [t if t.status in (FINISHED, FAILED) else replace(t, status=RUNNING) for t in self.trials]
            )
        metric = self._sweep.recorded["metric"] if status == FINISHED else "score"
        how = (
            error
            if status == FAILED
            else ""
            if trial.score is None
            else f"validation {metric} {trial.score:.4f}"
        )
        best = ", the best so far" if trial is winner(self.trials) else ""
        logger.info(
            "Trial %d %s after %.0f s%s%s", trial.number, status, trial.seconds, how and f": {how}", best
        )

    def get_state(self) -> dict[str, Any]:
        return {}

    def save(self, checkpoint_path: str) -> None:
        """Tune's snapshots are never read."""
        open(checkpoint_path, "wb").close()


class _Failures(tune.Callback):
    def __init__(self, trials: _Trials) -> None:
        self._trials = trials

    def __reduce__(self) -> Any:
        return tune.Callback, ()

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        error = trial.get_pickled_error()
        died = error is None or isinstance(
            error, ray.exceptions.RayActorError | ray.exceptions.OutOfMemoryError
        )
        self._trials.end(
            trial.trial_id, FAILED, "Its process died, perhaps out of memory." if died else last_line(error)
        )


class _Asha(ASHAScheduler):
    def __init__(self, earlier: list[Trial]) -> None:
        super().__init__(
            "percent", "score", "max", max_t=101, grace_period=RUNGS[0], reduction_factor=REDUCTION
        )
        for trial in (trial for trial in earlier if trial.status != RUNNING):
            stand_in: Any = SimpleNamespace(trial_id=trial.number, config={"number": trial.number})
            self.on_trial_add(None, stand_in)  # type: ignore[arg-type]
            for percent, score in trial.curve:
                self.on_trial_result(None, stand_in, {"percent": percent, "score": score})

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if result["percent"] >= 85:  # little is left to save
            return self.CONTINUE
        decision = super().on_trial_result(tune_controller, trial, result)
        return decision if trial.config["number"] else self.CONTINUE


def sweep(
    cluster: Cluster, folder: Sweep, worker_spec: WorkerSpec, at_once: int, budget: float, seconds: float
) -> None:
    os.environ.update(
        TUNE_MAX_PENDING_TRIALS_PG=str(at_once),
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
        TUNE_DISABLE_SIGINT_HANDLER="1",
    )
    trials = _Trials(TrialContext(cluster, folder, worker_spec), budget, seconds, at_once)
    # A trial that only drives Ray Train takes no CPU, so it can never hold one that its workers wait for.
    needs: dict[str, float] = (
        {"CPU": worker_spec.threads, "GPU": int(worker_spec.device == "cuda")}
        if worker_spec.most == 1
        else {"CPU": 0, "memory": 1 << 28}
    )
    tune.Tuner(
        tune.with_resources(TrialActor, tune.PlacementGroupFactory([needs])),
        tune_config=tune.TuneConfig(
            search_alg=trials,
            scheduler=_Asha(trials.trials) if folder.recorded["pruning"] else None,
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=os.path.join(cluster.scratch, "tune"),
            verbose=0,
            callbacks=[_Failures(trials)],
            failure_config=tune.FailureConfig(max_failures=1),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
