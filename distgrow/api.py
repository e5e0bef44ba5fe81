"""The verbs, for Python. The command line calls the same ones."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distgrow import files
from distgrow.config import Settings, asked_for
from distgrow.data import prepared, preparing, reader
from distgrow.data.reader import Log
from distgrow.errors import UserError
from distgrow.files import Named
from distgrow.launch.connection import cluster_address, ray_driver
from distgrow.launch.job import Workers, worker_range
from distgrow.tuning.space import read_space
from distgrow.tuning.sweep import Sweep, winner

if TYPE_CHECKING:  # torch is imported only once the input has been found good
    from distgrow.recommendation.model import Model


TRIALS = 16  # of a sweep that is given no budget


def _read(log: Log, out: files.Location, reading: dict[str, Any]) -> prepared.Prepared:
    request, workshop = preparing.Request(log, **reading), preparing.Workshop(files.scratch_near(out))
    return preparing.announced(preparing.prepare(request, workshop))


def prepare(log: Log, out: Named, *, address: str | None = None, **reading: Any) -> dict[str, Any]:
    """Read a log once, for many runs, and return its counts.

    `reading` takes the command's other flags, such as `user_column`, `min_rating` and `item_vectors`.
    """
    folder, request = files.locate(out), preparing.Request(log, **reading)
    if not (prepared.is_prepared(folder) or files.holds_only(folder, *prepared.FILES)):
        raise UserError(f"{folder} exists and is not prepared data. Choose another --out.")
    stored = all(reader.is_named(part) for each in request.logs.values() for part in reader.parts(each))
    if (address := cluster_address(address)) is None or not stored:
        return preparing.keep(
            preparing.prepare(request, preparing.Workshop(files.scratch_near(folder))), folder
        )
    notes = Path(tempfile.mkdtemp(prefix="distgrow-"), "prepare.log")
    with ray_driver(address, notes) as driver:
        summary: dict[str, Any] = driver.call("distgrow.launch.preparing:prepare", request, folder)
    files.remove(notes.parent)
    return summary


def train(
    log: Log,
    out: Named,
    settings: Mapping[str, Any] | None = None,
    *,
    config: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    from_run: Named | None = None,
    **reading: Any,
) -> "Model":
    """Train on a log or on prepared data, or resume the run in `out`, and return its model.

    `settings` such as `{"model.dim": 128}` override those of the YAML file `config`. `workers` is a number
    or a range such as `(4, 8)`. With `from_run`, the log has newer events, and training starts from that
    run's model. `reading` is as for `prepare`.
    """
    fit(log, out, settings, config=config, workers=workers, address=address, from_run=from_run, **reading)
    return load(out)


def fit(
    log: Log,
    out: Named,
    settings: Mapping[str, Any] | None = None,
    *,
    config: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    from_run: Named | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """`train` without loading the model afterwards. Returns where training ended."""
    changes, folder = asked_for(config, settings), files.locate(out)
    worker_range(workers)
    # In a list, so that `fit_run` holds the only reference and can let a large log go.
    data = [_read(log, folder, reading)]

    from distgrow.launch.training import fit_run

    if from_run is None:
        return fit_run(folder, data.pop(), changes, workers, address)
    from distgrow.data.joining import joined
    from distgrow.run.folder import Run
    from distgrow.training.continuing import inherited

    parent = Run(files.locate(from_run))
    if parent.path == Run(folder).path:
        raise UserError("--out must be a new folder: the run of --from is left as it is.")
    changes, workshop = inherited(parent, changes), preparing.Workshop(files.scratch_near(folder))
    return fit_run(folder, joined(parent.data, data.pop(), workshop), changes, workers, address, parent)


def tune(
    log: Log,
    out: Named,
    settings: Mapping[str, Any] | None = None,
    *,
    space: Named | Mapping[str, Any] | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    search: str = "optuna",
    pruning: bool = True,
    config: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """Sweep settings, or resume the sweep in `out`. Returns its `trials`, the `best`, and that one's `test`.

    `space` is `"paper"`, a YAML file or its content. `workers` is for each trial. `log` may be a trained
    run, whose weights the first trial then takes. The rest is as for `train`.
    """
    changes, folder, given = (
        asked_for(config, settings),
        files.locate(out),
        read_space(space) if space else None,
    )
    worker_range(workers)
    if search not in ("optuna", "random", "grid"):
        raise UserError(f"--search must be optuna, random or grid, not {search!r}.")
    if (trials is not None and trials < 1) or (seconds is not None and not seconds > 0):
        raise UserError("--trials and --time must be above zero.")
    budget = trials or (math.inf if seconds or search == "grid" else TRIALS)

    from distgrow.launch.sweeping import Search, run_sweep
    from distgrow.run.folder import Run

    only = reader.parts(log)[0] if len(reader.parts(log)) == 1 else None
    trained = Run(files.locate(only)) if reader.is_named(only) else None  # type: ignore[arg-type]
    trained = trained if trained and trained.manifest.is_file() else None
    data, sweep = _read(trained.data_folder if trained else log, folder, reading), Sweep(folder)
    how = Search(given, search, pruning, budget, seconds or math.inf)
    found = run_sweep(sweep, data, trained, changes, how, workers, address)
    metrics, best = Run(sweep.best).metrics, winner(found)
    test = (
        files.read_json(metrics)
        if metrics.exists()
        else evaluate(sweep.best, workers=workers or 1, address=address)
    )
    return {"trials": list(map(asdict, found)), "best": best and asdict(best), "test": test}


def plan(
    data: Named | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    items: int | None = None,
    events: int | None = None,
    users: int | None = None,
    workers: int = 1,
    config: Named | None = None,
) -> dict[str, Any]:
    """Each worker's memory and traffic, in bytes, for prepared data or for a log of the given size."""
    from distgrow.training import defaults, planning

    asked = Settings().updated(asked_for(config, settings))
    if data is not None:
        known = prepared.load(files.locate(data)).counts()
        items, events, users = items or known["items"], events or known["events"], users or known["users"]
    if items is None or events is None:
        raise UserError("Give prepared data, or --items and --events.")
    users = max(1, events // planning.USUAL_EVENTS) if users is None else users
    if min(items, users, workers) < 1 or events <= users:
        raise UserError("Items, users and workers must be at least 1, and the events more than the users.")
    sizes = defaults.Sizes(items, events, users)
    return planning.estimate(sizes, defaults.for_sizes(asked, sizes), workers).as_dict()


def evaluate(run: Named, *, workers: Workers = None, address: str | None = None) -> dict[str, Any]:
    """Score the test events, beside the baselines. The report is kept as the run's `metrics.json`."""
    from distgrow.launch.launcher import launched
    from distgrow.run.checkpoint import delivered_steps
    from distgrow.run.folder import Run

    worker_range(workers)
    opened = Run(files.locate(run))
    device = "cpu" if opened.settings.train.device == "cpu" else "auto"
    delivered_steps(opened)
    with launched(opened, workers, device, address) as launch:
        report: dict[str, Any] = launch("distgrow.evaluation.report:evaluate")
    with suppress(UserError):  # the run may be read-only
        files.write_json(opened.metrics, report)
    return report


def load(run: Named) -> "Model":
    """Open a trained run, to recommend from it."""
    from distgrow.recommendation.model import Model
    from distgrow.run.folder import Run

    return Model(Run(files.locate(run)))


def recommend(
    run: Named, out: Named, *, workers: Workers = None, address: str | None = None, **request: Any
) -> int:
    """Stream recommendations to a file, and return its rows. `request` is as for `Model.stream`."""
    from distgrow.launch.recommending import recommend_to
    from distgrow.run.folder import Run

    worker_range(workers)
    return recommend_to(Run(files.locate(run)), files.locate(out), request, workers, address)


def report(runs: Named | Sequence[Named], out: Named = "report.html") -> None:
    """Write one HTML page about one or more runs. A run that has not been evaluated is evaluated first."""
    from distgrow.reporting import page
    from distgrow.run.checkpoint import delivered_steps
    from distgrow.run.folder import Run

    if not (target := files.locate(out)).name.lower().endswith((".html", ".htm")):
        raise UserError(f"--out must be a file whose name ends in .html, not {target}.")
    described, opened = [], [Run(files.locate(run)) for run in reader.parts(runs)]
    for run in opened:
        known = files.read_json(run.metrics) if run.metrics.exists() else {}
        current = "coverage@10" in known and known["step"] == delivered_steps(run)[0]
        name = (
            run.path.name if sum(each.path.name == run.path.name for each in opened) == 1 else str(run.path)
        )
        described.append(page.describe(name, run, known if current else evaluate(run.path, workers=1)))
    with files.atomic(target) as draft:
        draft.write_text(page.render(described), encoding="utf-8")
