"""Score a run's test events, beside the network alone and the baselines."""

import datetime
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgrow.catalog.team import Team
from distgrow.config import chosen
from distgrow.data import times
from distgrow.data.arrays import containing, ranges
from distgrow.data.histories import Histories
from distgrow.data.split import cases
from distgrow.evaluation import baselines, metrics
from distgrow.recommendation.ranking import Ranker, chunks
from distgrow.run.checkpoint import delivered_step
from distgrow.run.folder import Run
from distgrow.run.loading import load_network, with_memory

HEAD = 0.2  # of the catalog, by training events; the other items are the tail
LISTED = 10  # the length of the lists whose coverage is measured
RECENT = datetime.timedelta(weeks=1)
RECENT_SHARE = 0.05  # of the training events, where times are plain numbers


def evaluate(run: Run, team: Team) -> dict[str, Any]:
    """Every worker calls this, and the first returns the report."""
    network, data, places = load_network(run, team), run.data, run.split.test
    keep_seen, counts = chosen(run.settings.data.keep_seen), run.tree.count[run.tree.row]
    (histories, targets), users = cases(data, places), containing(data.offsets, places)
    head = np.isin(targets, np.argsort(-counts, kind="stable")[: round(HEAD * len(counts))])

    def figures(rank: baselines.Ranking) -> dict[str, Any]:
        ranks, listed = np.empty(len(targets), np.int64), np.zeros(len(counts) + 1, bool)
        for chunk in chunks(histories, metrics.MISS):
            items, scores = rank(histories[chunk], metrics.MISS, not keep_seen)
            ranks[chunk], listed[items[:, :LISTED]] = metrics.ranks_in(items, scores, targets[chunk]), True
        parts = {"head": ranks[head], "tail": ranks[~head]}
        return {
            **metrics.means(ranks),
            "ci95": metrics.intervals(ranks, users),
            f"coverage@{LISTED}": float(listed[:-1].mean()),
            **{name: {"events": len(x), **(metrics.means(x) if len(x) else {})} for name, x in parts.items()},
        }

    model, alone = with_memory(run, network), figures(Ranker(network).rank)
    whole = alone if model is network else figures(Ranker(model).rank)
    if team.rank:
        return {}
    return {
        "split": run.settings.data.split,
        "keep_seen": keep_seen,
        "step": delivered_step(run),
        "events": len(places),
        "users": len(np.unique(users)),
        "items": len(data.items),
        "memory": model is not network,
        **whole,
        "network": alone,
        "baselines": {name: figures(rank) for name, rank in _simple(run, counts, histories)},
    }


def _simple(run: Run, counts: np.ndarray, asked: Histories) -> Iterator[tuple[str, baselines.Ranking]]:
    training = run.split.training(run.data)
    yield "popularity", baselines.popularity(counts)
    if run.settings.data.split == "time":
        time = run.data.events["time"].take(ranges(training.start, training.lengths))
        recent = training.events()[_latest(time).to_numpy()]
        yield "recent popularity", baselines.popularity(np.bincount(recent, minlength=len(counts)))
    yield "transitions", baselines.transitions(training, len(counts), asked)


def _latest(time: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_date(time.type):
        time = time.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(time.type):
        return pc.greater(time, pc.subtract(pc.max(time), RECENT))
    return pc.greater_equal(time, times.nth(time.combine_chunks(), int(len(time) * (1 - RECENT_SHARE))))
