"""What a person sees in the terminal: progress while a run trains, and tables of results."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from distgrow.reporting.progress import progress_display
from distgrow.reporting.tables import print_list_report, print_plan, print_report, print_sweep
from distgrow.reporting.tensorboard import TensorBoardWriter
from distgrow.storage import files
from distgrow.storage.event_log import EventLog
from distgrow.storage.run_folder import RunFolder
from distgrow.training.callbacks import Callback, metrics_of

__all__ = ["following", "print_list_report", "print_plan", "print_report", "print_sweep"]

_POLL_SECONDS = 0.2


@contextlib.contextmanager
def following(run: RunFolder, on_metrics: Callback | None = None) -> Iterator[None]:
    """Show the events that workers add to the run's log, for as long as the block lasts.

    Their metrics also go to TensorBoard and to `on_metrics`, which is called on another thread.
    """
    with (
        files.growing(run.path / "tensorboard") as folder,
        contextlib.closing(TensorBoardWriter(folder)) as tensorboard,
        progress_display() as display,
    ):

        def handle(event: dict[str, Any]) -> None:
            with contextlib.suppress(OSError):  # stderr may be a closed pipe
                display.show(event)
            metrics = metrics_of(event)
            if metrics:
                tensorboard(metrics, event["step"])
                if on_metrics is not None:
                    on_metrics(metrics, event["step"])

        done = threading.Event()
        follower = threading.Thread(target=_follow, args=(run.event_log, run.event_log.end(), handle, done))
        follower.start()
        try:
            yield
        finally:
            done.set()
            follower.join()


def _follow(
    event_log: EventLog, cursor: int, handle: Callable[[dict[str, Any]], None], done: threading.Event
) -> None:
    is_last_look = False
    while not is_last_look:
        is_last_look = done.wait(_POLL_SECONDS)
        events, cursor = event_log.read(cursor)
        for event in events:
            handle(event)
