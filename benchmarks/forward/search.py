"""A peer's search on the validation cut, and its one run on the test cut."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from benchmarks.forward.grids import GRIDS
from benchmarks.forward.questions import Lists, Questions
from benchmarks.pages import Results
from benchmarks.peers.protocol import Settings
from benchmarks.suite import save_result

# Fits once, and gives the lists under each of the alternatives in the settings.
Peer = Callable[[Questions, Settings], Iterable[tuple[Settings, Lists]]]


def scored(questions: Questions, lists: Lists) -> Results:
    scores = questions.ndcg(lists)
    return {"ndcg": scores.mean(), "per_question": scores.round(6).tolist()}


def run_trial(peer: Peer, questions: Questions, settings: Settings) -> Results:
    """The result of the best alternative, with the NDCG@10 of each and the CPU time of all."""
    began = time.process_time()
    results = [{"settings": tried} | scored(questions, lists) for tried, lists in peer(questions, settings)]
    return max(results, key=lambda result: result["ndcg"]) | {
        "tried": [{"settings": result["settings"], "ndcg": result["ndcg"]} for result in results],
        "cpu_seconds": time.process_time() - began,
    }


def search(model: str, peer: Peer, questions: Questions) -> list[Results]:
    """A trial for each entry of the peer's grid. Finished trials are kept."""
    folder = questions.work / "trials" / questions.name
    trials = []
    for settings in GRIDS[model][questions.name]:
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
        name = f"{model}-{digest[:12]}"
        path = folder / f"{name}.json"
        if not path.exists():
            save_result(name, folder, run_trial(peer, questions, settings))
        trials.append(json.loads(path.read_text()))
    return trials


def measure_peer(model: str, peer: Peer, questions: Questions) -> Results:
    """The result of the settings that do best on the validation cut."""
    trials = search(model, peer, replace(questions, cut="validation"))
    best = max(trials, key=lambda trial: trial["ndcg"])
    result = best if questions.cut == "validation" else run_trial(peer, questions, best["settings"])
    return result | {
        "search": {
            "grid": GRIDS[model][questions.name],
            "settings_tried": sum(len(trial["tried"]) for trial in trials),
            "validation_ndcg": best["ndcg"],
            "cpu_seconds": sum(trial["cpu_seconds"] for trial in trials),
        }
    }
