"""Sweeps."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from distgrow.api.data import folder_for, read
from distgrow.api.inference import evaluate, opened, stored_report
from distgrow.caller_state import entry_point
from distgrow.data import sources
from distgrow.data.preparing import ReadRequest
from distgrow.data.sources import Log
from distgrow.errors import UserError
from distgrow.launch.job import Workers, worker_range
from distgrow.storage import files
from distgrow.storage.files import PathOrUri
from distgrow.storage.settings_files import load_overrides
from distgrow.tuning.space import read_space
from distgrow.tuning.sweep import Sweep, winner

if TYPE_CHECKING:
    from distgrow.launch.sweeping import SearchOptions


TRIALS = 16  # of a sweep that is given no budget


@entry_point
def tune(
    log: Log,
    out: PathOrUri,
    settings: Mapping[str, Any] | None = None,
    *,
    space: PathOrUri | Mapping[str, Any] | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    search: str = "optuna",
    pruning: bool = True,
    config: PathOrUri | None = None,
    workers: Workers = None,
    address: str | None = None,
    unfinished: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Sweep settings, or resume the sweep in `out`. Returns its `trials`, the `best`, and that one's `test`.

    `space` is `"paper"`, a YAML file or its content. `workers` is for each trial. `log` may be a trained
    run, whose weights the first trial then takes. The rest is as for `train`.
    """
    changes = load_overrides(config, settings)
    request = ReadRequest(log, **reading)
    folder = folder_for(request, out)
    how = checked_search(space, trials, seconds, search, pruning, workers)

    from distgrow.retrieval.run import Run
    from distgrow.retrieval.task import EventDataModule
    from distgrow.storage.run_folder import RECOMMENDER

    runs = [Run(files.locate(part)) for part in sources.parts(log) if sources.is_named(part)]
    is_run = len(runs) == 1 and runs[0].manifest.is_file()
    trained = opened(runs[0].path, RECOMMENDER, unfinished) if is_run else None
    events = EventDataModule(trained.data if trained else read(request, folder))
    found = swept(folder, events, trained, changes, how, workers, address)
    best = Run(Sweep(folder).best)
    tested = stored_report(best) or evaluate(best.path, workers=workers or 1, address=address)
    return found | {"test": tested}


def checked_search(
    space: PathOrUri | Mapping[str, Any] | None,
    trials: int | None,
    seconds: float | None,
    search: str,
    pruning: bool,
    workers: Workers,
) -> "SearchOptions":
    given = None if space is None else read_space(space)
    worker_range(workers)
    if search not in ("optuna", "random", "grid"):
        raise UserError(f"--search must be optuna, random or grid, not {search!r}.")
    if (trials is not None and trials < 1) or (seconds is not None and not seconds > 0):
        raise UserError("--trials and --time must be above zero.")

    from distgrow.launch.sweeping import SearchOptions

    return SearchOptions(
        given,
        search,
        pruning,
        trials or (math.inf if seconds or search == "grid" else TRIALS),
        seconds or math.inf,
    )


def swept(folder: files.Location, *arguments: Any) -> dict[str, Any]:
    from distgrow.launch.sweeping import run_sweep

    trials = run_sweep(Sweep(folder), *arguments)
    best = winner(trials)
    return {
        "metric": Sweep(folder).recorded["metric"],
        "trials": list(map(asdict, trials)),
        "best": best and asdict(best),
    }
