"""From data to a finished run: settle the settings, refuse what cannot fit, and see it through."""

from collections.abc import Sequence
from typing import Any

from distgrow.config import Settings
from distgrow.data.sizes import Sizes
from distgrow.launch.driver_client import cluster_address
from distgrow.launch.job import Workers, WorkerSpec
from distgrow.launch.supervisor import supervised
from distgrow.launch.worker_group import local_worker_spec, worker_group
from distgrow.messages import logger
from distgrow.reporting import console
from distgrow.retrieval import planning
from distgrow.retrieval.run import Run
from distgrow.retrieval.tasks import task_of
from distgrow.storage import files
from distgrow.training import loop
from distgrow.training.callbacks import Callback
from distgrow.training.task import DataModule

LONG_JOB = 20_000_000  # targets


def check_room(sizes: Sizes | None, settings: Settings, worker_spec: WorkerSpec) -> None:
    if sizes:
        planning.check(sizes, settings, worker_spec.least, worker_spec.device, worker_spec.host_bytes)


def _is_long(sizes: Sizes | None, settings: Settings, workers: Workers) -> bool:
    """Whether several local workers would repay their start, and have room."""
    train, worker_spec = settings.train, local_worker_spec(workers, settings.train.device, long_job=True)
    if sizes is None or not planning.fits(
        sizes, settings, worker_spec.least, worker_spec.device, worker_spec.host_bytes
    ):
        return False
    targets = min(train.epochs * sizes.targets, (train.max_steps or 2**40) * train.batch)
    return bool(targets > LONG_JOB)


def fit_run(
    folder: files.Location, data_module: DataModule, changes: dict[str, Any], workers: Workers,
    address: str | None, brief: bool = False, callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:  # fmt: skip
    """Returns where training ended. A `brief` job learns only a small part of its data."""
    run, long_job = Run(folder), False
    settings = data_module.resolve_settings(changes, run.stored_settings(data_module.kind))
    run.check_same(settings, data_module.fingerprint, data_module.parent)
    if cluster_address(address) is None:  # before anything is written
        long_job = not brief and _is_long(data_module.sizes, settings, workers)
        check_room(data_module.sizes, settings, local_worker_spec(workers, settings.train.device, long_job))

    def begin() -> None:
        run.check_same(settings, data_module.fingerprint, data_module.parent)
        run.record(settings, data_module.fingerprint, data_module.kind, data_module.parent)
        data_module.store(run)
        files.remove(run.stop_request)

    with run.locked():
        if run.manifest.is_file():
            begin()
            if (state := loop.finished_state(run, task_of(run))) is not None:
                logger.info("This run has finished. Raise train.epochs or train.max_steps to train on.")
                return state
        with worker_group(run, workers, settings.train.device, address, long_job) as launch:
            check_room(data_module.sizes, settings, launch.worker_spec)
            begin()
            files.remove(run.metrics)
            with console.following(run):
                data_module.release(run)
                state = supervised(launch)
        files.remove(run.metrics)  # it may have been evaluated meanwhile
    return state
