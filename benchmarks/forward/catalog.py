"""The items that a peer learns, and its lists from their scores."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import torch

from benchmarks.forward import rules
from benchmarks.forward.questions import K, Lists, Questions
from benchmarks.peers.protocol import Settings

QUESTIONS_PER_BATCH = 256


def popular_events(questions: Questions, settings: Settings) -> pd.DataFrame:
    """The events of the last `window`, with the `items` that had most of them."""
    events = questions.recent(settings["window"])
    counts = events.groupby("item_id").size().sort_values(ascending=False, kind="stable")
    return events[events["item_id"].isin(counts.index[: settings["items"]])]


def recency_weights(questions: Questions, events: pd.DataFrame, settings: Settings) -> pd.Series:
    """Each event's weight in training. It halves with each `half_life` of age, down to `min_weight`."""
    if settings["half_life"] is None:
        return pd.Series(1.0, events.index)
    weights = 0.5 ** (questions.age(events) / pd.Timedelta(settings["half_life"]))
    return weights.clip(lower=settings["min_weight"])


def alternatives(settings: Settings, name: str) -> list:
    """The values of a setting. A list holds several that one fitted model is tried with."""
    value = settings[name]
    return value if isinstance(value, list) else [value]


class Catalog:
    """A model's items, the trending ones first, and the part of each history that is among them."""

    def __init__(self, questions: Questions, items: np.ndarray) -> None:
        trend_rank = pd.Series(range(len(questions.trending)), questions.trending)
        self.items = trend_rank.reindex(items).sort_values(kind="stable").index
        events = questions.histories[["question", "timestamp"]]
        events = events.assign(column=self.items.get_indexer(questions.histories["item_id"]))
        self.histories = events[events["column"] >= 0]
        self._fallback = rules.trending(questions)

    def lists(
        self, score: Callable[[slice], torch.Tensor], settings: Settings
    ) -> Iterator[tuple[Settings, Lists]]:
        """The lists under each value of `keep_seen` and of `candidates`, a number of trending items.

        `score` gives [questions, items] for a range of questions.
        A question whose items are all new to the model gets the trending rule's list.
        """
        asked = self.histories["question"].to_numpy()
        columns = self.histories["column"].to_numpy()
        found: dict[tuple[bool, int | None], Lists] = {}
        for start in range(0, len(self._fallback), QUESTIONS_PER_BATCH):
            stop = start + QUESTIONS_PER_BATCH
            scores = score(slice(start, stop))
            for keep_seen in sorted(alternatives(settings, "keep_seen"), reverse=True):
                if not keep_seen:
                    seen = slice(*np.searchsorted(asked, [start, stop]))
                    scores.numpy()[asked[seen] - start, columns[seen]] = -np.inf
                for candidates in alternatives(settings, "candidates"):
                    top = scores[:, :candidates].topk(K).indices.numpy()
                    found.setdefault((keep_seen, candidates), []).extend(self.items.to_numpy()[top].tolist())
        cold = np.setdiff1d(np.arange(len(self._fallback)), asked)
        for (keep_seen, candidates), lists in found.items():
            for question in cold:
                lists[question] = self._fallback[question]
            yield settings | {"keep_seen": keep_seen, "candidates": candidates}, lists
