"""The HTML report on one or more runs. The template escapes everything, and the page has no script."""

import base64
import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files as package_files
from typing import Any

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distgrow.data.arrays import largest
from distgrow.data.visits import questions_of
from distgrow.distributed.communicator import Communicator
from distgrow.reporting import wording
from distgrow.retrieval.evaluation.metrics import HEADLINE
from distgrow.retrieval.evaluation.report import Report
from distgrow.retrieval.loading import load_network, with_rescorer
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK
from distgrow.training.checkpoint import State, read_state

_METRICS = (HEADLINE, "hr@10", "mrr@10", "precision@10", "recall@10")
_SHOWN_CLUSTERS = 12
_SHOWN_USERS = 6
_SHOWN_ITEMS = 6  # of a cluster, a history or a list
_MOST_CURVE_POINTS = 1000

Id = int | str  # of an item or a user, as the log has it


@dataclass(frozen=True)
class Label:
    """A user or an item as the page shows it."""

    id: Id
    name: str | None = None  # from the item table


@dataclass(frozen=True)
class Cluster:
    """A row of the table of the busiest clusters."""

    size: int
    share: float  # of the training events
    most_popular: list[Label]


@dataclass(frozen=True)
class Sample:
    """A held-out visit, beside what the tested model recommends for its history."""

    user: Label
    history: list[Label]
    recommended: list[Label]
    answers: list[Label]  # those that are recommended come first
    more_answers: int  # that are not shown


@dataclass(frozen=True)
class RunSummary:
    """What the page shows of one run."""

    name: str
    report: Report
    models: dict[str, Mapping[str, Any]]  # the figures of the run's model and then of its baselines, by name
    held_out: str  # in words
    state: State
    counts: dict[str, int]  # of events, users and items
    test_identity: tuple[str, bytes, bool]  # runs can be compared where this is equal
    settings: dict[str, object]
    loss: dict[int, float]  # by step
    validation: dict[int, float]  # by step
    cluster_sizes: np.ndarray
    busiest_clusters: list[Cluster]
    samples: list[Sample]


def describe(name: str, run: Run, report: Report) -> RunSummary:
    """Gather what the page shows of a run, given the `report` of its evaluation."""
    # A step that was trained again after a fault counts once.
    loss = {}
    validation = {}
    events, _ = run.event_log.read()
    for event in events:
        if event["event"] == "progress":
            loss[event["step"]] = event["loss"]
        elif event["event"] == "validation":
            validation[event["step"]] = event["metrics"][HEADLINE]

    item_groups = np.flatnonzero(run.tree.level == run.tree.depth - 1)
    return RunSummary(
        name=name,
        report=report,
        models=wording.models_of(report, report),
        held_out=" ".join(wording.held_out(report)),
        state=read_state(run),
        counts=run.data.counts(),
        test_identity=(run.fingerprint, run.split.test.tobytes(), report["keep_seen"]),
        settings=run.settings.flat(),
        loss=loss,
        validation=validation,
        cluster_sizes=run.tree.size[item_groups],
        busiest_clusters=_busiest_clusters(run, item_groups),
        samples=_samples(run),
    )


def render(runs: list[RunSummary]) -> str:
    source = package_files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    scores = [figures[HEADLINE] for run in runs for figures in run.models.values()]
    differing_settings = [key for key in runs[0].settings if len({run.settings[key] for run in runs}) > 1]
    return template.render(
        runs=runs,
        metrics=_METRICS,
        parts=wording.PARTS,
        longest_bar=max(scores) or 1,
        comparable=len({run.test_identity for run in runs}) == 1,
        differing_settings=differing_settings,
        learning_curves=_learning_curves(runs),
        size_histograms=[_size_histogram(run.cluster_sizes) for run in runs],
    )


def _labels(run: Run, items: np.ndarray) -> list[Label]:
    ids = run.data.item_ids.take(items).to_pylist()
    if "name" not in run.data.items.column_names:
        return [Label(each) for each in ids]
    names = run.data.items["name"].take(items).to_pylist()
    return [Label(each, name) for each, name in zip(ids, names, strict=True)]


def _busiest_clusters(run: Run, item_groups: np.ndarray) -> list[Cluster]:
    """`item_groups` are the tree's groups that hold items: one for each cluster."""
    tree = run.tree
    group_events = tree.events[item_groups]
    clusters = []
    for group in item_groups[largest(group_events, _SHOWN_CLUSTERS)]:
        rows = tree.rows_of(np.array([group]))
        item_rows = rows[tree.item[rows] >= 0]
        popular_rows = item_rows[largest(tree.count[item_rows], _SHOWN_ITEMS)]
        share = tree.events[group] / group_events.sum()
        clusters.append(Cluster(len(item_rows), share, _labels(run, tree.item[popular_rows])))
    return clusters


def _samples(run: Run) -> list[Sample]:
    """The tested model makes the lists for held-out visits, so that the page can say what came next."""
    data = run.data
    questions = questions_of(data, run.split.test)
    count = min(_SHOWN_USERS, len(questions))
    questions = questions[np.sort(np.random.default_rng(0).choice(len(questions), count, replace=False))]

    network, _ = load_network(run, Communicator())
    top_k = TopK(with_rescorer(run, network))
    k = min(_SHOWN_ITEMS, len(data.items))
    lists, _ = top_k.rank(questions.histories, k, not run.settings.data.keep_seen)

    samples = []
    for index, user_id in enumerate(data.user_ids.take(questions.user).to_pylist()):
        question = questions[index : index + 1]
        recommended = lists[index][lists[index] >= 0]
        answers = question.answers.events()
        answers = answers[np.argsort(~np.isin(answers, recommended), kind="stable")]
        sample = Sample(
            user=Label(user_id),
            history=_labels(run, question.histories.tail(_SHOWN_ITEMS).events()),
            recommended=_labels(run, recommended),
            answers=_labels(run, answers[:_SHOWN_ITEMS]),
            more_answers=max(0, len(answers) - _SHOWN_ITEMS),
        )
        samples.append(sample)
    return samples


def _learning_curves(runs: list[RunSummary]) -> str:
    figure = Figure((10, 3.4), layout="constrained")
    loss_axes, validation_axes = figure.subplots(1, 2)
    for run in runs:
        _plot_by_step(loss_axes, run.loss, marker=None)
        _plot_by_step(validation_axes, run.validation, marker=".")
    loss_axes.set(title="Training loss", xlabel="step")
    validation_axes.set(title="Validation NDCG@10 of the network", xlabel="step")
    return _data_uri(figure)


def _plot_by_step(axes: Axes, values: dict[int, float], marker: str | None) -> None:
    stride = max(1, math.ceil(len(values) / _MOST_CURVE_POINTS))
    steps = sorted(values)[::stride]
    axes.plot(steps, [values[step] for step in steps], marker=marker)


def _size_histogram(cluster_sizes: np.ndarray) -> str:
    figure = Figure((3.6, 3), layout="constrained")
    axes = figure.subplots()
    axes.hist(cluster_sizes, bins=min(30, len(cluster_sizes)), color="0.55")
    axes.set(xlabel="items in a cluster", ylabel="clusters")
    return _data_uri(figure)


def _data_uri(figure: Figure) -> str:
    """The figure in the page's style, as an SVG for an `img`, where it can do nothing but be seen."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
