"""Run every benchmark, one at a time, and write the tables and plots in docs/.

Results that the work folder already holds are kept, so the same command continues a suite that was stopped.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import catalogs, machine, report, runs, serving
from benchmarks.peers import search
from benchmarks.peers.search import peer_python
from benchmarks.suite import Job, run_suite
from benchmarks.tasks import make_task
from benchmarks.timing import ROOT
from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import Run


def flops(path: Path) -> dict[str, float]:
    run = Run(path)
    return {
        "per_target": catalogs.useful_flops(
            load_network(run, Communicator())[0], run.split.training(run.data)
        )
    }


def jobs(data: Path, work: Path) -> Iterator[Job]:
    results, folders = work / "results", work / "runs"

    def on(task: str, measure: Callable[..., Any], folder: str, *options: str) -> Any:
        return measure(make_task(task, data, work), folders / folder, *options)

    def contestant(peer: str, task: str, long_run: bool = True) -> Any:
        for name in {task, search.TUNED_ON.get(task, task)}:
            make_task(name, data, work)
        return search.search_and_run(peer, work / task, peer_python(peer, work), results, long_run=long_run)

    def reference() -> Any:
        out, settings = results / "brunch" / "rectools-128.json", {"negatives": 128}
        task, options = make_task("brunch", data, work), ("--seconds", "60", "--after-setup", "--recommend")
        return search.run_once(
            "rectools_models", task, peer_python("rectools", work), out, settings, *options
        )

    def wide_baseline() -> Any:
        """Short trials favour a narrow model, so the baseline also gets a long run at distgrow's width."""
        budget, out = search.BASELINE_BUDGETS["brunch"], results / "brunch" / "baseline-wide.json"
        settings = contestant("baseline", "brunch")["settings"] | {"dim": 128}
        options = "--seconds", str(budget.run), "--every", str(budget.every)
        return search.run_once(
            "baseline", work / "brunch", peer_python("baseline", work), out, settings, *options
        )

    def best_on_brunch() -> Any:
        """Half an hour goes to the installed peer that did best in its short trials."""
        for peer in search.MODULES:
            contestant(peer, "brunch", long_run=False)
        trials = [
            path for peer in search.MODULES for path in (results / "brunch").glob(f"{peer}-trial*.json")
        ]
        winner = max(trials, key=lambda path: json.loads(path.read_text())["curve"][-1]["valid_ndcg"])
        contestant(winner.name.split("-")[0], "brunch")
        return {"peer": winner.name.split("-")[0]}

    one_epoch = (
        "--set",
        "train.epochs=1",
        "--set",
        "model.layers=2",
        "--set",
        "model.dim=64",
    )  # RecTools' size
    yield "machine", machine.measure
    yield "brunch/rectools-128", reference
    yield "brunch/best-peer", best_on_brunch
    for task, peers in report.CONTESTS.items():
        for peer in peers:
            yield f"{task}/{peer}", partial(contestant, peer, task)
        yield f"{task}/distgrow", partial(on, task, runs.contest, task)
    yield "brunch/baseline-wide", wide_baseline
    yield "beauty/distgrow-python", partial(on, "beauty", runs.contest_from_python, "beauty-python")
    yield "beauty/distgrow-job", partial(on, "beauty", runs.contest_as_job, "beauty-job")
    yield "beauty/two-workers", partial(on, "beauty", runs.leave_one_out, "beauty-two")
    yield (
        "brunch/two-workers",
        partial(on, "brunch", runs.leave_one_out, "brunch-two", *one_epoch),
    )
    yield "brunch/scaling", partial(runs.scaling, folders / "brunch", folders)
    yield "brunch/serving", partial(serving.measure, folders / "brunch")
    yield "brunch/flops", partial(flops, folders / "brunch")
    for items in report.CATALOGS:
        yield f"catalogs/consistent-{items}", partial(catalogs.cost, items, {})
    for name, changes in report.AT_HALF_A_MILLION.items():
        ranked = 16 if "fading.rank" in changes else 4096
        yield f"catalogs/{name}", partial(catalogs.cost, 500_000, changes, ranked)
    yield "catalogs/dense", partial(catalogs.dense_cost, 500_000, torch.device("cpu"))


if __name__ == "__main__":
    run_suite("benchmarks", __doc__, "results", jobs, partial(report.write, docs=ROOT / "docs"))
