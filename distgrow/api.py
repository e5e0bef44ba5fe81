"""The verbs, for Python. The command line calls the same ones."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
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

if TYPE_CHECKING:  # torch is imported only once the input has been found good
    from distgrow.recommendation.model import Model


def prepare(log: Log, out: Named, *, address: str | None = None, **reading: Any) -> dict[str, Any]:
    """Read a log once, for many runs, and return its counts.

    `reading` takes `user_column`, `item_column`, `time_column`, and `valid` and `test` for a given split.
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
    **reading: Any,
) -> "Model":
    """Train on a log or on prepared data, or resume the run in `out`, and return its model.

    `settings` such as `{"model.dim": 128}` override those of the YAML file `config`. `workers` is a number
    or a range such as `(4, 8)`. `reading` is as for `prepare`.
    """
    fit(log, out, settings, config=config, workers=workers, address=address, **reading)
    return load(out)


def fit(
    log: Log,
    out: Named,
    settings: Mapping[str, Any] | None = None,
    *,
    config: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """`train` without loading the model afterwards. Returns where training ended."""
    changes, folder = asked_for(config, settings), files.locate(out)
    worker_range(workers)
    # In a list, so that `fit_run` holds the only reference and can let a large log go.
    data = [
        preparing.announced(
            preparing.prepare(
                preparing.Request(log, **reading), preparing.Workshop(files.scratch_near(folder))
            )
        )
    ]

    from distgrow.launch.training import fit_run

    return fit_run(folder, data.pop(), changes, workers, address)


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
        known = prepared.load(files.locate(data)).summary()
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

    return Model(files.locate(run))
