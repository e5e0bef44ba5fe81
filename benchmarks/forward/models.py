"""The benchmark's models, and how each is measured."""

import subprocess

from benchmarks.forward import ease, tifu_knn
from benchmarks.forward.command_line import measure_distgrow
from benchmarks.forward.questions import Questions
from benchmarks.forward.rules import RULES
from benchmarks.forward.search import measure_peer, scored
from benchmarks.forward.tasks import Task
from benchmarks.peers.search import peer_python
from benchmarks.suite import save_result
from benchmarks.timing import ROOT

LOCAL_PEERS = {"tifu-knn": tifu_knn.fit_and_list, "ease": ease.fit_and_list}
RECTOOLS_PEERS = ("sasrec", "hstu")
PEERS = (*LOCAL_PEERS, *RECTOOLS_PEERS)
DISTGROW = ("distgrow", "distgrow-ids")
MODELS = (*RULES, *PEERS, *DISTGROW)


def applies(model: str, task: Task) -> bool:
    if model in ("own-frequent", "own-latest"):
        return task.repeats
    if model == "distgrow-ids":
        return task.table_leaks
    return True


def measure(model: str, questions: Questions) -> None:
    """Write the model's result into `questions.results`."""
    if model in RECTOOLS_PEERS:
        python = peer_python("rectools", questions.work)
        arguments = [model, questions.name, questions.cut, questions.data, questions.work]
        subprocess.run([python, "-m", "benchmarks.forward.rectools_models", *arguments], cwd=ROOT, check=True)
        return
    if model in RULES:
        result = scored(questions, RULES[model](questions))
    elif model in LOCAL_PEERS:
        result = measure_peer(model, LOCAL_PEERS[model], questions)
    else:
        result = measure_distgrow(model, questions)
    save_result(model, questions.results, result)
