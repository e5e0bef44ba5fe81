"""Train one trial of a sweep, on workers that the trial has."""

from functools import partial
from typing import Any

from distgrow.config import Settings
from distgrow.data.sizes import Sizes
from distgrow.launch.job import WorkerSpec
from distgrow.launch.training import check_room
from distgrow.launch.worker_group import DriverProtocol, WorkerGroup
from distgrow.retrieval import partitioning, planning
from distgrow.retrieval.run import Run
from distgrow.storage import files, locks
from distgrow.training.context import WorkerContext
from distgrow.tuning import trial
from distgrow.tuning.sweep import Sweep


def train_trial(
    run: Run,
    sweep: Sweep,
    changes: dict[str, Any],
    worker_spec: WorkerSpec,
    driver: DriverProtocol | None,
    context: WorkerContext,
) -> dict[str, Any]:
    recorded, launch = sweep.recorded, WorkerGroup(run, worker_spec, driver, context)
    settings, sizes = (
        Settings().updated(recorded["settings"]).updated(changes),
        recorded["sizes"] and Sizes(**recorded["sizes"]),
    )
    check_room(sizes, settings, worker_spec)
    with locks.locked(run.path, wait=True) as run.token:  # the workers of a killed sweep may linger
        run.record(settings, recorded["data"], recorded["kind"])
        files.remove(run.stop_request)
        if sizes and partitioning.lacks_catalog(run):
            with locks.locked(run.catalog, wait=True):  # another trial may be making it
                if partitioning.lacks_catalog(run):
                    WorkerGroup(run, worker_spec, None if planning.is_small(sizes, settings) else driver)(
                        partitioning.partition
                    )
        train = partial(trial.train, rankings=sweep.space.rankings, pruning=recorded["pruning"])
        state: dict[str, Any] = launch.train(train, settings.train.timeout)
    return state
