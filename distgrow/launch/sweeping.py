"""From prepared data to a finished sweep: its folder, how many trials run at once, and its winner."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
import yaml

from distgrow import files
from distgrow.catalog.home import host_bytes
from distgrow.config import DECLARED, Settings
from distgrow.errors import Interrupted, UserError
from distgrow.launch.connection import cluster_address, ray_driver
from distgrow.launch.job import Crew, Workers, worker_range
from distgrow.launch.launcher import local_crew
from distgrow.launch.training import check_room
from distgrow.messages import logger
from distgrow.run import claim
from distgrow.run.folder import Run
from distgrow.training import planning
from distgrow.training.course import Material
from distgrow.tuning.search import next_settings
from distgrow.tuning.space import Space, default_space, grid
from distgrow.tuning.sweep import RUNNING, Sweep, Trial, winner

_MOST_THREADS = 8  # of a worker
_USUAL_BYTES = 1 << 30  # of a worker whose memory is not planned
# A run may change these, but a sweep's trials are compared with each other.
_COMPARED = {
    "train.epochs",
    "train.max_steps",
    "train.patience",
    "model.memory",
    "table.format",
    "rerank.beam",
}


@dataclass(frozen=True)
class Search:
    space: Space | None
    method: str
    pruning: bool
    trials: float
    seconds: float


def run_sweep(
    sweep: Sweep, material: Material, trained: Run | None, changes: dict[str, Any], search: Search,
    workers: Workers, address: str | None,
) -> list[Trial]:  # fmt: skip
    """`trained` is a run whose weights the first trial starts with."""
    base, record = _described(sweep, material, trained, changes, search)
    least, address = (worker_range(workers) or (1, 1))[0], cluster_address(address)
    if address is None:
        check_room(material.sizes, base, local_crew(least, base.train.device))
    with claim.claimed(sweep.path):
        _check_same(Sweep(sweep.path), record)
        files.write_json(sweep.manifest, record)
        sweep = Sweep(sweep.path)
        first, trials = Run(sweep.run_folder(0), shared=sweep.shared), sweep.trials()
        if trained and not trials:
            for name in ("manifest", "split_file", "checkpoints", "tree_file"):
                files.copy(getattr(trained, name), getattr(first, name))
        material.store(first)
        more = (
            max((t.ended for t in trials), default=0) < search.seconds
            and next_settings(sweep, trials) is not None
        )
        if left := sum(t.status == RUNNING for t in trials) + (
            max(0, search.trials - len(trials)) if more else 0
        ):
            plan = material.sizes and planning.estimate(material.sizes, base, least)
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
    sweep: Sweep, material: Material, trained: Run | None, changes: dict[str, Any], search: Search
) -> tuple[Settings, dict[str, Any]]:
    """The first trial's settings, and the sweep's manifest, both checked."""
    if not (sweep.manifest.exists() or files.holds_only(sweep.path, *claim.NAMES, sweep.log.name)):
        raise UserError(f"{sweep.path} exists and is not a sweep. Choose another --out.")
    if sweep.manifest.exists() and sweep.recorded["kind"] != material.kind:
        raise UserError(f"{sweep.path} holds a {sweep.recorded['kind']}'s sweep. Choose another --out.")
    changes = (
        (trained.settings.flat() if trained else {}) | (search.space.fixed if search.space else {}) | changes
    )
    stored = trained.settings if trained else None
    base = material.settle(
        changes, Settings().updated(sweep.recorded["settings"]) if sweep.manifest.exists() else stored
    )
    sizes = material.sizes
    items = sizes.items if sizes else None
    space = search.space or default_space(base, items, {} if trained else changes)
    space.check(base, items)
    if search.method == "grid":
        grid(space.trained)
    if trained:
        trained.check_same(base, material.fingerprint)
        if trained.data.new is not None and space.trained:
            raise UserError("A run that continued another can only have its ranking settings swept.")
    record = {
        "kind": material.kind,
        "metric": "NDCG@10" if sizes else "NDCG@3",
        "data": material.fingerprint,
        "parent": material.parent,
        "sizes": sizes and asdict(sizes),
        "settings": base.flat(),
        "space": space.varied,
        "search": search.method,
        "pruning": search.pruning,
    }
    _check_same(sweep, record)
    return base, record


def _search(
    sweep: Sweep, device: str, search: Search, workers: int, address: str | None, need: float, left: float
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
            device = driver.call("distgrow.launch.resources:crew_of", (workers, workers), device).device
            totals = driver.call("distgrow.launch.resources:totals")
        crew, at_once = _shared_out(totals, workers, device, need, left)
        each = f"{workers} {'GPU' if device == 'cuda' else 'CPU'} worker{'s' * (workers > 1)}"
        logger.info("Running %d trial%s at a time, each on %s.", at_once, "s" * (at_once > 1), each)
        driver.call("distgrow.launch.tuning:sweep", sweep, crew, at_once, search.trials, search.seconds)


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
    free = {key for key, declared in DECLARED.items() if declared.metadata["may_change"]} - _COMPARED
    changed += [
        key
        for key, value in record["settings"].items()
        if then["settings"].get(key, value) != value and key not in free
    ]
    if changed:
        raise UserError(
            f"{sweep.path} holds a sweep that differs in {', '.join(changed)}. Choose another --out."
        )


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
        files.remove(mark)
        Run(sweep.best).remove()
        source.copy_to(Run(sweep.best))
        with files.atomic(sweep.best / "settings.yaml") as draft:
            draft.write_text(yaml.safe_dump(source.settings.flat(), sort_keys=False))
        files.write_json(mark, {"number": best.number})
    return trials
