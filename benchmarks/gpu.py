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
from distgrow.data.visits import Questions, questions_of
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

TESTS = ["tests/embedding", "tests/model", "tests/rescoring"]
SEARCH = [
    {"negatives": negatives, "batch": batch, "dim": dim}
    for (negatives, batch), dim in itertools.product([(2048, 4096), (4096, 8192), (8192, 16384)], (64, 128))
]
MULTIPLES = (2, 3)  # of distgrow's time, that the baseline's best settings get for longer runs
WARM_UP = 6  # steps, in which kernels are compiled and graphs recorded


def targets_per_second(items: int, comm: Communicator, backends: tuple[str, ...]) -> dict[str, float]:
    """At rank r with each backend, and under a softmax over the whole catalog with the same encoder."""
    histories = catalogs.generated(items, items // 5)
    settings = defaults.resolve(Settings(), histories, items, None)
    counts = np.bincount(histories.item, minlength=items)

    def rate(labels: np.ndarray, backend: str, steps: int) -> float:
        tree = Tree.of(labels, counts, False)
        vectors = torch.zeros(len(tree.item) + tree.tops, 1)
        chosen = settings.updated({"train.kernels": backend})
        training = catalogs.start_training(chosen, tree, vectors, histories, comm)
        seconds = seconds_of(lambda: [training.step() for _ in range(steps)], 0)
        return steps * training.targets_per_step / seconds

    rates = {"dense": rate(np.zeros((items, 1), np.int64), "torch", 1)}
    # The generator's aisles are runs of item numbers, so cutting the range partitions it without FAISS.
    leaves = np.arange(items) * settings.fading.rank // items
    labels = np.stack([leaves // round(settings.fading.rank**0.5), leaves], 1)
    for backend in backends:
        rates[backend] = rate(labels, backend, 10)
    return rates


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _timed(step: Callable[[int], object], steps: int, device: torch.device) -> float:
    """The time of a whole run, at the rate of its steps after the warm-up."""
    for number in range(WARM_UP):
        step(number)
    _wait_for(device)
    began = time.perf_counter()
    for number in range(WARM_UP, steps):
        step(number)
    _wait_for(device)
    return (time.perf_counter() - began) * steps / (steps - WARM_UP)


def _validation_questions(run: Run) -> Questions:
    return questions_of(run.data, run.split.valid[:10_000])


def _distgrow_run(run: Run, comm: Communicator) -> dict[str, Any]:
    batches = run.batches()
    planned = planned_steps(run.settings.train, batches.steps_per_epoch)
    network = RetrievalModel(run.settings, run.tree, comm)
    network.initialise(run.starting_vectors)
    train_step = TrainStep(network, deepspeed=False)

    def step(number: int) -> None:
        rate = Schedule(State(step=number, planned=planned), 0).rate()
        train_step.step(batches.batch(number), rate)

    seconds = _timed(step, planned, comm.device)
    questions = _validation_questions(run)
    metrics.model_hits(TopK(network), questions[:100], True)  # compiles
    began = time.perf_counter()
    ndcg = metrics.means(metrics.model_hits(TopK(network), questions, True))["ndcg@10"]
    users_per_second = len(questions) / (time.perf_counter() - began)
    return {"seconds": seconds, "ndcg": ndcg, "users_per_second": users_per_second, "steps": planned}


def _baseline_run(run: Run, device: torch.device, changes: dict[str, Any], budget: float) -> dict[str, Any]:
    """With as many steps as fit in `budget` seconds."""
    settings = sampled.DEFAULTS | {"layers": run.settings.model.layers} | changes
    model = sampled.SampledSoftmax(run.split.training(run.data), len(run.data.items), settings, device)
    # Steps at the very end of training have a learning rate of zero, so these move no weight.
    seconds_per_step = _timed(lambda _: model.step(1.0), 50, device) / 50
    model.steps = 0
    model.accumulator.zero_()
    steps = max(2 * WARM_UP, round(budget / seconds_per_step))
    seconds = _timed(lambda number: model.step(number / steps), steps, device)

    questions = _validation_questions(run)
    items = model.top(questions.histories, metrics.LIST_LENGTH)
    scores = np.broadcast_to(-np.arange(items.shape[1], dtype=np.float64), items.shape)
    hits = metrics.hits_in(items, scores, questions.answers)
    return {"changes": changes, "steps": steps, "seconds": seconds, "ndcg": metrics.means(hits)["ndcg@10"]}


def race(run: Run, comm: Communicator, search: list[dict[str, Any]]) -> dict[str, Any]:
    """Whole runs, each with its own learning-rate schedule: their seconds and validation NDCG@10."""
    ours = _distgrow_run(run, comm)
    trials = [_baseline_run(run, comm.device, changes, ours["seconds"]) for changes in search]
    best = max(trials, key=lambda trial: trial["ndcg"])
    longer = [_baseline_run(run, comm.device, best["changes"], ours["seconds"] * n) for n in MULTIPLES]
    return {"distgrow": ours, "trials": trials, "baseline": [best, *longer]}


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
    text = json.dumps(figures, indent=1)
    if args.out:
        args.out.write_text(text + "\n")
    else:
        print(text)


if __name__ == "__main__":
    main()
