"""Where held-out items stand in lists, and the metrics that follow from that."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from distgrow.data.confidence import margin_of_error
from distgrow.data.histories import Histories
from distgrow.data.visits import Questions
from distgrow.retrieval.top_k import TopK, chunks

CUTOFFS = (5, 10, 20)
LIST_LENGTH = CUTOFFS[-1] + 1  # one more than counts, to see a tie at the last cutoff
HEADLINE = "ndcg@10"  # the metric that picks a checkpoint, and decides on the rescorer

_DISCOUNTS = 1 / np.log2(np.arange(LIST_LENGTH) + 2)


@dataclass(frozen=True)
class Hits:
    """Which places of some lists hold an answer to their question."""

    is_hit: np.ndarray  # [questions, LIST_LENGTH]
    answers: np.ndarray  # [questions] how many each has, at least one

    def __len__(self) -> int:
        return len(self.answers)

    def __getitem__(self, which: slice | np.ndarray) -> Hits:
        return Hits(self.is_hit[which], self.answers[which])

    @staticmethod
    def joined(parts: list[Hits]) -> Hits:
        return Hits(
            np.concatenate([part.is_hit for part in parts]), np.concatenate([part.answers for part in parts])
        )


def hits_in(items: np.ndarray, scores: np.ndarray, answers: Histories) -> Hits:
    """For lists [questions, any length], in any order. An answer with no finite score is a miss.

    Ties and NaN count against the model: an answer is placed behind every other item that is not below it.
    """
    is_answer = answers.contain(items) & np.isfinite(scores)
    order = np.lexsort([is_answer, -np.nan_to_num(scores, nan=np.inf, posinf=np.inf, neginf=-np.inf)])
    is_hit = np.take_along_axis(is_answer, order[:, :LIST_LENGTH], axis=1)
    return Hits(np.pad(is_hit, ((0, 0), (0, LIST_LENGTH - is_hit.shape[1]))), answers.lengths)


def model_hits(top_k: TopK, questions: Questions, drop_seen: bool) -> Hits:
    """In the model's lists from the whole catalog."""
    parts = []
    for chunk in chunks(questions.histories, LIST_LENGTH):
        items, scores = top_k.rank(questions.histories[chunk], LIST_LENGTH, drop_seen)
        parts.append(hits_in(items, scores, questions.answers[chunk]))
    return Hits.joined(parts)


def gains(hits: Hits) -> dict[str, np.ndarray]:
    """Each metric's value for each question."""
    by_cutoff = {cutoff: _gains_at(hits, cutoff) for cutoff in CUTOFFS}
    return {
        f"{name}@{cutoff}": by_cutoff[cutoff][name] for name in by_cutoff[CUTOFFS[0]] for cutoff in CUTOFFS
    }


def _gains_at(hits: Hits, cutoff: int) -> dict[str, np.ndarray]:
    is_hit = hits.is_hit[:, :cutoff]
    found = is_hit.sum(1)
    ideal = np.cumsum(_DISCOUNTS)[np.minimum(hits.answers, cutoff) - 1]
    return {
        "hr": (found > 0).astype(np.float64),
        "ndcg": is_hit @ _DISCOUNTS[:cutoff] / ideal,
        "mrr": np.where(found > 0, 1 / (is_hit.argmax(1) + 1), 0),
        "precision": found / cutoff,
        "recall": found / hits.answers,
    }


def means(hits: Hits) -> dict[str, float]:
    return {name: float(gain.mean()) for name, gain in gains(hits).items()}


def intervals(hits: Hits, users: np.ndarray) -> dict[str, list[float]]:
    """Each metric's 95% interval, as `[low, high]`. `users` has the user of each question."""
    result = {}
    for name, gain in gains(hits).items():
        mean = float(gain.mean())
        margin = margin_of_error(gain, users)
        result[name] = [max(0.0, mean - margin), min(1.0, mean + margin)]
    return result
