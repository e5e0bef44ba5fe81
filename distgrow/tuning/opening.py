"""Begin a sweep's folder, or check that a command asks for the sweep that is there."""

from dataclasses import asdict, dataclass
from typing import Any

from distgrow.config import Settings, changed_settings
from distgrow.errors import UserError
from distgrow.retrieval.run import Run
from distgrow.storage import files, locks
from distgrow.storage.migrations.sweeps import sweep_manifest
from distgrow.training.task import DataModule
from distgrow.tuning.space import Space, default_space, grid
from distgrow.tuning.sweep import FIRST, Manifest, Sweep, Trial


@dataclass(frozen=True)
class SearchOptions:
    """How a command wants to search. Either budget may be infinite."""

    space: Space | None  # None for the default one
    method: str  # optuna, random or grid
    pruning: bool
    trials: float
    seconds: float


def requested_manifest(
    sweep: Sweep, data_module: DataModule, trained: Run | None, changes: dict[str, Any], search: SearchOptions
) -> Manifest:
    """The manifest of the sweep that a command asks for, with every check made and nothing written."""
    stored = _stored_settings(sweep, data_module.kind)
    given = changes
    if search.space:
        given = search.space.fixed | given
    if trained:
        given = trained.settings.flat() | given
        stored = stored or trained.settings
    base = data_module.resolve_settings(given, stored)

    sizes = data_module.sizes
    items = sizes.items if sizes else None
    space = search.space or default_space(base, items, {} if trained else given)
    space.check(base, items)
    if search.method == "grid":
        grid(space.trained)  # refuses one that is too large
    if trained:
        trained.check_same(base, data_module.fingerprint)
        if trained.data.new is not None and space.trained:
            raise UserError("A run that continued another can only have its ranking settings swept.")

    manifest = Manifest(
        kind=data_module.kind,
        metric="NDCG@10" if sizes else "NDCG@3",
        data=data_module.fingerprint,
        parent=data_module.parent,
        sizes=asdict(sizes) if sizes else None,
        settings=base.flat(),
        space=space.varied,
        search=search.method,
        pruning=search.pruning,
    )
    _check_same(sweep, manifest)
    return manifest


def _stored_settings(sweep: Sweep, kind: str) -> Settings | None:
    """The settings of the sweep that is in the folder, or None where a new one may begin."""
    if not sweep.manifest.exists():
        if not files.holds_only(sweep.path, *locks.NAMES, sweep.log.name):
            raise UserError(f"{sweep.path} exists and is not a sweep. Choose another --out.")
        return None
    if sweep.recorded["kind"] != kind:
        raise UserError(f"{sweep.path} holds a {sweep.recorded['kind']}'s sweep. Choose another --out.")
    return sweep.settings


def _check_same(sweep: Sweep, manifest: Manifest) -> None:
    if not sweep.manifest.exists():
        return
    stored = sweep_manifest(sweep.manifest, assumed_parent=manifest["parent"])
    requested = dict(manifest)
    changed = [name for name in ("data", "space", "search", "pruning") if stored[name] != requested[name]]
    if stored["parent"] != manifest["parent"]:
        changed.append("--from")
    before = Settings().updated(stored["settings"])
    now = Settings().updated(manifest["settings"])
    changed += changed_settings(before, now, "sweep")
    if changed:
        raise UserError(
            f"{sweep.path} holds a sweep that differs in {', '.join(changed)}. Choose another --out."
        )


def open_sweep(
    path: files.Location, manifest: Manifest, data_module: DataModule, trained: Run | None
) -> Sweep:
    """Write what the folder lacks: the manifest, the data and the first trial. The caller holds its lock."""
    sweep = Sweep(path)
    _check_same(sweep, manifest)  # another command may have come before the lock
    files.write_json(sweep.manifest, dict(manifest))

    first_run = Run(sweep.run_folder(FIRST), shared=sweep.shared)
    is_new = sweep.trial(FIRST) is None
    if is_new and trained:
        files.copy(trained.manifest, first_run.manifest)  # first, as it says where the partition belongs
        files.copy(trained.split_file, first_run.split_file)
        files.copy(trained.checkpoints, first_run.checkpoints)
        files.copy(trained.tree_file, first_run.tree_file)
    data_module.store(first_run)
    if is_new:
        sweep.record(Trial(FIRST, sweep.defaults))
    sweep.remove_unneeded_runs(sweep.trials())
    return sweep
