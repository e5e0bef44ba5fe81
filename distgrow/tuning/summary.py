"""What a sweep leaves to be read: a table of its trials, and plots of its progress and of what mattered."""

import warnings
from typing import Any

import numpy as np
import optuna
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from optuna.trial import TrialState

from distgrow.storage import files
from distgrow.storage.spreadsheets import CsvWriter
from distgrow.tuning.search import ended_trial, quietly
from distgrow.tuning.sweep import FINISHED, Sweep, Trial, winner

_LEAST_TRIALS = 4  # from which importances are told
_BEST_SHARE = 0.3  # of the trials: importance is what sets these apart


def write_summary(sweep: Sweep, trials: list[Trial]) -> None:
    table = pa.Table.from_pylist([_row(sweep, trial) for trial in trials])
    with files.atomic(sweep.path / "trials.csv") as draft, CsvWriter(draft, table.schema) as writer:
        writer.write_table(table)
    _save(_progress_figure(trials, sweep.recorded["metric"]), sweep.path / "progress.png")
    _save(_importance_figure(sweep, trials), sweep.path / "importance.png")


def _row(sweep: Sweep, trial: Trial) -> dict[str, Any]:
    varied = {key: trial.settings.get(key) for key in sweep.space.varied}
    return {
        "trial": trial.number,
        "status": trial.status,
        "validation_score": trial.score,
        "seconds": round(trial.seconds, 1),
        **varied,
        "host": trial.host,
        "error": trial.error,
    }


def _save(figure: Figure, location: files.Location) -> None:
    with files.atomic(location) as draft:
        figure.savefig(draft, format="png", dpi=110)


def _progress_figure(trials: list[Trial], metric: str) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    _plot_scores(left, trials, metric)
    _plot_curves(right, trials)
    return figure


def _plot_scores(axes: Axes, trials: list[Trial], metric: str) -> None:
    finished = [trial for trial in trials if trial.status == FINISHED]
    finished.sort(key=lambda trial: trial.ended)
    times = [trial.ended for trial in finished]
    scores = np.array([trial.score for trial in finished], float)
    axes.plot(times, scores, "o", color="tab:blue", label="finished trial")
    axes.step(times, np.maximum.accumulate(scores), where="post", color="tab:orange", label="best so far")
    axes.set(xlabel="seconds of the sweep", ylabel=f"validation {metric}", title="Whole models")
    axes.legend(frameon=False)


def _plot_curves(axes: Axes, trials: list[Trial]) -> None:
    best = winner(trials)
    for trial in trials:
        if not trial.curve:
            continue
        percents, scores = zip(*trial.curve, strict=True)
        if trial is best:
            axes.plot(percents, scores, marker=".", color="tab:orange", zorder=3)
        else:
            axes.plot(percents, scores, marker=".", color="tab:blue" if trial.status == FINISHED else "0.7")
    axes.set(xlabel="percent of a trial's steps", title="Networks (orange: the winner; grey: pruned)")


@quietly()
def importances(sweep: Sweep, trials: list[Trial]) -> dict[str, float]:
    """Each setting's share of the importance, by PED-ANOVA, the largest first.

    Early and late scores cannot be compared, so trials rank by how far they came, and then by their score.
    """
    space = sweep.space
    ranked = [trial for trial in trials if trial.curve and space.contains(trial.settings)]
    if len(ranked) < _LEAST_TRIALS:
        return {}
    ranked.sort(key=lambda trial: (trial.status == FINISHED, len(trial.curve), trial.score or 0))
    study = optuna.create_study(direction="maximize")
    for place, trial in enumerate(ranked):
        study.add_trial(ended_trial(space, space.point_of(trial.settings), TrialState.COMPLETE, float(place)))
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_BEST_SHARE)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _importance_figure(sweep: Sweep, trials: list[Trial]) -> Figure:
    shares = importances(sweep, trials)
    figure = Figure((6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    names = list(reversed(shares))  # bars are drawn from the bottom up
    axes.barh(names, [shares[name] for name in names], color="tab:blue")
    if shares:
        title = f"What set the best of {len(trials)} trials apart"
    else:
        title = "Too few trials to tell what mattered"
    axes.set(xlabel="share of the importance", title=title)
    return figure
