"""EASE (Steck, 2019): a linear item-to-item model with a zero diagonal, in its closed form."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from benchmarks.forward.catalog import Catalog, alternatives, popular_events, recency_weights
from benchmarks.forward.matrices import summed, visits_back
from benchmarks.forward.questions import Lists, Questions
from benchmarks.peers.protocol import Settings


def item_weights(interactions: sparse.csr_matrix, l2: float) -> np.ndarray:
    """B = I − P / diag(P), where P = (XᵀX + λI)⁻¹ and X is [users, items]."""
    gram = torch.from_numpy((interactions.T @ interactions).toarray())
    gram.diagonal().add_(l2)
    precision = torch.cholesky_inverse(torch.linalg.cholesky(gram))
    weights = precision.div_(-precision.diagonal()).fill_diagonal_(0)
    return weights.contiguous().numpy()


def fit_and_list(questions: Questions, settings: Settings) -> Iterator[tuple[Settings, Lists]]:
    """A user's item counts once in training, or by its `half_life`. A history decays by `decay` a visit."""
    events = popular_events(questions, settings).drop_duplicates(["user_id", "item_id"], keep="last")
    catalog = Catalog(questions, events["item_id"].unique())
    width = len(catalog.items)
    rows, users = pd.factorize(events["user_id"])
    columns = catalog.items.get_indexer(events["item_id"])
    interactions = summed(recency_weights(questions, events, settings), rows, columns, (len(users), width))
    weights = item_weights(interactions, settings["l2"])

    histories = catalog.histories
    back = visits_back(histories, "question", questions.task)
    for decay in alternatives(settings, "decay"):
        inputs = summed(decay**back, histories["question"], histories["column"], (len(questions), width))
        scores = torch.from_numpy(inputs @ weights)
        yield from catalog.lists(scores.__getitem__, settings | {"decay": decay})
