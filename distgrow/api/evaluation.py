"""Scoring a recommender, and the page that shows the scores."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Unpack

from distgrow.api import outputs
from distgrow.api.loading import open_run
from distgrow.caller_state import entry_point
from distgrow.data import sources
from distgrow.errors import UserError
from distgrow.launch.job import worker_range
from distgrow.options.commands import DEFAULT_REPORT, EvaluateOptions, RunOptions, Workers
from distgrow.options.keywords import declared_keywords
from distgrow.storage import files
from distgrow.storage.files import PathOrUri
from distgrow.storage.run_folder import RECOMMENDER

if TYPE_CHECKING:
    from distgrow.retrieval.run import Run


@declared_keywords
@entry_point
def evaluate(run: PathOrUri, **options: Unpack[EvaluateOptions]) -> dict[str, Any]:
    """Score a recommender on its test events, beside the baselines.

    Returns the report, with metrics such as `ndcg@10`. A finished run keeps it as its `metrics.json`.
    """
    worker_range(options["workers"])  # refuses a bad value before torch is imported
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
    if "model" in metrics and _is_of_present_model(metrics, run):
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


def _is_of_present_model(metrics: dict[str, Any], run: "Run") -> bool:
    from distgrow.training.checkpoint import delivered_steps

    uses_rescorer = bool(run.rescorer_report().get("used"))
    return metrics["step"] == delivered_steps(run)[0] and metrics["memory"] == uses_rescorer
