"""What a worker has sent to the others, and how long that took."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Meter:
    sent: int = 0  # bytes
    seconds: list[float] | None = None  # a list gets each collective's, waiting included

    @contextmanager
    def sending(self, size: int) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.sent += size
        if self.seconds is not None:
            self.seconds.append(time.perf_counter() - began)
