"""A sweep's trial, as a function trainable of Ray Tune.

A trial reports `percent` and `score` at each validation. Its last report has `status`, `score`, `ranking`
and `error`. Its checkpoints are in its run folder, so a trial that is started again resumes from there.
"""

import os
from dataclasses import dataclass
from typing import Any

from ray import tune

from distgrow.errors import UserError, WorkerError
from distgrow.launch.job import Cluster, WorkerSpec
from distgrow.launch.worker import take_threads
from distgrow.messages import logger
from distgrow.tuning.space import Point
from distgrow.tuning.sweep import FAILED, RUNNING, Sweep


@dataclass(frozen=True)
class TrialContext:
    """What all trials of an experiment have in common."""

    cluster: Cluster
    sweep: Sweep
    worker_spec: WorkerSpec

    @property
    def uses_ray_train(self) -> bool:
        """A single worker trains in the trial's own process, unless DeepSpeed needs a process group."""
        sweep = self.sweep
        deepspeed = sweep.settings.train.deepspeed is not None or "train.deepspeed" in sweep.space.varied
        return self.worker_spec.most > 1 or deepspeed


def run_trial(config: dict[str, Any], context: TrialContext) -> None:
    """`config` has the trial's `number` and its point of the space."""
    # Tune reuses this process once a pruned trial has let go of its model, and would wait only 2 s for that.
    os.environ["TUNE_FUNCTION_THREAD_TIMEOUT_S"] = "600"
    record = context.sweep.trial(config["number"])
    if record is None or record.status == RUNNING:
        tune.report(_train(config, context))
    else:  # it ended after Tune last saved its state
        tune.report(_last_report(record.status, record.objective))


def _train(config: dict[str, Any], context: TrialContext) -> dict[str, Any]:
    """Returns the last report. It raises only a failure that a second try might not have."""
    logger.setLevel("WARNING")
    take_threads(context.cluster, 1 if context.uses_ray_train else context.worker_spec.threads)
    from distgrow.launch.trial_training import train_trial  # its libraries read the thread limits at import

    point = context.sweep.space.point_of(config)
    cluster = context.cluster if context.uses_ray_train else None
    try:
        result = train_trial(context.sweep, config["number"], point, context.worker_spec, cluster)
    except Exception as error:
        if isinstance(error, UserError | MemoryError) or "out of memory" in str(error):
            return _last_report(FAILED, None, error=str(error) or "Out of memory.")
        raise WorkerError(f"{type(error).__name__}: {error}") from error
    return _last_report(result.status, result.score, result.ranking)


def _last_report(
    status: str, score: float | None, ranking: Point | None = None, error: str = ""
) -> dict[str, Any]:
    return {"done": True, "status": status, "score": score, "ranking": ranking or {}, "error": error}
