"""TIFU-kNN (Hu et al., 2020): a user's own decayed item frequencies, mixed with those of similar users."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy import sparse

from benchmarks.forward.catalog import QUESTIONS_PER_BATCH, Catalog, alternatives, popular_events
from benchmarks.forward.matrices import summed, visits_back
from benchmarks.forward.questions import Lists, Questions
from benchmarks.forward.tasks import Task
from benchmarks.peers.protocol import Settings

TIE_BREAK = 1e-9  # the score that puts the top trending item before others that nobody near has had


def event_weights(events: pd.DataFrame, owner: str, task: Task, settings: Settings) -> pd.Series:
    """Each event's part in its owner's vector.

    The visits are cut into `groups` of about equal size. A group is the mean of its visits, which decay by
    `visit_decay`, and the vector is the mean of the groups, which decay by `group_decay`.
    """
    back = visits_back(events, owner, task)
    visits = back.groupby(events[owner]).transform("max") + 1
    groups = visits.clip(upper=settings["groups"])
    group = back * groups // visits
    group_start = np.ceil(group * visits / groups)
    group_size = np.ceil((group + 1) * visits / groups) - group_start
    within_group = settings["visit_decay"] ** (back - group_start) / group_size
    return within_group * settings["group_decay"] ** group / groups


def nearest(
    own: sparse.csr_matrix, others: sparse.csr_matrix, selves: np.ndarray, settings: Settings
) -> np.ndarray:
    """[questions, most neighbours] rows of `others`, the nearest first. `selves` are left out; -1 is none."""
    count = min(max(alternatives(settings, "neighbours")), others.shape[0] - 1)
    norms = sparse.linalg.norm(others, axis=1)
    by_item = others.T.tocsr()
    found = []
    for start in range(0, own.shape[0], QUESTIONS_PER_BATCH):
        part = slice(start, start + QUESTIONS_PER_BATCH)
        closeness = (own[part] @ by_item).toarray()
        if settings["distance"] == "cosine":
            closeness /= norms
        else:
            closeness -= norms**2 / 2
        known = np.flatnonzero(selves[part] >= 0)
        closeness[known, selves[part][known]] = -np.inf
        found.append(torch.from_numpy(closeness).topk(count).indices.numpy())
    return np.concatenate(found)


def mixed_scores(
    own: sparse.csr_matrix, others: sparse.csr_matrix, neighbours: np.ndarray, alpha: float, part: slice
) -> torch.Tensor:
    """α · the user's vector + (1 − α) · the mean of the neighbours'."""
    chosen = neighbours[part]
    rows = np.arange(len(chosen)).repeat(chosen.shape[1])
    shares = np.full(chosen.size, (1 - alpha) / chosen.shape[1])
    scores = (summed(shares, rows, chosen.ravel(), (len(chosen), others.shape[0])) @ others).toarray()
    entries = own[part].tocoo()
    scores[entries.row, entries.col] += alpha * entries.data
    scores += np.linspace(TIE_BREAK, 0, scores.shape[1], dtype=np.float32)
    return torch.from_numpy(scores)


def fit_and_list(questions: Questions, settings: Settings) -> Iterator[tuple[Settings, Lists]]:
    task = questions.task
    events = popular_events(questions, settings)
    items = events["item_id"].unique()
    if task.repeats:  # An item that is new since the cut scores only for the users who have had it.
        items = np.union1d(items, questions.histories["item_id"].unique())
    catalog = Catalog(questions, items)

    rows, users = pd.factorize(events["user_id"])
    columns = catalog.items.get_indexer(events["item_id"])
    others = summed(event_weights(events, "user_id", task, settings), rows, columns, (len(users), len(items)))
    histories = catalog.histories
    weights = event_weights(histories, "question", task, settings)
    own = summed(weights, histories["question"], histories["column"], (len(questions), len(items)))

    neighbours = nearest(own, others, users.get_indexer(questions.users), settings)
    for count, alpha in product(alternatives(settings, "neighbours"), alternatives(settings, "alpha")):
        score = partial(mixed_scores, own, others, neighbours[:, :count], alpha)
        yield from catalog.lists(score, settings | {"neighbours": count, "alpha": alpha})
