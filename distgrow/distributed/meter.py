"""What a worker has sent to the others, and how long that took."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Meter:
    """A running count of one worker's traffic."""

    sent: int = 0  # bytes
    seconds: list[float] | None = None  # set it to a list to get each collective's time, waiting included

    @contextmanager
    def sending(self, size: int) -> Iterator[None]:
        """Count a collective in which this worker sends `size` bytes."""
        began = time.perf_counter()
        yield
        self.sent += size
        if self.seconds is not None:
            self.seconds.append(time.perf_counter() - began)
