"""What a worker knows of where it runs."""

from collections.abc import Callable
from dataclasses import dataclass


def _never() -> bool:
    return False


def _ignore(metrics: dict[str, float]) -> None:
    pass


@dataclass(frozen=True)
class WorkerContext:
    """A worker's link to whoever launched it. The defaults are those of a lone local process."""

    host: str = "127.0.0.1"
    terminated: Callable[[], bool] = _never  # whether this worker has been told to end
    preempted: Callable[[], bool] = _never  # whether a node has had notice; all workers must ask together
    # Every worker calls it after each validation, with the metrics and `step`, `percent` and `score`.
    report: Callable[[dict[str, float]], None] = _ignore
