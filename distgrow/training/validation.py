"""The validation events that judge a network while it trains."""

import numpy as np

from distgrow.data.split import SAMPLED_USERS, cases
from distgrow.evaluation import metrics
from distgrow.model.network import Network
from distgrow.recommendation.ranking import Ranker
from distgrow.run.folder import Run


def validation_order(run: Run) -> np.ndarray:
    """Shuffled by their number alone, so that a sweep's trials get one sample whatever their seeds."""
    seed = run.settings.seed if run.shared is None else len(run.split.valid)
    return np.random.default_rng(seed).permutation(run.split.valid)


class Validation:
    def __init__(self, run: Run, network: Network) -> None:
        self._cases = cases(run.data, np.sort(validation_order(run)[: 2 * SAMPLED_USERS]))
        self._ranker, self._drop_seen = Ranker(network), not run.settings.data.keep_seen

    def __len__(self) -> int:
        return len(self._cases[1])

    def __call__(self) -> dict[str, float]:
        return metrics.means(metrics.model_ranks(self._ranker, *self._cases, self._drop_seen))
