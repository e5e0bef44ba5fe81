"""Progress while a run trains: a bar in a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import logging
import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from distgrow import caller_state
from distgrow.messages import logger
from distgrow.reporting.tables import counted

with caller_state.keeping_random_state():
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

Event = dict[str, Any]  # a line of the run's log

# A validation shows the first two of these metrics that it has.
_LABELS = {"hr@10": "HR@10", "ndcg@3": "NDCG@3", "start_ndcg@3": "starting order", "ndcg@10": "NDCG@10"}
_PLAIN_SECONDS = 10  # between progress lines where there is no terminal
_RECENT_EVENTS = 20  # of progress, over which the speed is averaged


class ProgressDisplay:
    """A view of the events of a run's log, on stderr or through the logger."""

    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._bar_task = bar.add_task("starting workers", total=None)
        self._recent: deque[Event] = deque(maxlen=_RECENT_EVENTS)
        self._printed_at = -math.inf
        self._is_warm = False

    def show(self, event: Event) -> None:
        match event["event"]:
            case "partition":
                logger.info("Partitioned the catalog into %s.", counted(event["clusters"], "cluster"))
            case "grown":
                logger.info(
                    f"Going on with {event['events']:,} new events, and {event['items']:,} new items."
                )
            case "start":
                _show_start(event)
            case "progress":
                self._show_progress(event)
            case "validation":
                _show_validation(event)
            case "memory":
                _show_rescorer(event)
            case "catch-up":
                logger.info(f"Learning the {event['events']:,} held-out events too.")
                self._bar.update(self._bar_task, description="learning the held-out events", total=None)
            case "warning":
                logger.warning("%s", event["text"])

    def _show_progress(self, event: Event) -> None:
        if not self._is_warm:  # the first steps compile kernels, and say nothing of the time left
            self._is_warm = True
            return
        self._recent.append(event)
        steps = sum(each["steps"] for each in self._recent)
        targets = sum(each["targets"] for each in self._recent)
        seconds = sum(each["seconds"] for each in self._recent)
        steps_left = event["end"] - event["step"]
        time_left = datetime.timedelta(seconds=round(steps_left * seconds / steps))
        speed = f"{targets / seconds:,.0f} targets/s"
        line = f"epoch {event['epoch']:.2f}  loss {event['loss']:.3f}  {speed}  {time_left} left"
        self._bar.update(self._bar_task, description=line, completed=event["step"], total=event["end"])
        if self._bar.disable and time.monotonic() - self._printed_at > _PLAIN_SECONDS:
            logger.info("step %d of %d  %s", event["step"], event["end"], line)
            self._printed_at = time.monotonic()


def _show_start(event: Event) -> None:
    noun = "GPU worker" if event["device"] == "cuda" else "CPU worker"
    resumed = f", from step {event['step']:,}" if event["step"] else ""
    logger.info("Training on %s%s.", counted(event["workers"], noun), resumed)


def _show_validation(event: Event) -> None:
    metrics = event["metrics"]
    shown = [f"{label} {metrics[name]:.4f}" for name, label in _LABELS.items() if name in metrics]
    logger.info("step %d  validation %s", event["step"], "  ".join(shown[:2]))


def _show_rescorer(event: Event) -> None:
    if "mixture" not in event:
        logger.info("The transition memory is off: no validation event has a history to judge it by.")
        return
    logger.info(
        "The transition memory is %s: validation NDCG@10 is %.4f with it and %.4f without.",
        "on" if event["used"] else "off",
        event["mixture"]["ndcg@10"],
        event["network"]["ndcg@10"],
    )


@contextlib.contextmanager
def progress_display() -> Iterator[ProgressDisplay]:
    """A display whose bar, if stderr is a terminal, is drawn for as long as the block lasts."""
    has_bar = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
    bar = Progress(
        BarColumn(bar_width=16),
        TaskProgressColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        disable=not has_bar,
    )
    with bar if has_bar else contextlib.nullcontext():
        yield ProgressDisplay(bar)
