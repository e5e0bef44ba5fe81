"""What is done with a trained run."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from distgrow import files
from distgrow.data import reader
from distgrow.errors import UserError
from distgrow.files import Named
from distgrow.launch.job import Workers, worker_range

if TYPE_CHECKING:
    from distgrow.recommendation.model import Model
    from distgrow.recommendation.reranking import ListModel


def evaluate(run: Named, *, workers: Workers = None, address: str | None = None) -> dict[str, Any]:
    """Score the test events, beside the baselines. The report is kept as the run's `metrics.json`."""
    from distgrow.launch.launcher import launched
    from distgrow.run.checkpoint import delivered_steps
    from distgrow.run.folder import RECOMMENDER, Run

    worker_range(workers)
    opened = Run(files.locate(run))
    device = "cpu" if opened.expect(RECOMMENDER).settings.train.device == "cpu" else "auto"
    delivered_steps(opened)
    with launched(opened, workers, device, address) as launch:
        report: dict[str, Any] = launch("distgrow.evaluation.report:evaluate")
    with suppress(UserError):  # the run may be read-only
        files.write_json(opened.metrics, report)
    return report


def load(run: Named, rerank: Named | None = None) -> Any:
    """Open a trained run: a recommender, whose lists the run `rerank` may then order, or a reranker."""
    from distgrow.run.folder import RERANKER, Run

    return (
        load_reranker(run)
        if Run(files.locate(run)).kind == RERANKER and rerank is None
        else load_recommender(run, rerank)
    )


def load_recommender(run: Named, rerank: Named | None = None) -> "Model":
    from distgrow.recommendation.model import Model
    from distgrow.run.folder import Run

    return Model(Run(files.locate(run)), None, None if rerank is None else Run(files.locate(rerank)))


def load_reranker(run: Named) -> "ListModel":
    from distgrow.recommendation.reranking import ListModel
    from distgrow.run.folder import Run

    return ListModel(Run(files.locate(run)))


def recommend(
    run: Named,
    out: Named,
    *,
    rerank: Named | None = None,
    workers: Workers = None,
    address: str | None = None,
    **request: Any,
) -> int:
    """Stream recommendations to a file, and return its rows. `request` is as for `Model.stream`."""
    from distgrow.launch.recommending import recommend_to
    from distgrow.run.folder import Run

    worker_range(workers)
    return recommend_to(
        Run(files.locate(run)),
        files.locate(out),
        request,
        None if rerank is None else Run(files.locate(rerank)),
        workers,
        address,
    )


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
