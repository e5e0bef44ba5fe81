"""The table of `evaluate --per-user`: a row of figures for each user."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from distgrow.retrieval.evaluation.metrics import HEADLINE
from distgrow.retrieval.evaluation.scoring import Outcome, Scorer

_METRICS = (HEADLINE, "hr@10", "mrr@10", "precision@10", "recall@10")  # of a model; a rule has the first


class PerUser:
    """The table, as its columns are gathered. A figure is the mean over the user's questions, or null."""

    def __init__(self, user_ids: pa.Array, history_lengths: np.ndarray) -> None:
        self._users = len(user_ids)
        self._columns = {"user_id": user_ids, "history": pa.array(history_lengths)}

    def add(self, prefix: str, scorer: Scorer, models: Mapping[str, Outcome]) -> None:
        """The columns of some `models` and of the rules on one set of questions. Empty names are left out."""
        user = scorer.questions.user
        questions = np.bincount(user, minlength=self._users)
        answers = np.bincount(user, scorer.questions.answers.lengths, self._users).astype(np.int64)
        if not prefix:
            self._columns["visits"] = pa.array(questions)
        self._columns[_column_name(prefix, "events")] = pa.array(answers)
        for name, outcome in {**models, **scorer.outcomes}.items():
            gains = scorer.gains(outcome)
            for metric in _METRICS if name in models else [HEADLINE]:
                means = np.bincount(user, gains[metric], self._users) / np.maximum(questions, 1)
                self._columns[_column_name(prefix, name, metric)] = pa.array(means, mask=questions == 0)

    def table(self) -> pa.Table:
        return pa.table(self._columns)


def _column_name(*words: str) -> str:
    return "_".join(filter(None, words)).replace(" ", "_")
