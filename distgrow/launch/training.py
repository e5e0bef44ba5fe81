"""From data to a finished run: settle the settings, refuse what cannot fit, and see it through."""

from typing import Any

from distgrow import console, files
from distgrow.config import Settings, chosen
from distgrow.launch.connection import cluster_address
from distgrow.launch.job import Crew, Workers
from distgrow.launch.launcher import Caller, Launch, launched, local_crew
from distgrow.launch.supervisor import supervised
from distgrow.messages import logger
from distgrow.run import claim
from distgrow.run.folder import Run
from distgrow.training import catalog, loop, planning
from distgrow.training.course import Material
from distgrow.training.defaults import Sizes
from distgrow.tuning.sweep import Sweep

LONG_JOB = 20_000_000  # targets


def check_room(sizes: Sizes | None, settings: Settings, crew: Crew) -> None:
    if sizes:
        planning.check(sizes, settings, crew.least, crew.device, crew.host_bytes)


def _is_long(sizes: Sizes | None, settings: Settings, workers: Workers) -> bool:
    """Whether several local workers would repay their start, and have room."""
    train, crew = settings.train, local_crew(workers, settings.train.device, long_job=True)
    if sizes is None or not planning.fits(sizes, settings, crew.least, crew.device, crew.host_bytes):
        return False
    targets = min(chosen(train.epochs) * sizes.targets, (train.max_steps or 2**40) * chosen(train.batch))
    return bool(targets > LONG_JOB)


def fit_run(
    folder: files.Location, material: Material, changes: dict[str, Any], workers: Workers,
    address: str | None, brief: bool = False,
) -> dict[str, Any]:  # fmt: skip
    """Returns where training ended. A `brief` job learns only a small part of its data."""
    run, long_job = Run(folder), False
    settings = material.settle(changes, run.stored_settings(material.kind))
    run.check_same(settings, material.fingerprint, material.parent)
    if cluster_address(address) is None:  # before anything is written
        long_job = not brief and _is_long(material.sizes, settings, workers)
        check_room(material.sizes, settings, local_crew(workers, settings.train.device, long_job))

    def begin() -> None:
        run.check_same(settings, material.fingerprint, material.parent)
        run.record(settings, material.fingerprint, material.kind, material.parent)
        material.store(run)
        files.remove(run.stop_request)

    with run.claimed():
        if run.manifest.is_file():
            begin()
            if (state := loop.finished_state(run)) is not None:
                logger.info("This run has finished. Raise train.epochs or train.max_steps to train on.")
                return state
        with launched(run, workers, settings.train.device, address, long_job) as launch:
            check_room(material.sizes, settings, launch.crew)
            begin()
            files.remove(run.metrics)
            with console.following(run):
                material.hand_over(run)
                state = supervised(launch, "distgrow.training.loop:train")
        files.remove(run.metrics)  # it may have been evaluated meanwhile
    return state


def train_trial(
    run: Run, sweep: Sweep, changes: dict[str, Any], crew: Crew, driver: Caller | None
) -> dict[str, Any]:
    recorded, launch = sweep.recorded, Launch(run, crew, driver)
    settings, sizes = (
        Settings().updated(recorded["settings"]).updated(changes),
        recorded["sizes"] and Sizes(**recorded["sizes"]),
    )
    check_room(sizes, settings, crew)
    with claim.claimed(run.path, wait=True) as run.token:  # the workers of a killed sweep may linger
        run.record(settings, recorded["data"], recorded["kind"])
        files.remove(run.stop_request)
        if sizes and catalog.lacks_catalog(run):
            with claim.claimed(run.catalog, wait=True):  # another trial may be making it
                if catalog.lacks_catalog(run):
                    Launch(run, crew, None if planning.is_small(sizes, settings) else driver)(
                        "distgrow.training.catalog:partition"
                    )
        state: dict[str, Any] = launch(
            "distgrow.tuning.trial:train",
            settings.train.timeout,
            rankings=sweep.space.rankings,
            pruning=recorded["pruning"],
        )
    return state
