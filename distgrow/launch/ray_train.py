"""Run a job on Ray Train, which places the workers, takes their metrics and restarts them after a failure.

The checkpoints are not Ray's: restarted workers find the latest one in the run's folder.
"""

import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.train import (
    ControllerError,
    FailureConfig,
    RunConfig,
    ScalingConfig,
    UserCallback,
    WorkerGroupError,
)
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

from distgrow.errors import Stalled, UserError, WorkerError
from distgrow.launch import worker
from distgrow.launch.job import Cluster, Job
from distgrow.launch.monitor import Attempt, current_attempt, monitoring


def fit(cluster: Cluster, job: Job, callbacks: Sequence[UserCallback] = ()) -> Any:
    """Run the job to its end, and return what its function returned on rank 0.

    A worker's `UserError` is raised as it is, with no restart. Any other failure that outlasts the job's
    restarts is raised as a `WorkerError` that names the worker.
    """
    # Ray Train takes these two from the environment. A report waits for all workers, by default for ever,
    # and then until the next health check has collected the report before it.
    os.environ["RAY_TRAIN_COLLECTIVE_TIMEOUT_S"] = str(job.timeout)
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    with monitoring(may_restart=job.restarts > 0) as monitor:
        run_config = RunConfig(
            name=uuid.uuid4().hex,  # under a name that was used before, Ray would resume that job
            storage_path=os.path.join(cluster.scratch, "train"),
            failure_config=FailureConfig(max_failures=job.restarts),
            callbacks=[*callbacks, _FailureCallback(job, monitor)],  # type: ignore[list-item]
        )
        trainer = TorchTrainer(
            partial(worker.work, cluster, job, monitor),
            torch_config=_TorchConfig(timeout_s=round(job.timeout), cluster=cluster, monitor=monitor),
            scaling_config=_scaling_config(cluster, job),
            run_config=run_config,
        )
        try:
            return trainer.fit().return_value  # type: ignore[attr-defined]
        except WorkerGroupError as error:
            raise WorkerError(current_attempt(monitor).failure or "The workers failed.") from error
        except ControllerError as error:
            if isinstance(error.controller_failure, UserError | WorkerError):  # from `_FailureCallback`
                raise error.controller_failure from None
            raise


def _scaling_config(cluster: Cluster, job: Job) -> ScalingConfig:
    spec = job.worker_spec
    is_elastic = spec.least < spec.most
    # A private cluster has one nominal CPU for each worker, so that workers may outnumber the cores.
    cpus = 1 if cluster.is_private else spec.threads
    return ScalingConfig(
        num_workers=(spec.least, spec.most) if is_elastic else spec.most,  # type: ignore[arg-type]
        use_gpu=spec.device == "cuda",
        resources_per_worker={"CPU": cpus},
    )


@dataclass(kw_only=True)
class _TorchConfig(TorchConfig):
    """Ray's settings for torch's process group, and what `_Backend` needs besides."""

    cluster: Cluster
    monitor: ActorHandle

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Backend(Backend):
    """What Ray Train's controller does to each new set of workers, before they start on the job."""

    share_cuda_visible_devices = True  # NCCL goes straight from GPU to GPU only if it sees both

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        workers = worker_group.execute(worker.set_up)
        ray.get(backend_config.monitor.begin_attempt.remote(workers))
        # Ray's rendezvous listens on every interface, so workers of a private cluster meet through a file.
        if not backend_config.cluster.is_private:
            rays_backend = TorchConfig().backend_cls()
            rays_backend.on_start(worker_group, backend_config)


class _FailureCallback(UserCallback):
    """A hook in Ray Train's controller that names the worker at fault, and prevents a useless restart.

    Ray retries whatever a worker raises, but ends the job at once with what a callback raises.
    """

    def __init__(self, job: Job, monitor: ActorHandle) -> None:
        self._job = job
        self._monitor = monitor

    def after_exception(self, run_context: object, worker_exceptions: dict[int, Exception]) -> None:
        for error in worker_exceptions.values():
            if isinstance(error, UserError):
                raise error
        failure = _first_cause(worker_exceptions, current_attempt(self._monitor))
        if worker.is_stop_requested(self._job):
            raise WorkerError(failure)
        ray.get(self._monitor.record_failure.remote(failure))


def _first_cause(errors: dict[int, Exception], attempt: Attempt) -> str:
    """The failure that explains the rest: when one worker ends, the others fail too."""
    for rank, error in errors.items():
        if not isinstance(error, Stalled | WorkerError):  # `worker.work` raises no other, so Ray did
            return f"{attempt.workers[rank]} died or stopped answering."
    for error in errors.values():
        if isinstance(error, Stalled):
            return str(error)
    return str(errors[min(errors)])
