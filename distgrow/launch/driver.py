"""The process that talks to Ray. A byte on stdin starts the workers; the outcome is one line on stdout."""

import json
import os
import shutil
import sys
import threading
import traceback
import uuid
from dataclasses import replace
from typing import Any

import ray
from ray.train import BackendConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from distgrow.errors import UserError
from distgrow.launch import resources
from distgrow.launch.job import Job
from distgrow.launch.private import kill_descendants
from distgrow.launch.worker import work


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL goes straight from GPU to GPU only if it sees both


class _OwnProcessGroup(BackendConfig):
    """The workers form their own process group: Ray's torch backend would listen on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def _fit(job: Job, go: threading.Event) -> dict[str, Any]:
    if job.address is None:
        ray.init(
            address="local",
            num_cpus=job.workers,
            num_gpus=job.workers if job.device == "cuda" else 0,
            include_dashboard=False,
            object_store_memory=80 << 20,  # nothing large passes through it
        )
        cpus = 1
    else:
        resources.connect(job.address)
        workers, device, cpus = resources.fit_to_cluster(job.workers, job.device)
        job = replace(job, workers=workers, device=device, threads=cpus)
    go.wait()
    assert job.workers is not None
    trainer = DataParallelTrainer(
        lambda: work(job),
        backend_config=_OwnProcessGroup(),
        scaling_config=ScalingConfig(
            num_workers=job.workers, use_gpu=job.device == "cuda", resources_per_worker={"CPU": cpus}
        ),
        # Checkpoints are the run's own business. A name used before would have Ray resume by itself.
        run_config=RunConfig(name=uuid.uuid4().hex, storage_path=resources.storage(job)),
    )
    try:
        return dict(trainer.fit().return_value)  # type: ignore[attr-defined]
    finally:
        shutil.rmtree(resources.storage(job), ignore_errors=True)


def _watch_launcher(job: Job, go: threading.Event) -> None:
    """Stdin closes when the launcher dies, however it dies. Nothing may outlive it."""
    while os.read(0, 1):
        go.set()
    kill_descendants(os.getpid())
    shutil.rmtree(job.scratch, ignore_errors=True)
    os._exit(1)


def main() -> None:
    job, go = Job(**json.loads(sys.argv[1])), threading.Event()
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    watcher = threading.Thread(target=_watch_launcher, args=(job, go))
    watcher.start()
    try:
        outcome = _fit(job, go)
    except UserError as error:
        outcome = {"mistake": str(error)}
    except Exception as error:
        traceback.print_exc()
        outcome = {"failure": (str(error).strip() or repr(error)).splitlines()[-1]}
    print(json.dumps(outcome), file=reply, flush=True)
    watcher.join()


if __name__ == "__main__":
    main()
