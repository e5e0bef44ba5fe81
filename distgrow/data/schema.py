"""What a log's times and event types mean to a run."""

import zlib
from dataclasses import dataclass

import numpy as np

NO_TYPE = 0  # the code of a blank event type


def type_code(name: str) -> int:
    """The number that stands for an event type, given its name in lower case. It is the same in every log."""
    return zlib.crc32(name.encode())


@dataclass(frozen=True)
class EventSchema:
    """How to read the times and types of events. By default events only have an order."""

    baskets: bool = False  # whether a user's events with equal times are one visit
    # In a unit of the times: 1 if that is unknown, and None if the times are only positions.
    seconds_per_tick: float | None = None
    target_types: tuple[int, ...] = ()  # the codes of the types to predict; none means all

    @property
    def has_clock(self) -> bool:
        """Whether the times of different users can be compared."""
        return self.seconds_per_tick is not None

    def is_target(self, types: np.ndarray) -> np.ndarray:
        """Whether events of these types are to be predicted."""
        if not self.target_types:
            return np.ones(types.shape, bool)
        return np.isin(types, self.target_types)
