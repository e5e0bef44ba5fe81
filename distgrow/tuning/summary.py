"""What a sweep leaves to be read: a table of its trials, and plots of its progress and of what mattered."""

import warnings

import numpy as np
import optuna
import pyarrow as pa
from matplotlib.figure import Figure

from distgrow.storage import files
from distgrow.storage.spreadsheets import CsvWriter
from distgrow.tuning.search import quietly, study_of
from distgrow.tuning.sweep import FINISHED, Sweep, Trial, winner


def write_summary(sweep: Sweep, trials: list[Trial]) -> None:
    rows = [
        {"trial": t.number, "status": t.status, "validation_score": t.score, "seconds": round(t.seconds, 1)}
        | {key: t.settings.get(key) for key in sweep.space.varied}
        | {"host": t.host, "error": t.error}
        for t in trials
    ]
    table = pa.Table.from_pylist(rows)
    with files.atomic(sweep.path / "trials.csv") as draft, CsvWriter(draft, table.schema) as writer:
        writer.write_table(table)
    for name, figure in (
        ("progress", _progress(trials, sweep.recorded["metric"])),
        ("importance", _importance(sweep, trials)),
    ):
        with files.atomic(sweep.path / f"{name}.png") as draft:
            figure.savefig(draft, format="png", dpi=110)


def _progress(trials: list[Trial], metric: str) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    (by_time, curves), best = figure.subplots(1, 2), winner(trials)
    finished = sorted((t for t in trials if t.status == FINISHED), key=lambda t: t.ended)
    times, scores = [t.ended for t in finished], np.array([t.score for t in finished], float)
    by_time.plot(times, scores, "o", color="tab:blue", label="finished trial")
    by_time.step(times, np.maximum.accumulate(scores), where="post", color="tab:orange", label="best so far")
    by_time.set(xlabel="seconds of the sweep", ylabel=f"validation {metric}", title="Whole models")
    by_time.legend(frameon=False)
    for trial in (t for t in trials if t.curve):
        colour = "tab:orange" if trial is best else "tab:blue" if trial.status == FINISHED else "0.7"
        curves.plot(
            *zip(*trial.curve, strict=True), marker=".", color=colour, zorder=3 if trial is best else 2
        )
    curves.set(xlabel="percent of a trial's steps", title="Networks (orange: the winner; grey: pruned)")
    return figure


@quietly()
def importances(sweep: Sweep, trials: list[Trial]) -> dict[str, float]:
    """By PED-ANOVA. Trials rank by how far they came, and then by their score."""
    scored = sorted(
        (t for t in trials if t.curve), key=lambda t: (t.status == FINISHED or 0, len(t.curve), t.score or 0)
    )
    ranked = [Trial(t.number, t.settings, FINISHED, float(place)) for place, t in enumerate(scored)]
    study = study_of(sweep.space.trained, ranked)
    if len(study.trials) < 4:
        return {}
    with warnings.catch_warnings(action="ignore"):
        judge = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
        return optuna.importance.get_param_importances(study, evaluator=judge)


def _importance(sweep: Sweep, trials: list[Trial]) -> Figure:
    shares, figure = importances(sweep, trials), Figure((6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(shares)[::-1], list(shares.values())[::-1], color="tab:blue")
    title = (
        f"What set the best of {len(trials)} trials apart"
        if shares
        else "Too few trials to tell what mattered"
    )
    axes.set(xlabel="share of the importance", title=title)
    return figure
