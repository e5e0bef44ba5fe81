"""What is done with a trained run.

With `unfinished`, a run that was stopped or is still training is used as it is. Otherwise it is refused.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from distgrow import files
from distgrow.api import outputs
from distgrow.data import sources
from distgrow.errors import UserError
from distgrow.files import Named
from distgrow.guest import entry_point
from distgrow.launch.job import Workers, worker_range

if TYPE_CHECKING:
    from distgrow.recommendation.model import Model
    from distgrow.recommendation.reranking import ListModel
    from distgrow.run.folder import Run


def opened(name: Named, kind: str, unfinished: bool, private: bool = False) -> "Run":
    """A model that outlives one command is `private`, so that its folder may change under it."""
    from distgrow.run.checkpoint import require_finished
    from distgrow.run.folder import Run

    return require_finished(Run(files.locate(name), private=private).expect(kind), unfinished)


@entry_point
def evaluate(
    run: Named, *, workers: Workers = None, address: str | None = None, unfinished: bool = False
) -> dict[str, Any]:
    """Score the test events, beside the baselines. A finished run keeps the report as its `metrics.json`."""
    from distgrow.run.folder import RECOMMENDER

    worker_range(workers)
    return _evaluated(opened(run, RECOMMENDER, unfinished), workers, address)


def _evaluated(run: "Run", workers: Workers, address: str | None) -> dict[str, Any]:
    from distgrow.launch.launcher import launched
    from distgrow.run.checkpoint import unfinished_because
    from distgrow.run.folder import Run

    device = "cpu" if run.settings.train.device == "cpu" else "auto"
    with launched(run, workers, device, address) as launch:
        report: dict[str, Any] = launch("distgrow.evaluation.report:evaluate")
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
    from distgrow.run.checkpoint import delivered_steps

    return report["step"] == delivered_steps(run)[0] and report["memory"] == bool(
        run.remembered().get("used")
    )


@entry_point
def load(run: Named, rerank: Named | None = None, *, unfinished: bool = False) -> Any:
    """Open a trained run: a recommender, whose lists the run `rerank` may then order, or a reranker."""
    from distgrow.run.folder import RERANKER, Run

    if Run(files.locate(run)).kind == RERANKER and rerank is None:
        return load_reranker(run, unfinished)
    return load_recommender(run, rerank, unfinished)


def load_recommender(
    run: Named, rerank: Named | None = None, unfinished: bool = False, private: bool = True
) -> "Model":
    from distgrow.recommendation.model import Model
    from distgrow.run.folder import RECOMMENDER, RERANKER

    first = opened(run, RECOMMENDER, unfinished, private)
    return Model(first, None, None if rerank is None else opened(rerank, RERANKER, unfinished, private))


def load_reranker(run: Named, unfinished: bool = False) -> "ListModel":
    from distgrow.recommendation.reranking import ListModel
    from distgrow.run.folder import RERANKER

    return ListModel(opened(run, RERANKER, unfinished, private=True))


@entry_point
def recommend(
    run: Named,
    out: Named,
    *,
    rerank: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    unfinished: bool = False,
    **request: Any,
) -> int:
    """Stream recommendations to a file, and return its rows. `request` is as for `Model.stream`."""
    from distgrow.launch.recommending import recommend_to
    from distgrow.run.folder import RECOMMENDER, RERANKER

    worker_range(workers)
    id_lists = [request.get(name) for name in ("users", "items", "exclude")]
    target = outputs.checked(out, [request.get("history")], id_lists)
    first = opened(run, RECOMMENDER, unfinished)
    second = None if rerank is None else opened(rerank, RERANKER, unfinished)
    return recommend_to(first, target, request, second, workers, address)


@entry_point
def report(runs: Named | Sequence[Named], out: Named = "report.html", *, unfinished: bool = False) -> None:
    """Write one HTML page about one or more runs. A run that has not been evaluated is evaluated first."""
    from distgrow.reporting import page
    from distgrow.run.folder import RECOMMENDER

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
