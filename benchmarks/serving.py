"""Recommending from a trained run: everyone at once, and one user at a time."""

import itertools
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import command, seconds_of
from distgrow.retrieval.pipeline import Pipeline
from distgrow.retrieval.recommender import Recommender
from distgrow.retrieval.run import Run


class _WithoutRescorer(Run):
    """A run as it would be had validation rejected its rescorer."""

    def rescorer_report(self) -> dict[str, bool]:
        return {"used": False}


def _users_per_second(model: Recommender) -> float:
    began = time.perf_counter()
    model.recommend()
    return len(model.users.known) / (time.perf_counter() - began)


def measure(run: Path) -> dict[str, float]:
    model = Recommender(Pipeline(Run(run, private=True)))
    user_ids = model.users.known.to_pylist()
    users = itertools.cycle(np.random.default_rng(0).permutation(user_ids).tolist())
    single_seconds = seconds_of(lambda: model.recommend([next(users)]))

    # For comparison: the top ten of one product with the whole table.
    table = torch.randn(len(model.items.known), model.run.settings.model.dim)
    query = torch.randn(model.run.settings.model.dim)
    dense_seconds = seconds_of(lambda: (table @ query).topk(10))

    python_rate = _users_per_second(model)
    network_rate = _users_per_second(Recommender(Pipeline(_WithoutRescorer(run, private=True))))
    usage = command("-m", "distgrow", "recommend", run, "--all", "--out", run.with_suffix(".parquet"))
    return {
        "single_seconds": single_seconds,
        "dense_pass_seconds": dense_seconds,
        "python_users_per_second": python_rate,
        "network_users_per_second": network_rate,
        "command_users_per_second": len(user_ids) / usage["seconds"],
    }
