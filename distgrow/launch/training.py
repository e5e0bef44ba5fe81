"""From prepared data to a finished run: settle the settings, refuse what cannot fit, and see it through."""

from typing import Any

from distgrow import console, files
from distgrow.catalog.team import Team
from distgrow.config import Settings, chosen
from distgrow.data.prepared import Prepared
from distgrow.data.split import Split, make_split
from distgrow.errors import UserError
from distgrow.launch.connection import cluster_address
from distgrow.launch.job import Crew, Workers
from distgrow.launch.launcher import Caller, Launch, launched, local_crew
from distgrow.launch.supervisor import supervised
from distgrow.messages import logger
from distgrow.run import claim
from distgrow.run.folder import Run
from distgrow.scratch import release_memory
from distgrow.training import catalog, continuing, defaults, loop, planning
from distgrow.tuning.sweep import Sweep

LONG_JOB = 20_000_000  # targets
SMALL_PARTITION = 2 << 30  # bytes; the caller makes a smaller one, while the workers start


def settled(data: Prepared, changes: dict[str, Any], stored: Settings | None) -> tuple[Settings, Split]:
    """The settings with nothing left at `auto`, and the split."""
    asked = Settings().updated(changes)
    if "data.split" not in changes and "part" in data.events.column_names:
        asked = asked.updated({"data.split": "given"})
    elif "data.split" not in changes and asked.data.split_at is not None:
        asked = asked.updated({"data.split": "time"})
    split = make_split(data, asked)
    return defaults.resolve(asked, split.learned(data), len(data.items), stored, data.new is not None), split


def fit_run(
    folder: files.Location,
    data: Prepared,
    changes: dict[str, Any],
    workers: Workers,
    address: str | None,
    parent: Run | None = None,
) -> dict[str, Any]:
    """With a `parent`, `data` is the join of its data and newer events."""
    run = Run(folder)
    if data.new is not None and parent is None and (not run.manifest.exists() or catalog.lacks_catalog(run)):
        raise UserError("This is the data of a run that continued another. Give its log, and --from.")
    settings, split = settled(data, changes, run.stored_settings())
    run.check_same(settings, data)
    sizes, train = defaults.Sizes.of(split.training(data), len(data.items)), settings.train
    long_job = (
        min(
            chosen(train.epochs) * defaults.Sizes.of(split.learned(data), 0).targets,
            (train.max_steps or 2**40) * chosen(train.batch),
        )
        > LONG_JOB
    )

    def needs(crew: Crew) -> tuple[defaults.Sizes, Settings, int, str, float]:
        return sizes, settings, crew.least, crew.device, crew.host_bytes

    if cluster_address(address) is None:  # before anything is written
        long_job = long_job and planning.fits(*needs(local_crew(workers, train.device, long_job)))
        planning.check(*needs(local_crew(workers, train.device, long_job)))
    with run.claimed():
        if run.manifest.is_file():
            run.begin(settings, data, split)
            if (state := loop.finished_state(run)) is not None:
                logger.info("This run has finished. Raise train.epochs or train.max_steps to train on.")
                return state
        with launched(run, workers, train.device, address, long_job) as launch:
            planning.check(*needs(launch.crew))
            run.begin(settings, data, split)
            del data, split  # the run's own copy is memory-mapped
            release_memory()
            seen = "kept" if settings.data.keep_seen else "dropped"
            logger.info("Split: %s, with seen items %s.", settings.data.split, seen)
            with console.following(run):
                if catalog.lacks_catalog(run):
                    if parent:
                        continuing.inherit(run, parent)
                    elif planning.partition_bytes(sizes, settings, 1) < SMALL_PARTITION:
                        catalog.partition(run, Team())
                state = supervised(launch, "distgrow.training.loop:train")
        files.remove(run.metrics)
    return state


def train_trial(
    run: Run, sweep: Sweep, changes: dict[str, Any], crew: Crew, driver: Caller | None
) -> dict[str, Any]:
    settings = Settings().updated(sweep.recorded["settings"]).updated(changes)
    sizes, launch = (
        defaults.Sizes.of(run.split.training(run.data), len(run.data.items)),
        Launch(run, crew, driver),
    )
    planning.check(sizes, settings, crew.least, crew.device, crew.host_bytes)
    with claim.claimed(run.path, wait=True) as run.token:  # the workers of a killed sweep may linger
        run.record(settings, sweep.recorded["data"])
        files.remove(run.stop_request)
        if catalog.lacks_catalog(run):
            with claim.claimed(run.catalog, wait=True):  # another trial may be making it
                if catalog.lacks_catalog(run):
                    small = planning.partition_bytes(sizes, settings, 1) < SMALL_PARTITION
                    Launch(run, crew, None if small else driver)("distgrow.training.catalog:partition")
        state: dict[str, Any] = launch(
            "distgrow.tuning.trial:train", settings.train.timeout, rankings=sweep.space.rankings
        )
    return state
