"""A sweep's command: open the folder, divide a cluster among trials, let Ray Tune search, and conclude."""

import math
from typing import Any

import torch

from distgrow.config import Settings
from distgrow.data.sizes import Sizes
from distgrow.errors import Interrupted
from distgrow.host_memory import host_bytes
from distgrow.launch import driver_calls
from distgrow.launch.driver_client import cluster_address, ray_driver
from distgrow.launch.job import Cluster, WorkerSpec, worker_range
from distgrow.launch.training import catch_up_run, check_room
from distgrow.launch.worker_group import local_worker_spec
from distgrow.messages import logger
from distgrow.options.commands import Workers
from distgrow.retrieval import planning
from distgrow.retrieval.run import Run
from distgrow.storage import locks
from distgrow.training.task import DataModule
from distgrow.tuning.concluding import conclude
from distgrow.tuning.opening import SearchOptions, open_sweep, requested_manifest
from distgrow.tuning.progress import cut_off
from distgrow.tuning.search import trials_to_run
from distgrow.tuning.sweep import Budget, Sweep, Trial, seconds_spent

_MOST_THREADS = 8  # of a worker
_USUAL_BYTES = 1 << 30  # of a worker whose memory is not planned
_HEADROOM = 2  # other trials may have a wider model than the first


def run_sweep(
    sweep: Sweep,
    data_module: DataModule,
    trained: Run | None,
    changes: dict[str, Any],
    search: SearchOptions,
    workers: Workers,
    address: str | None,
) -> list[Trial]:
    """Begin or resume a sweep, and spend its budget. The first trial starts from the weights of `trained`."""
    manifest = requested_manifest(sweep, data_module, trained, changes, search)
    asked = worker_range(workers)
    trial_workers = asked[0] if asked else 1
    address = cluster_address(address)
    if address is None:
        settings = Settings().updated(manifest["settings"])
        check_room(data_module.sizes, settings, local_worker_spec(trial_workers, settings.train.device))

    with locks.locked(sweep.path):
        sweep = open_sweep(sweep.path, manifest, data_module, trained)
        try:
            _spend(sweep, search, trial_workers, address)
            trials = conclude(sweep)
            # A small model does not repay starting several local workers again.
            is_small = address is None and sweep.sizes and planning.is_small(sweep.sizes, sweep.settings)
            catch_up_run(Run(sweep.best), 1 if is_small else trial_workers, address)
        except KeyboardInterrupt:
            raise Interrupted("Stopped. The same command resumes the sweep.") from None
        return trials


def _spend(sweep: Sweep, search: SearchOptions, workers: int, address: str | None) -> None:
    """Search within the budget. Every trial then has ended."""
    spent = seconds_spent(sweep.trials())
    if spent < search.seconds:
        _search(sweep, Budget(search.trials, search.seconds, spent), workers, address)
    if math.isfinite(search.seconds):
        # Tune stops all trials when the time is up. The first goes on, so that a sweep always has a model.
        spent = max(spent, search.seconds)
        cut_off(sweep, spent)
        _search(sweep, Budget(trials=1, seconds=math.inf, spent=spent), workers, address)


def _search(sweep: Sweep, budget: Budget, workers: int, address: str | None) -> None:
    """Start Ray if any trial is left to run. The end of its driver frees all that stopped trials held."""
    to_run = trials_to_run(sweep, sweep.trials(), budget.trials)
    if not to_run:
        return
    settings = sweep.settings
    gpus = 0 if settings.train.device == "cpu" else torch.cuda.device_count()
    cpus = max(torch.get_num_threads(), workers, gpus)
    with ray_driver(address, sweep.log, cpus, gpus) as driver:
        totals: dict[str, float]
        if address is None:
            device = "cuda" if gpus else "cpu"
            totals = {"CPU": cpus, "GPU": gpus, "memory": host_bytes(), "cores": cpus}
        else:
            fitted = driver.call(driver_calls.cluster_worker_spec, (workers, workers), settings.train.device)
            device = fitted.device
            totals = driver.call(driver_calls.cluster_totals)
        worker_bytes = _worker_bytes(sweep.sizes, settings, workers)
        worker_spec, at_once = divide_cluster(totals, workers, device, worker_bytes, to_run)
        worker_noun = "GPU worker" if device == "cuda" else "CPU worker"
        logger.info(
            "Running %s at a time, each on %s.", _counted(at_once, "trial"), _counted(workers, worker_noun)
        )
        driver.call(_search_in_driver, sweep, worker_spec, at_once, budget)


def _search_in_driver(
    cluster: Cluster, sweep: Sweep, worker_spec: WorkerSpec, at_once: int, budget: Budget
) -> None:
    from distgrow.launch import ray_tune  # the caller's process never imports Ray

    ray_tune.search(cluster, sweep, worker_spec, at_once, budget)


def _worker_bytes(sizes: Sizes | None, settings: Settings, workers: int) -> float:
    """The memory of one worker of the first trial, without the mapped files that all trials share."""
    if sizes is None:
        return _USUAL_BYTES
    plan = planning.estimate(sizes, settings, workers)
    return plan.memory - plan.mapped


def divide_cluster(
    totals: dict[str, float], workers: int, device: str, worker_bytes: float, trials: float
) -> tuple[WorkerSpec, int]:
    """Each trial's workers, and how many trials run at once. `totals` are as `resources.totals` gives them.

    Trials side by side use cores better than threads do, so threads get only the cores that are left.
    """
    processors = totals["GPU"] if device == "cuda" else totals["CPU"]
    most_workers = min(processors, totals["memory"] / (_HEADROOM * worker_bytes))
    at_once = int(max(1, min(trials, most_workers // workers)))
    all_workers = at_once * workers
    threads = int(max(1, min(_MOST_THREADS, totals["cores"], totals["CPU"] // all_workers)))
    return WorkerSpec(workers, workers, device, threads, totals["memory"] / all_workers), at_once


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
