"""What a person sees: progress while a run trains, and tables. TensorBoard gets the same events."""

import contextlib
import datetime
import logging
import math
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from distgrow import caller_state
from distgrow.messages import logger
from distgrow.retrieval.planning import amount
from distgrow.retrieval.run import Run
from distgrow.storage import files
from distgrow.storage.event_log import EventLog

with caller_state.keeping_random_state():
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
    from rich.table import Table

_SHOWN = {"hr@10": "HR@10", "ndcg@3": "NDCG@3", "start_ndcg@3": "starting order", "ndcg@10": "NDCG@10"}
_PLAIN_SECONDS = 10  # between progress lines where there is no terminal


class _Board:
    """`SummaryWriter` writes on a thread that a full disk ends, and then waits for it for ever."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"))

    def add_scalar(self, name: str, value: float, step: int) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, summary=scalar(name, value)))

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.close()


class _Display:
    def __init__(self, bar: Progress, board: _Board) -> None:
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
        shown = (f"{label} {figures[name]:.4f}" for name, label in _SHOWN.items() if name in figures)
        logger.info("step %d  validation %s", event["step"], "  ".join(list(shown)[:2]))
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

    def partition(self, event: dict[str, Any]) -> None:
        logger.info(
            f"Partitioned the catalog into {event['clusters']:,} cluster{'s' * (event['clusters'] > 1)}."
        )

    def grown(self, event: dict[str, Any]) -> None:
        logger.info("Going on with {events:,} new events, and {items:,} new items.".format(**event))

    def warning(self, event: dict[str, Any]) -> None:
        logger.warning("%s", event["text"])

    def follow(self, event_log: EventLog, cursor: int, done: threading.Event) -> None:
        last = False
        while not last:
            last = done.wait(0.2)
            events, cursor = event_log.read(cursor)
            for event in events:
                if show := getattr(self, event["event"], None):
                    with contextlib.suppress(OSError):  # TensorBoard's disk may be full
                        show(event)


@contextlib.contextmanager
def following(run: Run) -> Iterator[None]:
    """Show what the workers add to the run's journal, for as long as the block lasts."""
    live = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
    columns = BarColumn(bar_width=16), TaskProgressColumn(), TextColumn("{task.description}")
    bar = Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, disable=not live
    )
    with (
        files.growing(run.path / "tensorboard") as folder,
        contextlib.closing(_Board(folder)) as board,
        bar if live else contextlib.nullcontext(),
    ):
        done = threading.Event()
        follower = threading.Thread(
            target=_Display(bar, board).follow, args=(run.event_log, run.event_log.end(), done)
        )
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


def print_plan(plan: dict[str, Any]) -> None:
    rows = {
        "Memory at its peak, on a CPU": plan["memory"],
        **{f"  in {stage}": size for stage, size in plan["stages"].items()},
        "  of which files, which can be paged out": plan["mapped"],
        "Share of the table": plan["table"],
        "Device memory, on a GPU": plan["gpu"],
        "Traffic for a target": plan["sent_per_target"],
        "Sent in a step": plan["sent_per_step"],
    }
    print(f"Each of {plan['workers']:,} worker{'s' * (plan['workers'] > 1)}:")
    for name, size in rows.items():
        print(f"  {name:<42}{amount(size):>10}")
    print(f"The run folder takes up to {amount(plan['storage'])}.")


def print_sweep(sweep: dict[str, Any]) -> None:
    trials, best = sweep["trials"], sweep["best"]
    counts = Counter(trial["status"] for trial in trials)
    print(f"Trials: {', '.join(f'{n} {status}' for status, n in counts.items())}. trials.csv lists them.")
    first = f" (the first: {trials[0]['score']:.4f})" if best["number"] and trials[0]["score"] else ""
    print(
        f"The best is trial {best['number']}, with validation {sweep['metric']} {best['score']:.4f}{first}:"
    )
    for key, value in best["settings"].items():
        print(f"  {key}: {value:.4g}" if isinstance(value, float) else f"  {key}: {value}")
    if sweep["test"]:
        (print_list_report if "judged" in sweep["test"] else print_report)(sweep["test"])


def print_list_report(report: dict[str, Any]) -> None:
    print(
        f"Test: {report['lists']:,} lists, of which {report['judged']:,} have a positive. "
        "± is a 95% interval."
    )
    columns = {"DCDR": report["reranked"], "starting order": report["start"], "gain": report["gain"]}
    table = Table("", *columns, box=None, pad_edge=False)
    for metric in report["gain"]:
        table.add_row(
            metric.upper(),
            *(
                f"{c[metric]['mean']:.4f} ± {c[metric]['high'] - c[metric]['mean']:.4f}"
                for c in columns.values()
            ),
        )
    Console(highlight=False, width=120).print(table)
    if not report["used"]:
        print("It did not beat the starting order on validation, so `rerank apply` keeps that order.")
