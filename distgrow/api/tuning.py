"""Sweeps, of a recommender and of a reranker."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Unpack

from distgrow.api import outputs
from distgrow.api.data import output_folder, read_log, run_settings
from distgrow.api.evaluation import evaluate, stored_report
from distgrow.api.loading import load_reranker, open_run
from distgrow.api.reranking import list_data_module
from distgrow.caller_state import entry_point
from distgrow.data import sources
from distgrow.data.request import ReadRequest
from distgrow.errors import UserError
from distgrow.launch.job import worker_range
from distgrow.options.commands import DEFAULT_TRIALS, SweepOptions, TuneOptions, TuneRerankerOptions
from distgrow.options.keywords import declared_keywords, select
from distgrow.options.reading import Log, ReadOptions
from distgrow.rerank.reading import read_lists
from distgrow.storage import files
from distgrow.storage.files import PathOrUri
from distgrow.storage.run_folder import RECOMMENDER, RunFolder
from distgrow.storage.settings_files import load_overrides
from distgrow.tuning.space import read_space
from distgrow.tuning.sweep import Sweep, Trial, winner

if TYPE_CHECKING:
    from distgrow.retrieval.run import Run
    from distgrow.tuning.opening import SearchOptions


@declared_keywords
@entry_point
def tune(
    log: Log, out: PathOrUri, settings: Mapping[str, object] | None = None, **options: Unpack[TuneOptions]
) -> dict[str, Any]:
    """Sweep a recommender's settings, or resume the sweep in `out`.

    `log` may also be a trained run, whose weights the first trial then takes. `space` may be a mapping.
    Returns the `metric` that was compared, the `trials`, the `best` of them, and that one's `test` report.
    """
    request = ReadRequest(log, **select(ReadOptions, options))
    changes = run_settings(request, load_overrides(options["config"], settings))
    folder = output_folder(request, out)
    search = _checked_search(options)

    from distgrow.launch.sweeping import run_sweep
    from distgrow.retrieval.run import Run
    from distgrow.retrieval.task import EventDataModule

    trained = _trained_run(log, options["unfinished"])
    if trained and request.item_table is not None:
        raise UserError("A trained run keeps its own item table. To sweep with another, give the log.")
    data_module = EventDataModule(
        trained.data if trained else read_log(request, folder, changes), scratch=files.scratch_near(folder)
    )
    sweep = Sweep(folder)
    trials = run_sweep(sweep, data_module, trained, changes, search, options["workers"], options["address"])
    test_report = stored_report(Run(sweep.best))
    if test_report is None:
        test_report = evaluate(sweep.best, workers=options["workers"] or 1, address=options["address"])
    return _summary(Sweep(folder), trials, test_report)


@declared_keywords
@entry_point
def tune_reranker(
    lists: Log,
    out: PathOrUri,
    settings: Mapping[str, object] | None = None,
    **options: Unpack[TuneRerankerOptions],
) -> dict[str, Any]:
    """Sweep a reranker's settings, or resume the sweep in `out`.

    Returns what `tune` does. Its `test` is the winner's report on the lists of `test`, or else None.
    """
    changes = load_overrides(options["config"], settings)
    folder = outputs.checked(out, logs=[lists, options["history"], options["test"]])
    search = _checked_search(options)
    test_lists = None
    if options["test"] is not None:
        test_lists = read_lists(options["test"], feedback=True, options=options)
    data_module = list_data_module(lists, folder, options)

    from distgrow.launch.sweeping import run_sweep

    sweep = Sweep(folder)
    trials = run_sweep(sweep, data_module, None, changes, search, options["workers"], options["address"])
    test_report = None if test_lists is None else load_reranker(sweep.best).evaluate(test_lists)
    return _summary(Sweep(folder), trials, test_report)


def _trained_run(log: Log, unfinished: bool) -> "Run | None":
    """The run that was given in place of a log, if one was."""
    locations = [files.locate(part) for part in sources.parts(log) if sources.is_named(part)]
    if len(locations) == 1 and RunFolder(locations[0]).manifest.is_file():
        return open_run(locations[0], RECOMMENDER, unfinished)
    return None


def _checked_search(options: SweepOptions) -> "SearchOptions":
    space = None if options["space"] is None else read_space(options["space"])
    worker_range(options["workers"])
    method = options["search"]
    if method not in ("optuna", "random", "grid"):
        raise UserError(f"--search must be optuna, random or grid, not {method!r}.")
    trials: float | None = options["trials"]
    seconds = options["seconds"]
    if (trials is not None and trials < 1) or (seconds is not None and not seconds > 0):
        raise UserError("--trials and --time must be above zero.")
    if trials is None:
        has_other_end = seconds is not None or method == "grid"
        trials = math.inf if has_other_end else DEFAULT_TRIALS

    from distgrow.tuning.opening import SearchOptions

    return SearchOptions(space, method, options["pruning"], trials, seconds or math.inf)


def _summary(sweep: Sweep, trials: list[Trial], test_report: dict[str, Any] | None) -> dict[str, Any]:
    best = winner(trials)
    return {
        "metric": sweep.recorded["metric"],
        "trials": [asdict(trial) for trial in trials],
        "best": None if best is None else asdict(best),
        "test": test_report,
    }
