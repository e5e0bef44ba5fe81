"""What is done with a trained run.

With `unfinished`, a run that was stopped or is still training is used as it is. Otherwise it is refused.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from distgrow.api import outputs
from distgrow.caller_state import entry_point
from distgrow.data import sources
from distgrow.errors import UserError
from distgrow.launch.job import Workers, worker_range
from distgrow.storage import files
from distgrow.storage.files import PathOrUri

if TYPE_CHECKING:
    from distgrow.rerank.reranker import Reranker
    from distgrow.retrieval.recommender import Recommender
    from distgrow.retrieval.run import Run


def opened(name: PathOrUri, kind: str, unfinished: bool, private: bool = False) -> "Run":
    """A model that outlives one command is `private`, so that its folder may change under it."""
    from distgrow.retrieval.run import Run
    from distgrow.training.checkpoint import require_finished

    return require_finished(Run(files.locate(name), private=private).expect(kind), unfinished)


@entry_point
def evaluate(
    run: PathOrUri, *, workers: Workers = None, address: str | None = None, unfinished: bool = False
) -> dict[str, Any]:
    """Score the test events, beside the baselines. A finished run keeps the report as its `metrics.json`."""
    from distgrow.storage.run_folder import RECOMMENDER

    worker_range(workers)
    return _evaluated(opened(run, RECOMMENDER, unfinished), workers, address)


def _evaluated(run: "Run", workers: Workers, address: str | None) -> dict[str, Any]:
    from distgrow.launch.worker_group import worker_group
    from distgrow.retrieval.evaluation.report import evaluate as evaluate_test_events
    from distgrow.retrieval.run import Run
    from distgrow.training.checkpoint import unfinished_because

    device = "cpu" if run.settings.train.device == "cpu" else "auto"
    with worker_group(run, workers, device, address) as launch:
        report: dict[str, Any] = launch(evaluate_test_events)
    now = Run(run.path)  # it may have been trained on meanwhile
    if unfinished_because(now) is None and now.settings == run.settings and _describes(report, now):
        with suppress(UserError):  # the run may be read-only
            files.write_json(run.metrics, report)
    return report


def stored_report(run: "Run") -> dict[str, Any] | None:
    """The run's `metrics.json`, if that is of the model that the run has now."""
    report = files.read_json(run.metrics) if run.metrics.exists() else {}
    return report if "coverage@10" in report and _describes(report, run) else None


def _describes(report: dict[str, Any], run: "Run") -> bool:
    from distgrow.training.checkpoint import delivered_steps

    return report["step"] == delivered_steps(run)[0] and report["memory"] == bool(
        run.rescorer_report().get("used")
    )


@entry_point
def load(run: PathOrUri, rerank: PathOrUri | None = None, *, unfinished: bool = False) -> Any:
    """Open a trained run: a recommender, whose lists the run `rerank` may then order, or a reranker."""
    from distgrow.retrieval.run import Run
    from distgrow.storage.run_folder import RERANKER

    if Run(files.locate(run)).kind == RERANKER and rerank is None:
        return load_reranker(run, unfinished)
    return load_recommender(run, rerank, unfinished)


def load_recommender(
    run: PathOrUri, rerank: PathOrUri | None = None, unfinished: bool = False, private: bool = True
) -> "Recommender":
    from distgrow.retrieval.recommender import Recommender
    from distgrow.storage.run_folder import RECOMMENDER, RERANKER

    first = opened(run, RECOMMENDER, unfinished, private)
    return Recommender(first, None, None if rerank is None else opened(rerank, RERANKER, unfinished, private))


def load_reranker(run: PathOrUri, unfinished: bool = False) -> "Reranker":
    from distgrow.retrieval.recommender import open_reranker
    from distgrow.storage.run_folder import RERANKER

    return open_reranker(opened(run, RERANKER, unfinished, private=True))


@entry_point
def recommend(
    run: PathOrUri,
    out: PathOrUri,
    *,
    rerank: PathOrUri | None = None,
    workers: Workers = None,
    address: str | None = None,
    unfinished: bool = False,
    **request: Any,
) -> int:
    """Stream recommendations to a file, and return its rows. `request` is as for `Recommender.stream`."""
    from distgrow.launch.recommending import recommend_to
    from distgrow.storage.run_folder import RECOMMENDER, RERANKER

    worker_range(workers)
    id_lists = [request.get(name) for name in ("users", "items", "exclude")]
    target = outputs.checked(out, [request.get("history")], id_lists)
    first = opened(run, RECOMMENDER, unfinished)
    second = None if rerank is None else opened(rerank, RERANKER, unfinished)
    return recommend_to(first, target, request, second, workers, address)


@entry_point
def report(
    runs: PathOrUri | Sequence[PathOrUri], out: PathOrUri = "report.html", *, unfinished: bool = False
) -> None:
    """Write one HTML page about one or more runs. A run that has not been evaluated is evaluated first."""
    from distgrow.reporting import page
    from distgrow.storage.run_folder import RECOMMENDER

    target = outputs.checked(out)
    if not target.name.lower().endswith((".html", ".htm")):
        raise UserError(f"--out must be a file whose name ends in .html, not {target}.")
    every = [opened(run, RECOMMENDER, unfinished) for run in sources.parts(runs)]
    described = []
    for run in every:
        is_unique = sum(each.path.name == run.path.name for each in every) == 1
        name = run.path.name if is_unique else str(run.path)
        described.append(page.describe(name, run, stored_report(run) or _evaluated(run, 1, None)))
    with files.atomic(target) as draft:
        draft.write_text(page.render(described), encoding="utf-8")
