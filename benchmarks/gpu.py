"""Test and time the GPU path, with no need of Ray, DeepSpeed or FAISS.

    python -m benchmarks.gpu RUN

RUN is a run folder from any machine; only its data, split, partition and starting vectors are read.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import catalogs, sampled
from benchmarks.roofline import kernel_shares
from benchmarks.timing import ROOT, seconds_of
from distgrow.config import Settings
from distgrow.data.split import cases
from distgrow.distributed.communicator import Communicator
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.retrieval import defaults
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK
from distgrow.training.checkpoint import State
from distgrow.training.schedule import Schedule, planned_steps
from distgrow.training.step import TrainStep

TESTS = ["tests/catalog/test_kernels.py", "tests/catalog/test_triton.py", "tests/model", "tests/memory"]
SEARCH = [
    {"negatives": negatives, "batch": batch, "dim": dim}
    for (negatives, batch), dim in itertools.product([(2048, 4096), (4096, 8192), (8192, 16384)], (64, 128))
]
MULTIPLES = (1, 2, 3)  # of distgrow's time, that the baseline's whole runs get
WARM_UP = 6  # steps, in which kernels are compiled and graphs recorded


def targets_per_second(items: int, comm: Communicator, backends: tuple[str, ...]) -> dict[str, float]:
    """At rank r with each backend, and under a softmax over the whole catalog with the same encoder."""
    training = catalogs.generated(items, items // 5)
    settings = defaults.resolve(Settings(), training, items, None)
    # The generator's aisles are runs of item numbers, so cutting the range partitions it without FAISS.
    leaves = np.arange(items) * settings.fading.rank // items
    labels = np.stack([leaves // round(settings.fading.rank**0.5), leaves], 1)
    counts = np.bincount(training.item, minlength=items)

    def rate(labels: np.ndarray, name: str, steps: int) -> float:
        tree = Tree.of(labels, counts, False)
        vectors = torch.zeros(len(tree.item) + tree.tops, 1)
        chosen = settings.updated({"train.kernels": name})
        _, step, targets = catalogs.stepping(chosen, tree, vectors, training, comm)
        return steps * targets / seconds_of(lambda: [step() for _ in range(steps)], 0)

    dense = rate(np.zeros((items, 1), np.int64), "torch", 1)
    return {"dense": dense} | {name: rate(labels, name, 10) for name in backends}


def _timed(step: Callable[[int], Any], steps: int, comm: Communicator) -> float:
    """The time of a whole run, at the rate of its steps after the warm-up."""
    for number in range(steps):
        if number == WARM_UP:
            torch.zeros(1, device=comm.device).item()  # waits for the device
            began = time.perf_counter()
        step(number)
    torch.zeros(1, device=comm.device).item()
    return (time.perf_counter() - began) * steps / (steps - WARM_UP)


def race(run: Run, comm: Communicator, search: list[dict[str, Any]]) -> dict[str, Any]:
    """Whole runs, each with its own learning-rate schedule: their seconds and validation NDCG@10."""
    training, batches = run.split.training(run.data), run.batches()
    histories, targets = cases(run.data, run.split.valid[:10_000])
    network, planned = (
        RetrievalModel(run.settings, run.tree, comm),
        planned_steps(run.settings.train, batches.steps_per_epoch),
    )
    network.initialise(run.starting_vectors)
    train_step = TrainStep(network, deepspeed=False)
    seconds = _timed(
        lambda n: train_step.step(batches.batch(n), Schedule(State(step=n, planned=planned), 0).rate()),
        planned,
        comm,
    )
    metrics.model_ranks(TopK(network), histories[:100], targets[:100], True)  # compiles
    began = time.perf_counter()
    ndcg = metrics.means(metrics.model_ranks(TopK(network), histories, targets, True))["ndcg@10"]
    ours = {
        "seconds": seconds,
        "ndcg": ndcg,
        "users_per_second": len(targets) / (time.perf_counter() - began),
    }

    def baseline(changes: dict[str, Any], budget: float) -> dict[str, Any]:
        settings = sampled.DEFAULTS | {"layers": run.settings.model.layers} | changes
        model = sampled.SampledSoftmax(training, len(run.data.items), settings, comm.device)
        steps = max(2 * WARM_UP, round(budget * 50 / _timed(lambda _: model.step(1.0), 50, comm)))
        model.steps = 0
        model.accumulator.zero_()  # those trial steps had a learning rate of zero
        spent = _timed(lambda n: model.step(n / steps), steps, comm)
        ranks = metrics.ranks_in(model.top(histories, metrics.MISS), -np.arange(float(metrics.MISS)), targets)
        return {"changes": changes, "steps": steps, "seconds": spent, "ndcg": metrics.means(ranks)["ndcg@10"]}

    trials = [baseline(changes, seconds) for changes in search]
    best = max(trials, key=lambda trial: trial["ndcg"])
    runs = [best, *(baseline(best["changes"], seconds * multiple) for multiple in MULTIPLES[1:])]
    return {"distgrow": ours | {"steps": planned}, "trials": trials, "baseline": runs}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, help="the suite's report reads WORK/results/gpu.json")
    args = parser.parse_args()
    run = Run(args.run)
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device.")
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *TESTS], cwd=ROOT, check=True)
    comm = Communicator(torch.device("cuda", 0))
    figures = {
        "device": torch.cuda.get_device_name(),
        "kernels": kernel_shares(run, comm),
        "targets_per_second": targets_per_second(1_000_000, comm, ("torch", "triton")),
        "race": race(run, comm, SEARCH),
    }
    print(json.dumps(figures, indent=1), file=args.out and args.out.open("w"), flush=True)


if __name__ == "__main__":
    main()
