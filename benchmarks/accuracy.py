"""Train and test on the public data sets, and write the tables in docs/accuracy.md and docs/paper.md.

The peers need a GPU, and the other jobs use one where there is one.
Results that the work folder already holds are kept.
"""

import argparse
import json
import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.peers.search import peer_python, run_once
from benchmarks.tasks import WEEK_BEFORE_THE_END, make_task, make_week_task
from benchmarks.timing import ROOT
from distgrow import api
from distgrow.data.split import cases
from distgrow.distributed.communicator import Communicator
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK
from distgrow.training import checkpoint

AMAZON, SEEDS, VARIANTS = ("beauty", "toys", "sports"), (0, 1, 2), ("hybrid", "adaptive")
LEAVE_ONE_OUT = {"data.split": "leave-one-out"}
FULL_SOFTMAX = LEAVE_ONE_OUT | {"fading.rank": 1, "model.memory": False}
PAPERS_SPLIT = {"data.split": "given", "data.keep_seen": True, "model.history": 10}
RATIO = FULL_SOFTMAX | {
    "model.head": "ratio",
    "fading.kind": "hybrid",
    "model.history": 10,
    "train.table_lr": 0.15,
    "train.table_decay": 0.4,
}
ABLATIONS: dict[str, dict[str, Any]] = {
    **{kind: {"fading.kind": kind} for kind in ("hybrid", "pointwise", "pairwise", "adaptive")},
    **{
        f"{kind}, no offset": {"fading.kind": kind, "fading.offset": False}
        for kind in ("hybrid", "pointwise")
    },
    "no non-preference user": {"fading.non_preference": 0},
    **{f"rank {rank}": {"fading.rank": rank} for rank in (16, 64, 256)},
    "rank 64, random partition": {"fading.rank": 64, "fading.partition": "random"},
    "rank 64, plain draws": {"fading.rank": 64, "fading.draws": "plain"},
    "rank 64, curriculum": {"fading.rank": 64, "fading.curriculum": 500},
    "rank 64, pointwise": {"fading.rank": 64, "fading.kind": "pointwise"},
}
GUIDANCES, CHAIN_STEPS = (0, 1, 2, 5, 10), (1, 2, 5, 10, 20, 50)
ABLATED_USERS = 8000
_RECTOOLS = {"dim": 128, "windows": True, "decay": True, "fused_adam": True, "bf16": True, "device": "cuda"}
_MOVIES = _RECTOOLS | {"history": 200, "loss": "softmax"}
PEERS = {  # seconds of training on a GPU, and settings
    "ml-1m-esasrec": (125, _MOVIES | {"model": "esasrec", "lr": 3e-3}),
    "ml-1m-hstu": (125, _MOVIES | {"model": "hstu", "lr": 4e-3, "dropout": 0.1}),
    "brunch-week-esasrec": (
        50,
        _RECTOOLS | {"model": "esasrec", "lr": 4e-3, "dropout": 0.0, "batch_size": 512},
    ),
}


@dataclass(frozen=True)
class Job:
    data: str
    settings: dict[str, Any] = field(default_factory=dict)
    preset: str | None = None  # in jobs/


def jobs() -> dict[str, Job]:
    found = {"leave-one-out/brunch-0": Job("brunch", LEAVE_ONE_OUT)}
    found["accurate/brunch-0"] = Job("brunch", LEAVE_ONE_OUT, "accurate")
    found["time/brunch-0"] = Job("brunch", {"data.split_at": WEEK_BEFORE_THE_END})
    found["leave-one-out/ml-1m-0"] = Job("ml-1m", LEAVE_ONE_OUT)
    found["full-softmax/beauty-0"] = Job("beauty", FULL_SOFTMAX)
    short = {"train.epochs": 4, "model.memory": False}
    found["full-softmax/ml-1m-short"] = Job("ml-1m", FULL_SOFTMAX | short)
    found["rank-r/ml-1m-short"] = Job("ml-1m", LEAVE_ONE_OUT | short)
    for seed in SEEDS:
        for data in AMAZON:
            found[f"leave-one-out/{data}-{seed}"] = Job(data, LEAVE_ONE_OUT | {"seed": seed})
            found[f"papers-split/{data}-{seed}"] = Job(data, PAPERS_SPLIT | {"seed": seed})
    for variant in VARIANTS:
        found |= {
            f"{variant}/{data}-0": Job(data, {"data.split": "given"}, f"paper/{variant}-{data}")
            for data in AMAZON
        }
    return found | {f"ablation/{name}": Job("beauty", RATIO | changes) for name, changes in ABLATIONS.items()}


def ablated(run: Run, device: torch.device, sweep: bool) -> dict[str, float]:
    """Validation NDCG@10 under settings that only affect ranking."""
    places = np.random.default_rng(0).permutation(run.split.valid)[:ABLATED_USERS]
    histories, targets = cases(run.data, places)

    def ndcg(**changes: Any) -> float:
        network = RetrievalModel(run.settings.updated({"fading": changes}), run.tree, Communicator(device))
        checkpoint.load(run, checkpoint.delivered_steps(run), network)
        return metrics.means(metrics.model_ranks(TopK(network), histories, targets, True))["ndcg@10"]

    found = {}
    for ranking in ("chain", "expected"):
        found[ranking] = ndcg(ranking=ranking)
        if sweep:
            found |= {f"{ranking}, w = {w}": ndcg(ranking=ranking, guidance=w) for w in GUIDANCES}
            found |= {f"{ranking}, {n} steps": ndcg(ranking=ranking, steps=n) for n in CHAIN_STEPS}
    return found


def measure(name: str, data: Path, work: Path) -> None:
    job, out = jobs()[name], work / "accuracy-runs" / name
    shutil.rmtree(out, ignore_errors=True)
    if job.settings.get("data.split") == "given":
        log, valid, test = (
            data / "paper-split" / job.data / f"{p}.parquet" for p in ("train", "valid", "test")
        )
    else:
        log, valid, test = make_task(job.data, data, work) / "events.parquet", None, None
    config, began = job.preset and ROOT / "jobs" / f"{job.preset}.yaml", time.perf_counter()
    state = api.fit(log, out, job.settings, config=config, workers=1, valid=valid, test=test)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    result = {"device": device.type, "seconds": time.perf_counter() - began, "validation": state["best"]}
    if name.startswith("ablation/"):
        result["rankings"] = ablated(Run(out), device, sweep=name == "ablation/hybrid")
    else:
        result |= {"memory": Run(out).rescorer_report(), "test": api.evaluate(out, workers=1)}
    path = work / "accuracy" / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=1))
    shutil.rmtree(out)


def measure_peer(name: str, data: Path, work: Path) -> None:
    seconds, settings = PEERS[name]
    if not (out := work / "accuracy" / "peers" / f"{name}.json").exists():
        task = make_week_task(data, work) if name.startswith("brunch") else make_task("ml-1m", data, work)
        options = "--seconds", str(seconds), "--after-setup"
        run_once("rectools_models", task, peer_python("rectools", work), out, settings, *options)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of data sets that docs/benchmarks.md describes")
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"))
    parser.add_argument("--only", nargs="+", metavar="GLOB", help="run just these jobs, and write no tables")
    parser.add_argument("--parallel", type=int, default=1, metavar="N", help="jobs at a time")
    args = parser.parse_args()
    results = args.work / "accuracy"
    names = [name for name in jobs() if not (results / f"{name}.json").exists()]
    names = [name for name in names if any(map(Path(name).match, args.only or ["*"]))]
    for data in {jobs()[name].data for name in names}:  # before jobs could race to write it
        make_task(data, args.data, args.work)
    threads = max(1, torch.get_num_threads() // args.parallel)
    with ProcessPoolExecutor(
        args.parallel, multiprocessing.get_context("spawn"), torch.set_num_threads, (threads,)
    ) as pool:
        for done in [pool.submit(measure, name, args.data, args.work) for name in names]:
            done.result()
    if not args.only:
        from benchmarks import accuracy_report

        for name in PEERS:
            measure_peer(name, args.data, args.work)
        accuracy_report.write(results, ROOT / "docs")


if __name__ == "__main__":
    main()
