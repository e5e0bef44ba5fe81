"""Where held-out items stand in lists, and the metrics that follow from that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from distgrow.data.arrays import owners
from distgrow.data.confidence import margin_of_error
from distgrow.data.histories import Histories
from distgrow.data.visits import Questions
from distgrow.retrieval.top_k import TopK, chunks

CUTOFFS = (5, 10, 20)
LIST_LENGTH = CUTOFFS[-1] + 1  # one more than counts, to see a tie at the last cutoff
HEADLINE = "ndcg@10"  # the metric that picks a checkpoint, and decides on the rescorer

_DISCOUNTS = 1 / np.log2(np.arange(LIST_LENGTH) + 2)

# As `TopK.rank`: (histories, k, drop_seen) → items and scores [histories, k], −1 and −inf in a short list.
Ranking = Callable[[Histories, int, bool], tuple[np.ndarray, np.ndarray]]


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
    def at(places: np.ndarray, question: np.ndarray) -> Hits:
        """From some answers' `places_in` their lists. A `question` that none of them has is left out."""
        _, row, answers = np.unique(question, return_inverse=True, return_counts=True)
        is_hit = np.zeros((len(answers), LIST_LENGTH + 1), bool)
        is_hit[row, places] = True
        return Hits(is_hit[:, :LIST_LENGTH], answers)

    @staticmethod
    def joined(parts: list[Hits]) -> Hits:
        return Hits(
            np.concatenate([part.is_hit for part in parts]), np.concatenate([part.answers for part in parts])
        )


def hits_in(items: np.ndarray, scores: np.ndarray, answers: Histories) -> Hits:
    """For lists [questions, any length], in any order. An answer with no finite score is a miss.

    Ties and NaN count against the model: an answer is placed behind every other item that is not below it.
    """
    return Hits(_listed_answers(items, scores, answers) >= 0, answers.lengths)


def places_in(items: np.ndarray, scores: np.ndarray, answers: Histories) -> np.ndarray:
    """As `hits_in`: the place of each of `answers.events()` from 0, or `LIST_LENGTH` for a miss."""
    listed = _listed_answers(items, scores, answers).astype(np.int32)
    is_here = listed[owners(answers.lengths)] == answers.events()[:, None]  # [answers, LIST_LENGTH]
    return np.where(is_here.any(1), is_here.argmax(1), LIST_LENGTH).astype(np.int8)


def _listed_answers(items: np.ndarray, scores: np.ndarray, answers: Histories) -> np.ndarray:
    """The lists in order, [questions, LIST_LENGTH], with −1 for all but the answers."""
    is_answer = answers.contain(items) & np.isfinite(scores)
    order = np.lexsort([is_answer, -np.nan_to_num(scores, nan=np.inf, posinf=np.inf, neginf=-np.inf)])
    listed = np.take_along_axis(np.where(is_answer, items, -1), order[:, :LIST_LENGTH], axis=1)
    return np.pad(listed, ((0, 0), (0, LIST_LENGTH - listed.shape[1])), constant_values=-1)


def ranking_hits(ranking: Ranking, questions: Questions, drop_seen: bool) -> Hits:
    parts = []
    for chunk in chunks(questions.histories, LIST_LENGTH):
        items, scores = ranking(questions.histories[chunk], LIST_LENGTH, drop_seen)
        parts.append(hits_in(items, scores, questions.answers[chunk]))
    return Hits.joined(parts)


def model_hits(top_k: TopK, questions: Questions, drop_seen: bool) -> Hits:
    """In the model's lists from the whole catalog."""
    return ranking_hits(top_k.rank, questions, drop_seen)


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
