"""Score a run's test events, beside the network alone and the baselines."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from distgrow.config import Settings
from distgrow.data.recent import recent_counts
from distgrow.data.visits import questions_of
from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.evaluation import baselines, metrics
from distgrow.retrieval.loading import load_network, with_rescorer
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK, chunks

HEAD_SHARE = 0.2  # of the catalog, by training events; the other items are the tail
COVERAGE_LENGTH = 10  # of the lists whose coverage is measured

Report = dict[str, Any]  # the JSON object that `distgrow evaluate` gives, or one model's part of it


def model_name(settings: Settings) -> str:
    """What reports call the model. Only the ratio head is the paper's."""
    return "PreferGrow" if settings.model.head == "ratio" else "distgrow"


def evaluate(run: Run, comm: Communicator) -> Report:
    """Every worker calls this. Rank 0 gets the report, and the others an empty one."""
    test = _TestEvents(run)
    network, step = load_network(run, comm)
    model = with_rescorer(run, network)
    is_rescored = model is not network
    network_outcome = test.rank(TopK(network).rank)
    model_outcome = test.rank(TopK(model).rank) if is_rescored else network_outcome
    del model, network  # the baselines can use the table's memory
    if comm.rank != 0:
        return {}

    item_events = run.tree.count[run.tree.row]
    in_head = _in_head(test.targets, item_events)
    baseline_figures = {}
    for name, ranking in _baselines(run, item_events, test):
        baseline_figures[name] = _figures(test.rank(ranking), test.users, in_head)
    return {
        "model": model_name(run.settings),
        "split": run.settings.data.split,
        "keep_seen": run.settings.data.keep_seen,
        "step": step,
        "events": len(run.split.test),
        "visits": len(test.users),
        "users": len(np.unique(test.users)),
        "items": len(item_events),
        "memory": is_rescored,
        **_figures(model_outcome, test.users, in_head),
        "network": _figures(network_outcome, test.users, in_head),
        "baselines": baseline_figures,
    }


class _Outcome(NamedTuple):
    """How one model or baseline did on the test events."""

    hits: metrics.Hits
    coverage: float  # the share of the catalog that is in any list


class _TestEvents:
    """A run's test events, each with its user, its history and its target item."""

    def __init__(self, run: Run) -> None:
        questions = questions_of(run.data, run.split.test)
        self.histories = questions.histories
        self.answers = questions.answers
        self.targets = self.answers.item[self.answers.start]
        self.users = questions.user
        self._catalog_size = len(run.data.items)
        self._drop_seen = not run.settings.data.keep_seen

    def rank(self, ranking: baselines.Ranking) -> _Outcome:
        parts = []
        is_listed = np.zeros(self._catalog_size + 1, bool)  # the extra place takes the −1 of short lists
        for chunk in chunks(self.histories, metrics.LIST_LENGTH):
            items, scores = ranking(self.histories[chunk], metrics.LIST_LENGTH, self._drop_seen)
            parts.append(metrics.hits_in(items, scores, self.answers[chunk]))
            is_listed[items[:, :COVERAGE_LENGTH]] = True
        return _Outcome(
            metrics.Hits.joined(parts), int(np.count_nonzero(is_listed[:-1])) / self._catalog_size
        )


def _figures(outcome: _Outcome, users: np.ndarray, in_head: np.ndarray) -> Report:
    return {
        **metrics.means(outcome.hits),
        "ci95": metrics.intervals(outcome.hits, users),
        f"coverage@{COVERAGE_LENGTH}": outcome.coverage,
        "head": _figures_of_part(outcome.hits[in_head]),
        "tail": _figures_of_part(outcome.hits[~in_head]),
    }


def _figures_of_part(ranks: metrics.Hits) -> dict[str, float]:
    if not len(ranks):
        return {"events": 0}
    return {"events": len(ranks), **metrics.means(ranks)}


def _in_head(targets: np.ndarray, item_events: np.ndarray) -> np.ndarray:
    """Whether each target is among the most popular items. Of items that tie, the earlier ones are."""
    head_size = max(1, round(HEAD_SHARE * len(item_events)))
    threshold = np.partition(item_events, -head_size)[-head_size]
    places_for_ties = head_size - np.count_nonzero(item_events > threshold)
    last_tied_item = np.flatnonzero(item_events == threshold)[places_for_ties - 1]
    target_events = item_events[targets]
    wins_its_tie = (target_events == threshold) & (targets <= last_tied_item)
    return (target_events > threshold) | wins_its_tie


def _baselines(
    run: Run, item_events: np.ndarray, test: _TestEvents
) -> Iterator[tuple[str, baselines.Ranking]]:
    """Each baseline under its name. One is made only when the one before has been scored."""
    training = run.split.training(run.data)
    most_needed = metrics.LIST_LENGTH + int(test.histories.lengths.max())
    yield "popularity", baselines.popularity(item_events, most_needed)
    if run.settings.data.split == "time":
        yield "recent popularity", baselines.popularity(recent_counts(run.data, training), most_needed)
    yield "transitions", baselines.transitions(training, len(item_events), test.histories)
