"""The rules that fill in the reranker's `auto` settings."""

import math
from typing import Any

import numpy as np

from distgrow.config import RequestedSettings
from distgrow.rerank.lists import Lists

LEAST_STEPS = 300


def _items_keep_their_position(lists: Lists) -> bool:
    """Whether an item's positions in two lists are much alike, as when a ranker and not chance chose them."""
    item, position = lists.item.code[lists.shown_rows], lists.positions
    count, total = np.bincount(item), np.bincount(item, position)
    within = np.square(position - total[item] / count[item]).sum() / max(
        1, len(item) - np.count_nonzero(count)
    )
    return bool(within <= 0.8 * position.var())


def choose(settings: RequestedSettings, training: Lists) -> dict[str, Any]:
    batch = int(np.clip(2 ** round(math.log2(math.sqrt(len(training)))), 32, 2048))
    scored = training.score is not None and settings.rerank.use_score is not False
    return {
        "model.dim": 32,
        "model.layers": 1,
        "model.history": 20,
        "model.dropout": 0.1,
        "rerank.operation": "token" if (training.size > training.shown).any() else "permutation",
        "rerank.length": int(training.shown.max()),
        "rerank.steps": int(np.clip(training.shown.max() - 1, 5, 12)),
        "rerank.use_history": training.earlier is not None,
        "rerank.use_score": scored,
        # With no score, the position is all that is known of the first stage's opinion.
        "rerank.use_rank": not scored and _items_keep_their_position(training),
        "table.format": "fp32",
        "train.batch": batch,
        "train.epochs": float(np.clip(math.ceil(LEAST_STEPS * batch / len(training)), 5, 100)),
        "train.table_lr": 0.05,
        "train.table_decay": 0.0,
        # Two orders of one list differ in utility by less than bf16 can tell.
        "train.precision": "fp32",
    }
