"""Score a run's test events, beside the baselines."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from distgrow.catalog.team import Team
from distgrow.config import chosen
from distgrow.data.arrays import containing
from distgrow.data.split import cases
from distgrow.evaluation import baselines, metrics
from distgrow.recommendation.ranking import Ranker
from distgrow.run.checkpoint import delivered_step
from distgrow.run.folder import Run
from distgrow.run.loading import load_network


def evaluate(run: Run, team: Team) -> dict[str, Any]:
    """Every worker calls this, and the first returns the report."""
    ranker, data, places = Ranker(load_network(run, team)), run.data, run.split.test
    keep_seen = chosen(run.settings.data.keep_seen)
    histories, targets = cases(data, places)
    ranks = metrics.model_ranks(ranker, histories, targets, not keep_seen)
    if team.rank:
        return {}
    users = containing(data.offsets, places)

    def figures(ranks: np.ndarray) -> dict[str, Any]:
        return {**metrics.means(ranks), "ci95": metrics.intervals(ranks, users)}

    def simple() -> Iterator[tuple[str, dict[str, Any]]]:
        for name, rank in (
            ("popularity", baselines.popularity_ranks),
            ("transitions", baselines.transition_ranks),
        ):
            yield (
                name,
                figures(rank(run.split.training(data), len(data.items), histories, targets, not keep_seen)),
            )

    return {
        "split": run.settings.data.split,
        "keep_seen": keep_seen,
        "step": delivered_step(run),
        "events": len(places),
        "users": len(np.unique(users)),
        "items": len(data.items),
        **figures(ranks),
        "baselines": dict(simple()),
    }
