"""Train and test one model of the accuracy suite."""

import shutil
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.accuracy.jobs import PEERS, RANKING_CHANGES, RANKINGS, TrainingJob, training_jobs
from benchmarks.peers.search import peer_python, run_once
from benchmarks.runs import fresh
from benchmarks.suite import is_due, save_result
from benchmarks.tasks import make_task, make_week_task
from benchmarks.timing import ROOT
from distgrow import api
from distgrow.data.visits import questions_of
from distgrow.distributed.communicator import Communicator
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK
from distgrow.training import checkpoint

RESULTS = "accuracy"  # in the work folder
ABLATED_USERS = 8000


def rankings(run: Run, device: torch.device, with_changes: bool) -> dict[str, float]:
    """Validation NDCG@10 of one trained model, under settings that only affect ranking."""
    events = np.random.default_rng(0).permutation(run.split.valid)[:ABLATED_USERS]
    questions = questions_of(run.data, events)

    def ndcg(**fading: object) -> float:
        network = RetrievalModel(run.settings.updated({"fading": fading}), run.tree, Communicator(device))
        checkpoint.load(run, checkpoint.delivered_steps(run), network)
        hits = metrics.model_hits(TopK(network), questions, True)
        return metrics.means(hits)["ndcg@10"]

    scores = {}
    for ranking in RANKINGS:
        scores[ranking] = ndcg(ranking=ranking)
        if with_changes:
            for name, changes in RANKING_CHANGES.items():
                scores[f"{ranking}, {name}"] = ndcg(ranking=ranking, **changes)
    return scores


def _inputs(job: TrainingJob, data: Path, work: Path) -> tuple[Path, dict[str, Path]]:
    """The log, and the other files as keywords of `train`."""
    files = {}
    if job.preset:
        files["config"] = ROOT / "jobs" / f"{job.preset}.yaml"
    if "data.split_at" in job.settings:
        return make_task(job.data, data, work) / "events.parquet", files
    if job.settings["data.split"] != "given":
        return make_task(job.data, data, work) / "sequences.parquet", files
    folder = data / "paper-split" / job.data
    files["valid"] = folder / "valid.parquet"
    files["test"] = folder / "test.parquet"
    return folder / "train.parquet", files


def measure(name: str, data: Path, work: Path) -> None:
    job = training_jobs()[name]
    out = fresh(work / "accuracy-runs" / name)
    log, files = _inputs(job, data, work)
    began = time.perf_counter()
    api.train(log, out, job.settings, workers=1, **files)
    seconds = time.perf_counter() - began

    run = Run(out)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    result = {"device": device.type, "seconds": seconds, "validation": checkpoint.read_state(run).best}
    if name.startswith("ablation/"):
        result["rankings"] = rankings(run, device, with_changes=name == "ablation/hybrid")
    else:
        result["memory"] = run.rescorer_report()
        result["test"] = api.evaluate(out, workers=1)
    save_result(name, work / RESULTS, result)
    shutil.rmtree(out)


def measure_peer(name: str, data: Path, work: Path) -> None:
    folder = work / RESULTS / "peers"
    if not is_due(name, folder, only=None):
        return
    job = PEERS[name]
    task = make_week_task(data, work) if name.startswith("brunch") else make_task("ml-1m", data, work)
    python = peer_python("rectools", work)
    options = ["--seconds", str(job.seconds), "--after-setup"]
    run_once("rectools_models", task, python, folder / f"{name}.json", job.settings, *options)
