"""The rules that fill in a reranker's `auto` settings."""

import math

import numpy as np

from distgrow.config import DECLARED, RequestedSettings
from distgrow.rerank.lists import Lists

LEAST_STEPS = 300
_USED_MODEL_SETTINGS = ("model.dim", "model.layers", "model.heads", "model.history", "model.dropout")


def choose(settings: RequestedSettings, training: Lists) -> dict[str, object]:
    """The value of each `auto` setting that a reranker reads."""
    nearest_power = 2 ** round(math.log2(math.sqrt(len(training))))
    batch = int(np.clip(nearest_power, 32, 2048))
    least_epochs = math.ceil(LEAST_STEPS * batch / len(training))
    longest = int(training.shown.max())
    has_unshown = (training.size > training.shown).any()
    uses_score = training.score is not None and settings.rerank.use_score is not False
    return {
        "model.dim": 32,
        "model.layers": 1,
        "model.history": 20,
        "model.dropout": 0.1,
        "rerank.operation": "token" if has_unshown else "permutation",
        "rerank.length": longest,
        "rerank.steps": int(np.clip(longest - 1, 5, 12)),
        "rerank.use_history": training.earlier is not None,
        "rerank.use_score": uses_score,
        # With no score, the position is all that is known of the first stage's opinion.
        "rerank.use_rank": not uses_score and _items_keep_their_position(training),
        "table.format": "fp32",
        "train.batch": batch,
        "train.epochs": float(np.clip(least_epochs, 5, 100)),
        "train.table_lr": 0.05,
        "train.table_decay": 0.0,
        # Two orders of one list differ in utility by less than bf16 can tell.
        "train.precision": "fp32",
    }


def unused_settings() -> dict[str, list[str]]:
    """The settings that have no effect on a reranker, under the reason why."""
    of_recommender = [key for key in DECLARED if key.startswith(("data.", "model.", "fading."))]
    unused = [key for key in of_recommender if key not in _USED_MODEL_SETTINGS]
    return {"on a reranker": [*unused, "train.kernels"]}


def _items_keep_their_position(lists: Lists) -> bool:
    """Whether an item's positions in two lists are much alike, as when a ranker and not chance chose them."""
    item = lists.item.code[lists.shown_rows]
    position = lists.positions
    times_shown = np.bincount(item)
    mean_position = np.bincount(item, position)[item] / times_shown[item]
    degrees_of_freedom = max(1, len(item) - np.count_nonzero(times_shown))
    variance_within_items = np.square(position - mean_position).sum() / degrees_of_freedom
    return bool(variance_within_items <= 0.8 * position.var())
