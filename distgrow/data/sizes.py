"""How large a log is."""

from dataclasses import dataclass

import numpy as np

from distgrow.data.histories import Histories


@dataclass(frozen=True)
class Sizes:
    """The counts that defaults and memory plans follow from."""

    items: int  # in the catalog
    events: int  # for training
    users: int  # who have any of those

    @staticmethod
    def of(training: Histories, items: int) -> "Sizes":
        return Sizes(items, int(training.lengths.sum()), int(np.count_nonzero(training.lengths)))

    @property
    def targets(self) -> int:
        """Every training event but each user's first."""
        return self.events - self.users
