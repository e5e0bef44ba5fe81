"""Scoring a recommender, and the page that shows the scores."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Unpack

from distgrow.api import outputs
from distgrow.api.loading import open_run
from distgrow.caller_state import entry_point
from distgrow.data import sources
from distgrow.data.request import ReadRequest
from distgrow.errors import UserError
from distgrow.launch.job import worker_range
from distgrow.options.commands import DEFAULT_REPORT, EvaluateOptions, LaterLogOptions, RunOptions, Workers
from distgrow.options.keywords import declared_keywords, select
from distgrow.options.reading import Log
from distgrow.storage import files
from distgrow.storage.files import PathOrUri
from distgrow.storage.run_folder import RECOMMENDER
from distgrow.storage.table_writer import write

if TYPE_CHECKING:
    from distgrow.retrieval.run import Run


@declared_keywords
@entry_point
def evaluate(run: PathOrUri, **options: Unpack[EvaluateOptions]) -> dict[str, Any]:
    """Score a recommender beside the baselines, and return the report, with metrics such as `ndcg@10`.

    It is scored on its held-out events, and a finished run keeps that report as its `metrics.json`. With
    `test`, its delivered model is scored on the later events of that log, and the run is left as it is.
    """
    worker_range(options["workers"])  # refuses a bad value before torch is imported
    if options["test"] is not None:
        return _evaluate_later(run, options["test"], options)
    given: Mapping[str, object] = options
    for keyword in ("against", "per_user", *LaterLogOptions.__annotations__):
        if given[keyword] is not None:
            raise UserError(f"--{keyword.replace('_', '-')} goes with --test LOG.")
    opened = open_run(run, RECOMMENDER, options["unfinished"])
    return _evaluate_and_store(opened, options["workers"], options["address"])


@declared_keywords
@entry_point
def report(
    runs: PathOrUri | Sequence[PathOrUri], out: PathOrUri = DEFAULT_REPORT, **options: Unpack[RunOptions]
) -> None:
    """Write one HTML page about one or more runs. A run that has not been evaluated is evaluated first."""
    target = outputs.checked(out)
    if not target.name.lower().endswith((".html", ".htm")):
        raise UserError(f"--out must be a file whose name ends in .html, not {target}.")

    from distgrow.reporting import page

    opened = [open_run(run, RECOMMENDER, options["unfinished"]) for run in sources.parts(runs)]
    runs_with_name = Counter(run.path.name for run in opened)
    descriptions = []
    for run in opened:
        label = run.path.name if runs_with_name[run.path.name] == 1 else str(run.path)
        metrics = stored_report(run) or _evaluate_and_store(run, workers=1, address=None)
        descriptions.append(page.describe(label, run, metrics))
    with files.atomic(target) as draft:
        draft.write_text(page.render(descriptions), encoding="utf-8")


def stored_report(run: "Run") -> dict[str, Any] | None:
    """The run's `metrics.json`, if that is complete and is of the model that the run has now."""
    if not run.metrics.exists():
        return None
    metrics = files.read_json(run.metrics)
    if "verdict" in metrics and _is_of_present_model(metrics, run):
        return metrics
    return None


def _evaluate_and_store(run: "Run", workers: Workers, address: str | None) -> dict[str, Any]:
    from distgrow.launch.recommending import inference_device
    from distgrow.launch.worker_group import worker_group
    from distgrow.retrieval.evaluation.report import evaluate as evaluate_test_events
    from distgrow.retrieval.run import Run
    from distgrow.training.checkpoint import unfinished_because

    with worker_group(run, workers, inference_device(run), address) as on_workers:
        metrics: dict[str, Any] = on_workers(evaluate_test_events)
    reopened = Run(run.path)  # it may have been trained on meanwhile
    is_finished = unfinished_because(reopened) is None
    if is_finished and reopened.settings == run.settings and _is_of_present_model(metrics, reopened):
        with suppress(UserError):  # the run may be read-only
            files.write_json(run.metrics, metrics)
    return metrics


def _evaluate_later(name: PathOrUri, log: Log, options: EvaluateOptions) -> dict[str, Any]:
    target = None
    if options["per_user"] is not None:
        target = outputs.checked(options["per_user"], logs=[log])
        if not target.name.lower().endswith((".parquet", ".csv")) or target.is_dir():
            raise UserError(f"--per-user must be a file whose name ends in .parquet or .csv, not {target}.")

    from distgrow.launch.recommending import inference_device
    from distgrow.launch.worker_group import worker_group
    from distgrow.retrieval.evaluation.later_events import read_later_events
    from distgrow.retrieval.evaluation.later_report import evaluate_later

    run = open_run(name, RECOMMENDER, options["unfinished"])
    other = None
    if options["against"] is not None:
        other = open_run(options["against"], RECOMMENDER, options["unfinished"])
    events = read_later_events(run, ReadRequest(log, **select(LaterLogOptions, options)), other)
    against = None if other is None else other.path
    with worker_group(run, options["workers"], inference_device(run), options["address"]) as on_workers:
        metrics, users = on_workers(
            evaluate_later, events=events, against=against, per_user=target is not None
        )
    if target is not None:
        write(iter([users]), target)
    return metrics


def _is_of_present_model(metrics: dict[str, Any], run: "Run") -> bool:
    from distgrow.training.checkpoint import delivered_steps

    uses_rescorer = bool(run.rescorer_report().get("used"))
    present = {
        "step": delivered_steps(run)[0],
        "memory": uses_rescorer,
        "caught_up": run.delivered is not run,
    }
    return all(metrics[key] == value for key, value in present.items())
