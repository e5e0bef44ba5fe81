"""What the terminal and the page both say of an evaluation. Each function takes what `--json` would print."""

from collections.abc import Mapping
from typing import Any

PARTS = {
    "repeats": "repeats",
    "first_time": "first time",
    "new_items": "new items",
    "head": "head",
    "tail": "tail",
}


def counted(number: int, noun: str) -> str:
    """Such as "1 worker" or "1,024 workers"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def models_of(report: Mapping[str, Any], figures: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The figures of the model and then of all that it is compared with, by name.

    `figures` is the report itself, or its part on another set of questions.
    """
    models = {report["model"]: figures}
    if report["memory"]:
        models["network alone"] = figures["network"]
    if "against" in figures:
        models["the other run"] = figures["against"]
    return models | figures["baselines"]


def held_out(report: Mapping[str, Any]) -> list[str]:
    """Sentences on what a run's own test is, and on what its model has learned since."""
    if report["split"] == "given":
        sentences = ["Held out: each user's last event in the test file."]
    elif report["holdout"] == "end":
        period = f", its last {report['by_time'][-1]['span']}" if report["by_time"] else ""
        sentences = [f"Held out: the log's end{period}."]
    elif report["has_clock"]:
        sentences = [
            "Held out: users' last events, wherever in time they lie.",
            "The model has seen what others did later, so expect less of it in use.",
        ]
    else:
        sentences = ["Held out: users' last events, since the log has no real times."]
    if report["caught_up"]:
        sentences.append("The figures are from before the delivered model learned those events too.")
    return sentences
