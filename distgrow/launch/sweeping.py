"""From prepared data to a finished sweep: its folder, how many trials run at once, and its winner."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import yaml

from distgrow import files
from distgrow.catalog.home import host_bytes
from distgrow.config import DECLARED, Settings
from distgrow.data import prepared
from distgrow.data.prepared import Prepared
from distgrow.data.split import Split
from distgrow.errors import Interrupted, UserError
from distgrow.launch.connection import cluster_address, ray_driver
from distgrow.launch.job import Crew, Workers, worker_range
from distgrow.launch.launcher import local_crew
from distgrow.launch.training import settled
from distgrow.messages import logger
from distgrow.run import checkpoint, claim, tensors
from distgrow.run.folder import Run
from distgrow.training import defaults, planning
from distgrow.tuning.search import next_settings
from distgrow.tuning.space import Space, default_space, grid
from distgrow.tuning.sweep import RUNNING, Sweep, Trial, winner

_MOST_THREADS = 8  # of a worker


@dataclass(frozen=True)
class Search:
    space: Space | None
    method: str
    pruning: bool
    trials: float
    seconds: float


def run_sweep(
    sweep: Sweep, data: Prepared, trained: Run | None, changes: dict[str, Any], search: Search,
    workers: Workers, address: str | None,
) -> list[Trial]:  # fmt: skip
    """`trained` is a run whose weights the first trial starts with."""
    first = Run(sweep.run_folder(0), shared=sweep.shared)
    if not (sweep.manifest.exists() or files.holds_only(sweep.path, *claim.NAMES, sweep.log.name)):
        raise UserError(f"{sweep.path} exists and is not a sweep. Choose another --out.")
    changes = (
        (trained.settings.flat() if trained else {}) | (search.space.fixed if search.space else {}) | changes
    )
    stored = Settings().updated(sweep.recorded["settings"]) if sweep.manifest.exists() else None
    if data.new is not None and not (trained and search.space and not search.space.trained):
        raise UserError("A run that continued another can only have its ranking settings swept.")
    base, split = settled(data, changes, stored)
    space = search.space or default_space(base, len(data.items), {} if trained else changes)
    space.check(base, len(data.items))
    if search.method == "grid":
        grid(space.trained)
    record = {
        "data": data.fingerprint,
        "settings": base.flat(),
        "space": space.varied,
        "search": search.method,
        "pruning": search.pruning,
    }
    _check_same(sweep, record)
    if trained:
        trained.check_same(base, data)
    sizes, (least, most) = (
        defaults.Sizes.of(split.training(data), len(data.items)),
        worker_range(workers) or (1, 1),
    )
    need, address = planning.estimate(sizes, base, least), cluster_address(address)
    if address is None:
        local = local_crew(least, base.train.device)
        planning.check(sizes, base, least, local.device, local.host_bytes)
    with claim.claimed(sweep.path):
        _check_same(Sweep(sweep.path), record)
        files.write_json(sweep.manifest, record)
        vars(sweep).pop("recorded", None)
        _share(first, data, split, trained, fresh=not sweep.trials())
        trials = sweep.trials()
        spent, cut_short = max((t.ended for t in trials), default=0), sum(t.status == RUNNING for t in trials)
        left = (
            search.trials - len(trials)
            if spent < search.seconds and next_settings(sweep, trials) is not None
            else 0
        )
        if (left := max(0, left) + cut_short) > 0:
            gpus = torch.cuda.device_count() * (base.train.device != "cpu")
            size = {"cpus": max(torch.get_num_threads(), least, gpus), "gpus": gpus}
            with ray_driver(address, sweep.log, **size) as driver, _resumable():
                if address is None:
                    device, totals = (
                        local.device,
                        {"CPU": size["cpus"], "GPU": gpus, "memory": host_bytes(), "cores": size["cpus"]},
                    )
                else:
                    device = driver.call(
                        "distgrow.launch.resources:crew_of", (least, most), base.train.device
                    ).device
                    totals = driver.call("distgrow.launch.resources:totals")
                crew, at_once = _shared_out(totals, least, device, need.memory - need.mapped, left)
                logger.info(
                    "Running %d trial%s at a time, each on %d %s worker%s.",
                    at_once,
                    "s" * (at_once > 1),
                    least,
                    "GPU" if device == "cuda" else "CPU",
                    "s" * (least > 1),
                )
                driver.call(
                    "distgrow.launch.tuning:sweep", sweep, crew, at_once, search.trials, search.seconds
                )
        return _conclude(sweep)


@contextlib.contextmanager
def _resumable() -> Any:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted("Stopped. The same command resumes the sweep.") from None


def _check_same(sweep: Sweep, record: dict[str, Any]) -> None:
    if not sweep.manifest.exists():
        return
    then = sweep.recorded
    changed = [name for name in ("data", "space", "search", "pruning") if then[name] != record[name]]
    # How long a trial trains may not change either: trials are compared with each other.
    free = {key for key, declared in DECLARED.items() if declared.metadata["may_change"]} - {
        "train.epochs",
        "train.max_steps",
        "train.patience",
        "model.memory",
    }
    changed += [
        key
        for key, value in record["settings"].items()
        if then["settings"].get(key, value) != value and key not in free
    ]
    if changed:
        raise UserError(
            f"{sweep.path} holds a sweep that differs in {', '.join(changed)}. Choose another --out."
        )


def _share(first: Run, data: Prepared, split: Split, trained: Run | None, fresh: bool) -> None:
    """Write what all trials read."""
    if not prepared.is_prepared(first.data_folder):
        data.save(first.data_folder)
    if not first.split_file.exists():
        tensors.write(first.split_file, vars(trained.split if trained else split))
    if trained and fresh:
        checkpoint.delivered_steps(trained)
        files.copy(trained.manifest, first.manifest)
        files.copy(trained.checkpoints, first.checkpoints)
        files.copy(trained.tree_file, first.tree_file)


def _shared_out(
    totals: dict[str, Any], workers: int, device: str, need: float, trials: float
) -> tuple[Crew, int]:
    """Each trial's workers, and how many trials run at once. Side by side they use a core best."""
    slots = min(totals["GPU" if device == "cuda" else "CPU"], totals["memory"] / (2 * need))  # wider ones too
    at_once = int(max(1, min(trials, slots // workers)))
    threads = int(max(1, min(_MOST_THREADS, totals["cores"], totals["CPU"] // (at_once * workers))))
    return Crew(workers, workers, device, threads, totals["memory"] / (at_once * workers)), at_once


def _conclude(sweep: Sweep) -> list[Trial]:
    from distgrow.tuning.summary import write_summary

    trials = sweep.trials()
    write_summary(sweep, trials)
    if (best := winner(trials)) is None:
        raise UserError(f"No trial finished. The first: {trials[0].error or trials[0].status}")
    sweep.tidy(trials)
    mark, source = sweep.best / "trial.json", Run(sweep.run_folder(best.number), shared=sweep.shared)
    if not (mark.exists() and files.read_json(mark)["number"] == best.number):
        files.remove(sweep.best)
        source.copy_to(Run(sweep.best))
        with files.atomic(sweep.best / "settings.yaml") as draft:
            draft.write_text(yaml.safe_dump(source.settings.flat(), sort_keys=False))
        files.write_json(mark, {"number": best.number})
    return trials
