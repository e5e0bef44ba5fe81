"""Score a run's test events, beside the network alone and the baselines."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from distgrow.data.arrays import containing
from distgrow.data.histories import Histories
from distgrow.data.recent import recent_counts
from distgrow.data.split import cases
from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.evaluation import baselines, metrics
from distgrow.retrieval.loading import load_network, with_rescorer
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK, chunks

HEAD = 0.2  # of the catalog, by training events; the other items are the tail
LISTED = 10  # the length of the lists whose coverage is measured


def evaluate(run: Run, comm: Communicator) -> dict[str, Any]:
    """Every worker calls this, and the first returns the report."""
    judge, (network, step) = _Evaluator(run), load_network(run, comm)
    model, alone = with_rescorer(run, network), judge.ranked(TopK(network).rank)
    remembers = model is not network
    whole = judge.ranked(TopK(model).rank) if remembers else alone
    del model, network  # the baselines can use the table's room
    if comm.rank:
        return {}
    counts = run.tree.count[run.tree.row]
    figures = partial(judge.figures, _in_head(judge.targets, counts))
    return {
        "split": run.settings.data.split,
        "keep_seen": judge.keep_seen,
        "step": step,
        "events": len(judge.targets),
        "users": len(np.unique(judge.users)),
        "items": len(counts),
        "memory": remembers,
        **figures(*whole),
        "network": figures(*alone),
        "baselines": {
            name: figures(*judge.ranked(rank)) for name, rank in _simple(run, counts, judge.histories)
        },
    }


class _Evaluator:
    def __init__(self, run: Run) -> None:
        self.histories, self.targets = cases(run.data, run.split.test)
        self.users, self.items = containing(run.data.offsets, run.split.test), len(run.data.items)
        self.keep_seen = run.settings.data.keep_seen

    def ranked(self, rank: baselines.Ranking) -> tuple[np.ndarray, float]:
        """The targets' ranks, and the lists' coverage."""
        ranks, listed = np.empty(len(self.targets), np.int64), np.zeros(self.items + 1, bool)
        for chunk in chunks(self.histories, metrics.MISS):
            items, scores = rank(self.histories[chunk], metrics.MISS, not self.keep_seen)
            ranks[chunk], listed[items[:, :LISTED]] = (
                metrics.ranks_in(items, scores, self.targets[chunk]),
                True,
            )
        return ranks, np.count_nonzero(listed[:-1]) / self.items

    def figures(self, head: np.ndarray, ranks: np.ndarray, coverage: float) -> dict[str, Any]:
        parts = {"head": ranks[head], "tail": ranks[~head]}
        return {
            **metrics.means(ranks),
            "ci95": metrics.intervals(ranks, self.users),
            f"coverage@{LISTED}": float(coverage),
            **{name: {"events": len(x), **(metrics.means(x) if len(x) else {})} for name, x in parts.items()},
        }


def _in_head(targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of items with equal counts, the earlier are in the head."""
    size = max(1, round(HEAD * len(counts)))
    least = np.partition(counts, -size)[-size]
    last = np.flatnonzero(counts == least)[size - np.count_nonzero(counts > least) - 1]
    return (counts[targets] > least) | (counts[targets] == least) & (targets <= last)


def _simple(run: Run, counts: np.ndarray, asked: Histories) -> Iterator[tuple[str, baselines.Ranking]]:
    training, most = run.split.training(run.data), metrics.MISS + int(asked.lengths.max())
    yield "popularity", baselines.popularity(counts, most)
    if run.settings.data.split == "time":
        yield "recent popularity", baselines.popularity(recent_counts(run.data, training), most)
    yield "transitions", baselines.transitions(training, len(counts), asked)
