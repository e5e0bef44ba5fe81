"""Callbacks: functions that get a run's metrics as it trains. TensorBoard's writer is one of them."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from distgrow.messages import logger

Callback = Callable[[dict[str, float], int], object]  # takes the metrics by name, and the step


def metrics_of(event: Mapping[str, Any]) -> dict[str, float]:
    """What callbacks get for an event of the run's log. It is empty for an event without metrics."""
    match event["event"]:
        case "progress":
            return {
                "train/loss": event["loss"],
                "train/epoch": event["epoch"],
                "train/targets_per_second": event["targets"] / event["seconds"],
            }
        case "validation":
            return _prefixed("validation", event["metrics"])
        case "end":
            return _prefixed("best", {"step": event["best_step"], **event["metrics"]})
        case _:
            return {}


def _prefixed(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    """Neither TensorBoard nor MLflow takes an @ in a name."""
    return {f"{prefix}/{name.replace('@', '_at_')}": float(value) for name, value in metrics.items()}


class CallbackQueue:
    """Metrics on their way from the thread that reads the run's log to the user's own thread.

    Callbacks run on the thread that called `train`, since trackers such as MLflow keep their state by
    thread. One that raises is called no more: its error joins `errors`, and `on_error` is called.
    """

    def __init__(self, callbacks: Sequence[Callback], on_error: Callable[[], None]) -> None:
        self._callbacks = list(callbacks)
        self._on_error = on_error
        self._waiting: deque[tuple[dict[str, float], int]] = deque()
        self.errors: list[Exception] = []

    def put(self, metrics: dict[str, float], step: int) -> None:
        """Any thread may call this."""
        self._waiting.append((metrics, step))

    def deliver(self) -> None:
        """Call every callback with each of the metrics that are waiting."""
        while self._waiting:
            metrics, step = self._waiting.popleft()
            for callback in list(self._callbacks):
                try:
                    callback(dict(metrics), step)  # a copy, which it may keep or change
                except Exception as error:
                    self._callbacks.remove(callback)
                    self.errors.append(error)
                    logger.warning("A callback raised %r at step %d.", error, step)
                    self._on_error()


@contextlib.contextmanager
def callback_queue(callbacks: Sequence[Callback], on_error: Callable[[], None]) -> Iterator[CallbackQueue]:
    """A queue that is emptied when the block ends.

    The first error of a callback is raised then, unless the block has raised one of its own.
    """
    queue = CallbackQueue(callbacks, on_error)
    try:
        yield queue
    finally:
        queue.deliver()
    if queue.errors:
        error = queue.errors[0]
        error.add_note("A callback raised this. No training was lost: the same call resumes the run.")
        raise error
