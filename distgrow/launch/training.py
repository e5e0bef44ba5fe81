"""From data to a finished run: resolve the settings, refuse what cannot fit, store the data and train."""

from collections.abc import Sequence
from typing import Any

from distgrow.config import Settings
from distgrow.data.sizes import Sizes
from distgrow.errors import Interrupted
from distgrow.launch.driver_client import cluster_address
from distgrow.launch.job import WorkerSpec
from distgrow.launch.stopping import graceful_stop
from distgrow.launch.worker_group import local_worker_spec, worker_group
from distgrow.messages import logger
from distgrow.options.commands import Workers
from distgrow.reporting import console
from distgrow.retrieval import catching_up, planning, tasks
from distgrow.retrieval.run import Run
from distgrow.storage import files
from distgrow.training.callbacks import Callback, callback_queue
from distgrow.training.loop import TrainResult
from distgrow.training.task import DataModule

LONG_JOB = 20_000_000  # targets; a shorter job does not repay the start of several CPU workers


def check_room(sizes: Sizes | None, settings: Settings, worker_spec: WorkerSpec) -> None:
    """Refuse a job that cannot fit the workers' memory."""
    if sizes is not None:
        planning.check(sizes, settings, worker_spec.least, worker_spec.device, worker_spec.host_bytes)


def _is_long(sizes: Sizes | None, settings: Settings, workers: Workers) -> bool:
    """Whether several local workers would repay their start, and have room."""
    train = settings.train
    spec = local_worker_spec(workers, train.device, long_job=True)
    if sizes is None or not planning.fits(sizes, settings, spec.least, spec.device, spec.host_bytes):
        return False
    targets = train.epochs * sizes.targets
    if train.max_steps is not None:
        targets = min(targets, train.max_steps * train.batch)
    return targets > LONG_JOB


def fit_run(
    folder: files.Location,
    data_module: DataModule,
    changes: dict[str, Any],
    workers: Workers,
    address: str | None,
    brief: bool = False,
    callbacks: Sequence[Callback] = (),
) -> TrainResult:
    """Train a run in `folder` to its end, or resume the one that is there.

    `changes` are the settings that the user gave. A `brief` job learns only a small part of its data.
    """
    run = Run(folder)
    settings = data_module.resolve_settings(changes, run.stored_settings(data_module.kind))
    run.check_same(settings, data_module.fingerprint, data_module.parent)
    long_job = False
    if cluster_address(address) is None:  # this machine's room is known before anything is written
        long_job = not brief and _is_long(data_module.sizes, settings, workers)
        check_room(data_module.sizes, settings, local_worker_spec(workers, settings.train.device, long_job))
    with run.locked():
        if run.manifest.is_file():
            _store(run, settings, data_module)
            result = tasks.finished_result(run)
            if result is not None:
                logger.info("This run has finished. Raise train.epochs or train.max_steps to train on.")
                return result
        with (
            graceful_stop(run) as stop,
            callback_queue(callbacks, on_error=stop.request) as queue,
            worker_group(
                run,
                workers,
                settings.train.device,
                address,
                long_job,
                needs_process_group=settings.train.deepspeed is not None,
                on_idle=queue.deliver,
            ) as group,
        ):
            check_room(data_module.sizes, settings, group.worker_spec)
            _store(run, settings, data_module)
            files.remove(run.metrics)
            with console.following(run, on_metrics=queue.put):
                data_module.release(run)
                with stop.on_signals():
                    result = group.train(tasks.train, settings.train.timeout, settings.train.restarts)
            files.remove(run.metrics)  # the run may have been evaluated meanwhile
    if not result["finished"]:
        raise Interrupted(f"Stopped at step {result['step']:,}. The same command resumes the run.")
    return result


def catch_up_run(run: Run, workers: Workers, address: str | None) -> None:
    """Let a finished run learn its held-out events, if it has yet to."""
    if not catching_up.lacks_catch_up(run):
        return
    train = run.settings.train
    needs_process_group = train.deepspeed is not None
    with (
        run.locked(),
        worker_group(run, workers, train.device, address, needs_process_group=needs_process_group) as group,
    ):
        logger.info("The best trial learns the held-out events too.")
        if not group.train(catching_up.catch_up, train.timeout, train.restarts):
            raise Interrupted("Stopped. The same command resumes the sweep.")


def _store(run: Run, settings: Settings, data_module: DataModule) -> None:
    """Write what the workers start from. The caller holds the run's lock."""
    run.check_same(settings, data_module.fingerprint, data_module.parent)  # another may have come first
    run.record(settings, data_module.fingerprint, data_module.kind, data_module.parent)
    data_module.store(run)
    files.remove(run.stop_request)
