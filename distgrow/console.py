"""What a person sees: progress while a run trains, and tables. TensorBoard gets the same events."""

import contextlib
import datetime
import json
import logging
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table
from tensorboardX import SummaryWriter

from distgrow.messages import logger
from distgrow.run.folder import Run

_PLAIN_SECONDS = 10  # between progress lines where there is no terminal


class _Display:
    def __init__(self, bar: Progress, board: SummaryWriter) -> None:
        self._bar, self._board, self._task = bar, board, bar.add_task("starting workers", total=None)
        self._recent: deque[dict[str, Any]] = deque(maxlen=20)
        self._printed, self._warm = -math.inf, False

    def start(self, event: dict[str, Any]) -> None:
        resumed = f", from step {event['step']:,}" if event["step"] else ""
        workers = f"{event['workers']} {'GPU' if event['device'] == 'cuda' else 'CPU'} worker"
        logger.info("Training on %s%s%s.", workers, "s" * (event["workers"] > 1), resumed)

    def progress(self, event: dict[str, Any]) -> None:
        self._board.add_scalar("train/loss", event["loss"], event["step"])
        self._board.add_scalar("train/targets_per_second", event["targets"] / event["seconds"], event["step"])
        if not self._warm:  # the first steps compile kernels, and say nothing of the time left
            self._warm = True
            return
        self._recent.append(event)
        steps, targets, seconds = (
            sum(e[key] for e in self._recent) for key in ("steps", "targets", "seconds")
        )
        left = datetime.timedelta(seconds=round((event["end"] - event["step"]) * seconds / steps))
        rate = f"{targets / seconds:,.0f} targets/s"
        line = f"epoch {event['epoch']:.2f}  loss {event['loss']:.3f}  {rate}  {left} left"
        self._bar.update(self._task, description=line, completed=event["step"], total=event["end"])
        if self._bar.disable and time.monotonic() - self._printed > _PLAIN_SECONDS:
            logger.info("step %d of %d  %s", event["step"], event["end"], line)
            self._printed = time.monotonic()

    def validation(self, event: dict[str, Any]) -> None:
        figures = event["metrics"]
        logger.info(
            "step %d  validation HR@10 %.4f  NDCG@10 %.4f",
            event["step"],
            figures["hr@10"],
            figures["ndcg@10"],
        )
        for name, value in figures.items():
            self._board.add_scalar(f"validation/{name.replace('@', '_at_')}", value, event["step"])

    def memory(self, event: dict[str, Any]) -> None:
        if "mixture" not in event:
            logger.info("The transition memory is off: no validation event has a history to judge it by.")
            return
        logger.info(
            "The transition memory is %s: validation NDCG@10 is %.4f with it and %.4f without.",
            "on" if event["used"] else "off",
            event["mixture"]["ndcg@10"],
            event["network"]["ndcg@10"],
        )

    def checkpoint(self, event: dict[str, Any]) -> None:
        self._board.flush()

    def follow(self, file: IO[str], done: threading.Event) -> None:
        pending, last = "", False
        while not last:
            last = done.wait(0.2)
            *lines, pending = (pending + file.read()).split("\n")
            for event in map(json.loads, lines):
                getattr(self, event["event"])(event)


@contextlib.contextmanager
def following(run: Run) -> Iterator[None]:
    """Show what the workers add to the run's progress file, for as long as the block lasts."""
    run.progress.touch()
    live = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
    columns = BarColumn(bar_width=16), TaskProgressColumn(), TextColumn("{task.description}")
    bar = Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, disable=not live
    )
    with (
        run.progress.open() as file,
        SummaryWriter(str(run.path / "tensorboard")) as board,
        bar if live else contextlib.nullcontext(),
    ):
        file.seek(0, 2)
        done = threading.Event()
        follower = threading.Thread(target=_Display(bar, board).follow, args=(file, done))
        follower.start()
        try:
            yield
        finally:
            done.set()
            follower.join()


def print_report(report: dict[str, Any]) -> None:
    seen = "kept" if report["keep_seen"] else "dropped"
    print(
        f"Test: {report['events']:,} held-out events of {report['users']:,} users ({report['split']} split), "
        f"ranked among all {report['items']:,} items, seen items {seen}. ± is a 95% interval."
    )
    alone = {"network alone": report["network"]} if report["memory"] else {}
    columns = {"PreferGrow": report, **alone, **report["baselines"]}
    table = Table("", *columns, box=None, pad_edge=False)
    for metric in report["ci95"]:
        cells = (f"{c[metric]:.4f} ± {c['ci95'][metric][1] - c[metric]:.4f}" for c in columns.values())
        table.add_row(metric.upper(), *cells)
    for part in (part for part in ("head", "tail") if report[part]["events"]):
        for metric in ("hr@10", "ndcg@10"):
            table.add_row(f"{metric.upper()}, {part}", *(f"{c[part][metric]:.4f}" for c in columns.values()))
    table.add_row("coverage@10", *(f"{c['coverage@10']:.4f}" for c in columns.values()))
    Console(highlight=False, width=120).print(table)  # a narrower one would cut figures short
