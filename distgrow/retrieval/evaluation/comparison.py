"""Paired differences between two rankings on the same questions, and whether a rule beats the model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from distgrow.data.confidence import margin_of_error
from distgrow.retrieval.evaluation.metrics import HEADLINE


def difference(ours: np.ndarray, theirs: np.ndarray, users: np.ndarray) -> dict[str, Any]:
    """The `mean` of one metric's gains [questions] less another's, and its interval `ci95`."""
    differences = ours - theirs
    mean = float(differences.mean())
    margin = margin_of_error(differences, users)
    return {"mean": mean, "ci95": [max(-1.0, mean - margin), min(1.0, mean + margin)]}


def winner(paired: Mapping[str, Any], ours: str, theirs: str) -> str | None:
    """Whose lead the interval of a `difference` bears out. None if it holds zero."""
    low, high = paired["ci95"]
    if low > 0:
        return ours
    return theirs if high < 0 else None


def in_words(paired: Mapping[str, Any], ours: str, theirs: str) -> str:
    """A sentence on a `difference` in the headline metric."""
    low, high = paired["ci95"]
    size = f"{HEADLINE.upper()} {paired['mean']:+.4f}, paired 95% interval {low:+.4f} to {high:+.4f}"
    if low > 0:
        return f"{ours} is ahead of {theirs} ({size})."
    if high < 0:
        return f"{ours} LOSES to {theirs} ({size})."
    if paired["mean"] < 0:
        return f"{ours} is behind {theirs}, though within the noise ({size})."
    return f"{ours} is not clearly ahead of {theirs} ({size})."


def verdict(model: str, leads: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """How the model stands against its strongest rule, given its `difference` from each.

    That is the best rule which it does not clearly beat, or else the best of all.
    """
    best_first = sorted(leads, key=lambda rule: leads[rule]["mean"])
    unbeaten = [rule for rule in best_first if winner(leads[rule], "model", "rule") != "model"]
    rule = (unbeaten or best_first)[0]
    outcome = winner(leads[rule], "model", "rule")
    opening = {"model": "No rule wins", "rule": "A rule wins", None: "A rule does as well"}[outcome]
    rival = f"the rule '{rule}'" if unbeaten else f"the best, '{rule}'"
    return {
        "winner": outcome,
        "rule": rule,
        "difference": leads[rule],
        "text": f"{opening}: {in_words(leads[rule], model, rival)}",
    }
