"""The jobs of the main suite: races against other models, whole runs, and costs by the catalog's size."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import catalogs, machine, runs, serving
from benchmarks.pages import Results
from benchmarks.peers import search
from benchmarks.suite import Job
from benchmarks.tasks import make_task
from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import Run

RESULTS = "results"  # in the work folder
# The rivals on each task. Brunch also gets the best installed peer, and a wider baseline.
CONTESTS = {
    "brunch": ("baseline",),
    "beauty": ("rectools", "baseline"),
    "ml-1m": ("rectools", "baseline"),
    "toys": ("rectools", "baseline"),
}
SMALL_MODEL = ("--set=train.epochs=1", "--set=model.layers=2", "--set=model.dim=64")  # the size of RecTools'
CATALOG_SIZES = (10_000, 100_000, 1_000_000, 10_000_000)
HALF_A_MILLION = 500_000
_AS_THE_DENSE_STAND_IN = {"model.head": "ratio", "fading.kind": "hybrid", "fading.ranking": "chain"}
_ONE_CLUSTER = {"fading.rank": 1, "train.batch": 1000}
MODELS_AT_HALF_A_MILLION = {
    "consistent, rank r": {},
    "consistent, rank 1": _ONE_CLUSTER,
    "ratio, rank r": _AS_THE_DENSE_STAND_IN,
    "ratio, rank 1": _AS_THE_DENSE_STAND_IN | _ONE_CLUSTER,
}


def run_rival(peer: str, task: str, data: Path, work: Path, long_run: bool = True) -> Results | None:
    make_task(search.TUNED_ON.get(task, task), data, work)
    folder = make_task(task, data, work)
    return search.search_and_run(
        peer, folder, search.peer_python(peer, work), work / RESULTS, long_run=long_run
    )


def rectools_speed(data: Path, work: Path) -> Results:
    """A minute of SASRec with 128 negatives on Brunch, for its rates of training and of recommending."""
    task = make_task("brunch", data, work)
    python = search.peer_python("rectools", work)
    out = work / RESULTS / "brunch" / "rectools-128.json"
    options = ["--seconds", "60", "--after-setup", "--recommend"]
    return search.run_once("rectools_models", task, python, out, {"negatives": 128}, *options)


def wide_baseline(data: Path, work: Path) -> Results:
    """Short trials favour a narrow model, so the baseline also gets a long run at distgrow's width."""
    settings = run_rival("baseline", "brunch", data, work)["settings"] | {"dim": 128}
    python = search.peer_python("baseline", work)
    out = work / RESULTS / "brunch" / "baseline-wide.json"
    budget = search.BASELINE_BUDGETS["brunch"]
    options = ["--seconds", str(budget.run), "--every", str(budget.every)]
    return search.run_once("baseline", work / "brunch", python, out, settings, *options)


def best_peer_on_brunch(data: Path, work: Path) -> Results:
    """Half an hour goes to the installed peer that did best in its short trials."""
    scores = {}
    for peer in search.MODULES:
        run_rival(peer, "brunch", data, work, long_run=False)
        paths = (work / RESULTS / "brunch").glob(f"{peer}-trial*.json")
        trials = [json.loads(path.read_text()) for path in paths]
        scores[peer] = max(trial["curve"][-1]["valid_ndcg"] for trial in trials)
    winner = max(scores, key=scores.get)
    run_rival(winner, "brunch", data, work)
    return {"peer": winner}


def flops(path: Path) -> Results:
    run = Run(path)
    network, _ = load_network(run, Communicator())
    return {"per_target": catalogs.useful_flops(network, run.split.training(run.data))}


def jobs(data: Path, work: Path) -> Iterator[Job]:
    run_folders = work / "runs"

    def train(measure: Callable[..., Results], task: str, folder: str, *options: str) -> Results:
        return measure(make_task(task, data, work), run_folders / folder, *options)

    yield "machine", machine.measure
    yield "brunch/rectools-128", partial(rectools_speed, data, work)
    yield "brunch/best-peer", partial(best_peer_on_brunch, data, work)
    for task, peers in CONTESTS.items():
        for peer in peers:
            yield f"{task}/{peer}", partial(run_rival, peer, task, data, work)
        yield f"{task}/distgrow", partial(train, runs.contest, task, task)
    yield "brunch/baseline-wide", partial(wide_baseline, data, work)

    yield "beauty/distgrow-python", partial(train, runs.contest_from_python, "beauty", "beauty-python")
    yield "beauty/distgrow-job", partial(train, runs.contest_as_job, "beauty", "beauty-job")
    yield "beauty/two-workers", partial(train, runs.on_two_workers, "beauty", "beauty-two")
    yield "brunch/two-workers", partial(train, runs.on_two_workers, "brunch", "brunch-two", *SMALL_MODEL)
    yield "brunch/scaling", partial(runs.scaling, run_folders / "brunch", run_folders)
    yield "brunch/serving", partial(serving.measure, run_folders / "brunch")
    yield "brunch/flops", partial(flops, run_folders / "brunch")

    for items in CATALOG_SIZES:
        yield f"catalogs/consistent-{items}", partial(catalogs.cost, items, {})
    for name, changes in MODELS_AT_HALF_A_MILLION.items():
        ranked_users = 16 if "fading.rank" in changes else 4096  # with one cluster, ranking is slow
        yield f"catalogs/{name}", partial(catalogs.cost, HALF_A_MILLION, changes, ranked_users)
    yield "catalogs/dense", partial(catalogs.dense_cost, HALF_A_MILLION, torch.device("cpu"))
