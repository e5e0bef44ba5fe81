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
    event_bytes: int = 12  # of its item, and of its time and its type if the log has those
    content_width: int = 0  # of the vectors that describe the items, if there are any

    @staticmethod
    def of(training: Histories, items: int, content: np.ndarray | None = None) -> "Sizes":
        columns = (training.item, training.time, training.type)
        return Sizes(
            items,
            events=int(training.lengths.sum()),
            users=int(np.count_nonzero(training.lengths)),
            event_bytes=sum(column.itemsize for column in columns if column is not None),
            content_width=0 if content is None else content.shape[1],
        )

    @property
    def targets(self) -> int:
        """Every training event but each user's first."""
        return self.events - self.users
