"""From prepared data to a finished sweep: its folder, how many trials run at once, and its winner."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
import yaml

from distgrow.config import Settings, changed_settings
from distgrow.errors import Interrupted, UserError
from distgrow.host_memory import host_bytes
from distgrow.launch import driver_calls
from distgrow.launch.driver_client import cluster_address, ray_driver
from distgrow.launch.job import Workers, WorkerSpec, worker_range
from distgrow.launch.training import check_room
from distgrow.launch.worker_group import local_worker_spec
from distgrow.messages import logger
from distgrow.retrieval import planning
from distgrow.retrieval.run import Run
from distgrow.storage import files, locks
from distgrow.training.task import DataModule
from distgrow.tuning.search import next_settings
from distgrow.tuning.space import Space, default_space, grid
from distgrow.tuning.sweep import RUNNING, Sweep, Trial, winner

_MOST_THREADS = 8  # of a worker
_USUAL_BYTES = 1 << 30  # of a worker whose memory is not planned


@dataclass(frozen=True)
class SearchOptions:
    space: Space | None
    method: str
    pruning: bool
    trials: float
    seconds: float


def run_sweep(
    sweep: Sweep,
    data_module: DataModule,
    trained: Run | None,
    changes: dict[str, Any],
    search: SearchOptions,
    workers: Workers,
    address: str | None,
) -> list[Trial]:
    """`trained` is a run whose weights the first trial starts with."""
    base, record = _described(sweep, data_module, trained, changes, search)
    least, address = (worker_range(workers) or (1, 1))[0], cluster_address(address)
    if address is None:
        check_room(data_module.sizes, base, local_worker_spec(least, base.train.device))
    with locks.locked(sweep.path):
        _check_same(Sweep(sweep.path), record)
        files.write_json(sweep.manifest, record)
        sweep = Sweep(sweep.path)
        first, trials = Run(sweep.run_folder(0), shared=sweep.shared), sweep.trials()
        if trained and not trials:
            for name in ("manifest", "split_file", "checkpoints", "tree_file"):
                files.copy(getattr(trained, name), getattr(first, name))
        data_module.store(first)
        more = (
            max((t.ended for t in trials), default=0) < search.seconds
            and next_settings(sweep, trials) is not None
        )
        if left := sum(t.status == RUNNING for t in trials) + (
            max(0, search.trials - len(trials)) if more else 0
        ):
            plan = data_module.sizes and planning.estimate(data_module.sizes, base, least)
            _search(
                sweep,
                base.train.device,
                search,
                least,
                address,
                plan.memory - plan.mapped if plan else _USUAL_BYTES,
                left,
            )
        return _conclude(sweep)


def _described(
    sweep: Sweep, data_module: DataModule, trained: Run | None, changes: dict[str, Any], search: SearchOptions
) -> tuple[Settings, dict[str, Any]]:
    """The first trial's settings, and the sweep's manifest, both checked."""
    if not (sweep.manifest.exists() or files.holds_only(sweep.path, *locks.NAMES, sweep.log.name)):
        raise UserError(f"{sweep.path} exists and is not a sweep. Choose another --out.")
    if sweep.manifest.exists() and sweep.recorded["kind"] != data_module.kind:
        raise UserError(f"{sweep.path} holds a {sweep.recorded['kind']}'s sweep. Choose another --out.")
    changes = (
        (trained.settings.flat() if trained else {}) | (search.space.fixed if search.space else {}) | changes
    )
    stored = trained.settings if trained else None
    base = data_module.resolve_settings(
        changes, Settings().updated(sweep.recorded["settings"]) if sweep.manifest.exists() else stored
    )
    sizes = data_module.sizes
    items = sizes.items if sizes else None
    space = search.space or default_space(base, items, {} if trained else changes)
    space.check(base, items)
    if search.method == "grid":
        grid(space.trained)
    if trained:
        trained.check_same(base, data_module.fingerprint)
        if trained.data.new is not None and space.trained:
            raise UserError("A run that continued another can only have its ranking settings swept.")
    record = {
        "kind": data_module.kind,
        "metric": "NDCG@10" if sizes else "NDCG@3",
        "data": data_module.fingerprint,
        "parent": data_module.parent,
        "sizes": sizes and asdict(sizes),
        "settings": base.flat(),
        "space": space.varied,
        "search": search.method,
        "pruning": search.pruning,
    }
    _check_same(sweep, record)
    return base, record


def _search(
    sweep: Sweep,
    device: str,
    search: SearchOptions,
    workers: int,
    address: str | None,
    need: float,
    left: float,
) -> None:
    gpus = torch.cuda.device_count() * (device != "cpu")
    cpus = max(torch.get_num_threads(), workers, gpus)
    with ray_driver(address, sweep.log, cpus, gpus) as driver, _resumable():
        if address is None:
            device, totals = (
                "cuda" if gpus else "cpu",
                {"CPU": cpus, "GPU": gpus, "memory": host_bytes(), "cores": cpus},
            )
        else:
            device = driver.call(driver_calls.cluster_worker_spec, (workers, workers), device).device
            totals = driver.call(driver_calls.cluster_totals)
        worker_spec, at_once = _shared_out(totals, workers, device, need, left)
        each = f"{workers} {'GPU' if device == 'cuda' else 'CPU'} worker{'s' * (workers > 1)}"
        logger.info("Running %d trial%s at a time, each on %s.", at_once, "s" * (at_once > 1), each)
        driver.call(_sweep_in_driver, sweep, worker_spec, at_once, search.trials, search.seconds)


def _sweep_in_driver(*arguments: Any) -> None:
    from distgrow.launch import ray_tune

    ray_tune.sweep(*arguments)


@contextlib.contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted("Stopped. The same command resumes the sweep.") from None


def _check_same(sweep: Sweep, record: dict[str, Any]) -> None:
    if not sweep.manifest.exists():
        return
    then = sweep.recorded
    changed = [name for name in ("data", "space", "search", "pruning") if then[name] != record[name]]
    changed += ["--from"] if then.get("parent", record["parent"]) != record["parent"] else []
    before, now = (Settings().updated(each["settings"]) for each in (then, record))
    changed += changed_settings(before, now, "sweep")
    if changed:
        raise UserError(
            f"{sweep.path} holds a sweep that differs in {', '.join(changed)}. Choose another --out."
        )


def _shared_out(
    totals: dict[str, Any], workers: int, device: str, need: float, trials: float
) -> tuple[WorkerSpec, int]:
    """Each trial's workers, and how many trials run at once. Side by side they use a core best."""
    slots = min(totals["GPU" if device == "cuda" else "CPU"], totals["memory"] / (2 * need))  # wider ones too
    at_once = int(max(1, min(trials, slots // workers)))
    threads = int(max(1, min(_MOST_THREADS, totals["cores"], totals["CPU"] // (at_once * workers))))
    return WorkerSpec(workers, workers, device, threads, totals["memory"] / (at_once * workers)), at_once


def _conclude(sweep: Sweep) -> list[Trial]:
    from distgrow.tuning.summary import write_summary

    trials = sweep.trials()
    write_summary(sweep, trials)
    if (best := winner(trials)) is None:
        raise UserError(f"No trial finished. The first: {trials[0].error or trials[0].status}")
    sweep.tidy(trials)
    mark, source = sweep.best / "trial.json", Run(sweep.run_folder(best.number), shared=sweep.shared)
    if not (mark.exists() and files.read_json(mark)["number"] == best.number):
        files.remove(mark)
        Run(sweep.best).remove()
        source.copy_to(Run(sweep.best))
        with files.atomic(sweep.best / "settings.yaml") as draft:
            draft.write_text(yaml.safe_dump(source.settings.flat(), sort_keys=False))
        files.write_json(mark, {"number": best.number})
    return trials
