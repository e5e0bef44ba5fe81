"""Test and time the GPU path, with no need of Ray, DeepSpeed, FAISS or Numba.

    python -m benchmarks.gpu RUN

RUN is a run folder from any machine; only its data, split, partition and starting vectors are read.
"""

import argparse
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
from benchmarks.timing import ROOT, matmul_flops, seconds_of
from distgrow.catalog import kernels
from distgrow.catalog.team import Team
from distgrow.catalog.tree import Tree
from distgrow.config import Settings
from distgrow.data.batches import Batches
from distgrow.data.split import cases
from distgrow.evaluation import metrics
from distgrow.model.network import Network
from distgrow.recommendation.ranking import Ranker
from distgrow.run.checkpoint import State
from distgrow.run.folder import Run
from distgrow.training import defaults
from distgrow.training.pace import Pace
from distgrow.training.step import Stepper, precision_of

BACKENDS = ("torch", "triton")


def roofline_shares(run: Run, team: Team, targets: int) -> dict[str, float]:
    """The least time that the card's measured rates allow for score and gradient, over the time taken."""
    device, tree, precision = team.device, run.tree, precision_of("auto", team.device)
    flops, block = matmul_flops(device, precision, 4096), torch.empty(1 << 27, device=device)
    bandwidth = 2 * block.nbytes / seconds_of(block.clone, 0)
    table = Network(run.settings, tree, team).table
    groups = tree.group[
        tree.paths(Batches(run.split.training(run.data), 1, targets, 0).batch(0).target)[1]
    ].ravel()
    request = kernels.Request(
        torch.randn(len(groups), table.dim, device=device).to(precision), np.full(len(groups), -1)
    )
    blocks, scale = table.blocks(groups), torch.ones(len(groups), device=device)
    moved = 4 * table.dim * (3 * blocks.size.sum() + 2 * len(groups))
    least = max(6 * table.dim * (blocks.size * blocks.count).sum() / flops, moved / bandwidth)

    def both_ways(backend: kernels.Kernels) -> None:
        backend.gradient(table.shard, request, blocks, backend.score(table.shard, request, blocks)[0], scale)

    return {name: least / seconds_of(lambda name=name: both_ways(kernels.load(name)), 0) for name in BACKENDS}


def against_dense(items: int, team: Team) -> dict[str, float]:
    """Targets a second at rank r, over those of a softmax over the whole catalog with the same encoder."""
    training = catalogs.generated(items, items // 5)
    settings = defaults.resolve(Settings(), training, items, None)
    # The generator's aisles are runs of item numbers, so cutting the range partitions it without FAISS.
    leaves = np.arange(items) * settings.fading.rank // items
    labels = np.stack([leaves // round(settings.fading.rank**0.5), leaves], 1)
    counts = np.bincount(training.item, minlength=items)

    def rate(labels: np.ndarray, name: str) -> float:
        chosen = settings.updated({"train.kernels": name})
        tree = Tree.of(labels, counts, False)
        vectors = torch.zeros(len(tree.item) + tree.tops, 1)
        _, step, targets = catalogs.stepping(chosen, tree, vectors, training, team)
        return targets / seconds_of(step, 0)

    dense = rate(np.zeros((items, 1), np.int64), "torch")
    return {name: rate(labels, name) / dense for name in BACKENDS}


def race(run: Run, team: Team, epochs: float, points: int) -> dict[str, list[tuple[float, float]]]:
    """Seconds of training and validation NDCG@10, for the sampled-softmax baseline and for each backend."""
    training, (histories, targets) = run.split.training(run.data), cases(run.data, run.split.valid[:4000])
    batches = Batches(training, run.settings.model.history, run.settings.train.batch, 0)
    steps = max(points, int(epochs * batches.steps_per_epoch))

    def curve(step: Callable[[int], Any], ranks: Callable[[], np.ndarray]) -> list[tuple[float, float]]:
        found, clock = [], 0.0
        for stretch in np.array_split(np.arange(steps), points):
            began = time.perf_counter()
            for number in stretch.tolist():
                step(number)
            torch.zeros(1, device=team.device).item()  # waits for the device
            clock += time.perf_counter() - began
            found.append((clock, metrics.means(ranks())["ndcg@10"]))
        return found

    def ours(name: str) -> list[tuple[float, float]]:
        network = Network(run.settings.updated({"train.kernels": name}), run.tree, team)
        with run.starting_vectors() as vectors:
            network.initialise(vectors)
        stepper = Stepper(network, deepspeed=False)
        return curve(
            lambda n: stepper.step(batches.batch(n), Pace(State(step=n, planned=steps), patience=0).rate()),
            lambda: metrics.model_ranks(Ranker(network), histories, targets, drop_seen=True),
        )

    baseline = sampled.SampledSoftmax(training, len(run.data.items), sampled.DEFAULTS, team.device)
    by_place = -np.arange(metrics.MISS, dtype=float)
    peer = curve(
        lambda n: baseline.step(n / steps),
        lambda: metrics.ranks_in(baseline.top(histories, metrics.MISS), by_place, targets),
    )
    return {"baseline": peer} | {name: ours(name) for name in BACKENDS}


def measure(run: Run, team: Team, items: int, epochs: float, points: int) -> dict[str, Any]:
    curves = race(run, team, epochs, points)
    seconds, best = max(curves["baseline"], key=lambda point: point[1])
    return {
        "share_of_roofline": roofline_shares(run, team, run.settings.train.batch),
        "times_dense_scoring": against_dense(items, team),
        "times_sooner_than_baseline": {
            name: next((seconds / clock for clock, ndcg in curves[name] if ndcg >= best), None)
            for name in BACKENDS
        },
        "curves": curves,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("--epochs", type=float, default=3)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA device.")
    tests = ["tests/catalog/test_kernels.py", "tests/model/test_network.py"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *tests], cwd=ROOT, check=True)
    figures = measure(Run(args.run), Team(torch.device("cuda", 0)), 1_000_000, args.epochs, points=12)
    print(json.dumps({"device": torch.cuda.get_device_name(), **figures}, indent=1))


if __name__ == "__main__":
    main()
