"""Train one trial of a sweep: in the trial's own process, or on workers of Ray Train."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback

from distgrow.data.sizes import Sizes
from distgrow.errors import WorkerError
from distgrow.launch import ray_train
from distgrow.launch.job import Cluster, WorkerSpec
from distgrow.launch.training import check_room
from distgrow.launch.worker_group import WorkerGroup
from distgrow.retrieval import partitioning, planning
from distgrow.retrieval.run import Run
from distgrow.storage import files, locks
from distgrow.training.context import WorkerContext
from distgrow.tuning import trial
from distgrow.tuning.space import Point
from distgrow.tuning.sweep import PRUNED, Sweep

_DELIVERY_SECONDS = 30  # that Ray Train's last report gets to reach Tune


@dataclass(frozen=True)
class _TrainDriver:
    """A trial as the driver of Ray Train, which passes the workers' reports on to Tune."""

    cluster: Cluster

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The one call that a `WorkerGroup` makes: to run a job."""
        (job,) = arguments
        return ray_train.fit(self.cluster, job, callbacks=[TuneReportCallback()])


def train_trial(
    sweep: Sweep, number: int, point: Point, worker_spec: WorkerSpec, cluster: Cluster | None
) -> trial.TrialResult:
    """Train or resume a trial. Its workers are on the `cluster`; without one, this process is the worker."""
    manifest = sweep.recorded
    settings = sweep.settings.updated(point)
    check_room(sweep.sizes, settings, worker_spec)
    run = Run(sweep.run_folder(number), shared=sweep.shared)
    driver = _TrainDriver(cluster) if cluster else None
    workers = WorkerGroup(run, worker_spec, driver, WorkerContext(report=tune.report))
    train = partial(trial.train, rankings=sweep.space.rankings, pruning=manifest["pruning"])

    with locks.locked(run.path, wait=True) as run.token:  # the workers of a killed sweep may linger
        run.record(settings, manifest["data"], manifest["kind"])
        files.remove(run.stop_request)
        for report in _logged_reports(run):  # so that ASHA knows a resumed trial's scores at its rungs
            tune.report(report)
        if sweep.sizes:
            _make_partition(run, sweep.sizes, workers)
        try:
            result = workers.train(train, settings.train.timeout)
        finally:
            if driver:
                _await_delivery(sweep, number, run)
    if result is not None:
        return result
    if not run.stop_request.exists():
        raise WorkerError("A worker was told to end.")
    return trial.TrialResult(PRUNED, _logged_reports(run)[-1]["score"], ranking={})


def _make_partition(run: Run, sizes: Sizes, workers: WorkerGroup) -> None:
    """Trials share a partition, so one makes it while the others wait."""
    if not partitioning.lacks_catalog(run):
        return
    if planning.is_small(sizes, run.settings):
        workers = WorkerGroup(run, workers.worker_spec, None)
    with locks.locked(run.catalog, wait=True):
        if partitioning.lacks_catalog(run):
            workers(partitioning.partition)


def _logged_reports(run: Run) -> list[dict[str, float]]:
    """A report for each validation in the run's log."""
    events, _ = run.event_log.read()
    return [
        {"percent": 100 * event["step"] / event["planned"], "score": event["score"]}
        for event in events
        if event["event"] in ("validation", "glimpse")
    ]


def _await_delivery(sweep: Sweep, number: int, run: Run) -> None:
    """Wait until Tune has recorded the workers' last report. It hangs if the trial's own overtakes that."""
    reports = _logged_reports(run)
    deadline = time.monotonic() + _DELIVERY_SECONDS
    while reports and time.monotonic() < deadline:
        record = sweep.trial(number)
        if record and record.curve and record.curve[-1][0] >= reports[-1]["percent"]:
            return
        time.sleep(0.1)
