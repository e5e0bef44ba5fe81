"""What a trial's workers do beyond training: choose among the settings that only affect ranking."""

from functools import partial
from typing import Any

from distgrow.catalog.team import Team
from distgrow.run.folder import Run
from distgrow.run.loading import load_network
from distgrow.training import loop
from distgrow.training.course import course_of
from distgrow.training.retrieval import Validation
from distgrow.tuning.sweep import RUNGS


def train(run: Run, team: Team, rankings: list[dict[str, Any]], pruning: bool) -> dict[str, Any]:
    """The state reached; once finished, with the whole model's `score` and the chosen `ranking`."""
    found: dict[str, Any] = {"ranking": {}}
    choosing = rankings and run.settings.model.head == "ratio"
    course = course_of(run)
    trained = (lambda: found.update(_choose(run, team, rankings))) if choosing else None
    state = loop.train(run, team, course, trained, RUNGS if pruning else ())
    if state["finished"]:
        best = state["best"] | ({"ndcg@10": found["score"]} if choosing else {})
        found["score"] = team.first(lambda: course.score(best))
    return state | found


def _choose(run: Run, team: Team, rankings: list[dict[str, Any]]) -> dict[str, Any]:
    network, scores = load_network(run, team)[0], []
    validation = Validation(run, network)
    assert network.ratio is not None
    for ranking in rankings:
        network.ratio.settings = run.settings.updated(ranking).fading
        scores.append(validation()["ndcg@10"])
    best = rankings[team.first(lambda: scores.index(max(scores)))]
    run.settings = run.settings.updated(best)
    team.first(partial(run.record, run.settings, run.fingerprint, run.kind))
    return {"ranking": best, "score": max(scores)}
