"""Recommending from a trained run: everyone at once, and one user at a time."""

import itertools
import time
from pathlib import Path

import numpy as np
import torch

import distgrow
from benchmarks.timing import command, seconds_of
from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.top_k import TopK


def measure(run: Path) -> dict[str, float]:
    model = distgrow.load(run)
    data, settings = model.run.data, model.run.settings
    users = itertools.cycle(np.random.default_rng(0).permutation(data.user_ids.to_pylist()).tolist())
    single = seconds_of(lambda: model.recommend([next(users)]))
    table, query = torch.randn(len(data.items), settings.model.dim), torch.randn(settings.model.dim)
    dense = seconds_of(lambda: (table @ query).topk(10))
    began = time.perf_counter()
    model.recommend()
    in_python = time.perf_counter() - began
    model._ranker, began = TopK(load_network(model.run, Communicator())[0]), time.perf_counter()
    model.recommend()
    alone = len(data.users) / (time.perf_counter() - began)
    whole = command("-m", "distgrow", "recommend", run, "--all", "--out", run.with_suffix(".parquet"))[
        "seconds"
    ]
    return {
        "single_seconds": single,
        "dense_pass_seconds": dense,
        "python_users_per_second": len(data.users) / in_python,
        "network_users_per_second": alone,
        "command_users_per_second": len(data.users) / whole,
    }
