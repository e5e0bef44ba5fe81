"""One attempt at a job, on Ray Train."""

import os
import re
import signal
import uuid
from collections.abc import Sequence
from typing import Any

from ray.train import BackendConfig, RunConfig, ScalingConfig, UserCallback, WorkerGroupError
from ray.train.backend import Backend
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from distgrow.errors import Stalled, UserError, WorkerError
from distgrow.launch import worker
from distgrow.launch.job import Cluster, Job
from distgrow.launch.resources import last_line
from distgrow.messages import logger


def _heed_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: worker.TERMINATED.set())


class _Workers(Backend):
    share_cuda_visible_devices = True  # NCCL goes straight from GPU to GPU only if it sees both

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_heed_sigterm)  # here it runs on a worker's main thread, as it must


class _OwnProcessGroup(BackendConfig):
    """The workers form their own process group: Ray's torch backend would listen on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Workers


def fit(cluster: Cluster, job: Job, callbacks: Sequence[UserCallback] = ()) -> Any:
    """The first worker's result."""
    worker_spec = job.worker_spec
    count: Any = (
        worker_spec.most if worker_spec.least == worker_spec.most else (worker_spec.least, worker_spec.most)
    )
    trainer = DataParallelTrainer(
        lambda: worker.work(cluster, job),
        backend_config=_OwnProcessGroup(),
        scaling_config=ScalingConfig(
            num_workers=count,
            use_gpu=worker_spec.device == "cuda",
            resources_per_worker={"CPU": worker_spec.threads if cluster.address else 1},
        ),
        # Checkpoints are the run's own business. A name used before would have Ray resume by itself.
        run_config=RunConfig(
            name=uuid.uuid4().hex,
            storage_path=os.path.join(cluster.scratch, "train"),
            callbacks=[*callbacks],  # type: ignore[list-item]
        ),
    )
    try:
        result, warnings = trainer.fit().return_value  # type: ignore[attr-defined]
    except WorkerGroupError as error:
        raise _cause(error.worker_failures) from error
    for warning in warnings:
        logger.warning("%s", warning)
    return result


def _cause(failures: dict[int, Exception]) -> Exception:
    """One worker's end makes the others fail too."""
    errors = {rank: getattr(error, "_base_exc", error) for rank, error in failures.items()}
    for error in errors.values():
        if isinstance(error, UserError):
            return error
    for error in errors.values():
        if isinstance(error, Stalled):
            return WorkerError(str(error))
    rank, error = next(iter(errors.items()))
    if place := re.search(r"node_ip='(.*?)',\s*pid=(\d+)", str(error)):  # from Ray's own health check
        return WorkerError(f"Worker {rank} (process {place[2]} on {place[1]}) died or stopped answering.")
    return WorkerError(f"Worker {rank} failed: {last_line(error)}")
