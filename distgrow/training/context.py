"""What a worker knows of where it runs."""

from collections.abc import Callable
from dataclasses import dataclass


def _never() -> bool:
    return False


def do_nothing(*_: object) -> None:
    """The default of a hook."""


@dataclass(frozen=True)
class WorkerContext:
    """A worker's link to whoever launched it. The defaults are those of a single local process."""

    host: str = "127.0.0.1"
    # Whether this worker has been told to end.
    terminated: Callable[[], bool] = _never
    # Whether a node has had notice of its preemption. All workers call it together.
    preempted: Callable[[], bool] = _never
    # Takes a validation's metrics, with `loss`, `step`, `percent` and `score`. All workers call it together.
    report: Callable[[dict[str, float]], None] = do_nothing
    # Called every few steps, so that a caller whose own thread is training can do its chores.
    on_idle: Callable[[], None] = do_nothing
