"""What a trial's workers do beyond training: choose among the settings that only affect ranking."""

from functools import partial
from typing import Any

from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import Run
from distgrow.retrieval.task import RetrievalValidator
from distgrow.retrieval.tasks import task_of
from distgrow.training import loop
from distgrow.training.context import WorkerContext
from distgrow.tuning.sweep import RUNGS


def train(
    run: Run, comm: Communicator, context: WorkerContext, rankings: list[dict[str, Any]], pruning: bool
) -> dict[str, Any]:
    """The state reached; once finished, with the whole model's `score` and the chosen `ranking`."""
    found: dict[str, Any] = {"ranking": {}}
    choosing = rankings and run.settings.model.head == "ratio"
    task = task_of(run)
    trained = (lambda: found.update(_choose(run, comm, rankings))) if choosing else None
    state = loop.train(run, comm, task, context, trained, RUNGS if pruning else ())
    if state["finished"]:
        best = state["best"] | ({"ndcg@10": found["score"]} if choosing else {})
        found["score"] = comm.run_on_rank0(lambda: task.score(best))
    return state | found


def _choose(run: Run, comm: Communicator, rankings: list[dict[str, Any]]) -> dict[str, Any]:
    network, scores = load_network(run, comm)[0], []
    validation = RetrievalValidator(run, network)
    assert network.ratio is not None
    for ranking in rankings:
        network.ratio.settings = run.settings.updated(ranking).fading
        scores.append(validation()["ndcg@10"])
    best = rankings[comm.run_on_rank0(lambda: scores.index(max(scores)))]
    run.settings = run.settings.updated(best)
    comm.run_on_rank0(partial(run.record, run.settings, run.fingerprint, run.kind))
    return {"ranking": best, "score": max(scores)}
