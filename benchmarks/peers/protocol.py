"""The rules that every contestant shares: arguments, clock, metric and result file.

A contestant is run as `python -m benchmarks.peers.NAME TASK_DIR --settings JSON --seconds N --out FILE`:

    run = Run.from_command_line(DEFAULTS)
    model = ...  # from run.task / "train.parquet" and run.settings
    run.start_training()
    for batch in ...:
        ...
        if run.step(real_targets_in_batch, recommend):
            break
    run.finish(recommend)

The clock starts when the process is created, so imports, reading and preparing count. It stands still
during evaluation. This module imports only what every peer's environment has.
"""

import argparse
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet as pq

K = 10
RECOMMEND_USERS = 2_000
MEMORY_POLL_SECONDS = 2.0  # Reading PSS walks the page tables, which takes time from the contestant.

Settings = dict[str, Any]
# Histories (the log's item ids, oldest first) -> [users, K] item ids, best first, seen items left out.
Recommend = Callable[[list[np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class Split:
    """The evaluated users' histories, and the item that each of them chose next."""

    histories: list[np.ndarray]
    targets: np.ndarray

    def score(self, recommend: Recommend) -> tuple[float, float]:
        """Return NDCG@10 and HR@10. A target that the model does not know is a miss."""
        hits = recommend(self.histories) == self.targets[:, None]
        gains = hits / np.log2(np.arange(K) + 2)
        return float(gains.max(axis=1).mean()), float(hits.any(axis=1).mean())


def read_events(task: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the user and item columns of one of a task's files, which are sorted by user and time."""
    table = pq.read_table(task / f"{part}.parquet", columns=["user_id", "item_id"])
    return table["user_id"].to_numpy(), table["item_id"].to_numpy()


def read_splits(task: Path) -> tuple[Split, Split]:
    """Return the validation and test splits.

    A test history is the task's own, if it has a file of them, or else the validation history and its event.
    """

    def split(earlier: str, part: str) -> Split:
        owners, items = read_events(task, earlier)
        users, targets = read_events(task, part)
        starts = np.searchsorted(owners, users, "left")
        ends = np.searchsorted(owners, users, "right")
        return Split([items[start:end].copy() for start, end in zip(starts, ends, strict=True)], targets)

    valid = split("train", "valid")
    if (task / "histories.parquet").exists():
        return valid, split("histories", "test")
    longer = [np.append(history, item) for history, item in zip(valid.histories, valid.targets, strict=True)]
    return valid, Split(longer, read_events(task, "test")[1])


class Run:
    """One contestant's clock and record. `task`, `settings`, `seconds` and `result` are for it to read."""

    def __init__(self, args: argparse.Namespace, defaults: Settings) -> None:
        unknown = args.settings.keys() - defaults.keys()
        if unknown:
            raise SystemExit(f"unknown settings {sorted(unknown)}; the known ones are {sorted(defaults)}")
        self.task: Path = args.task
        self.settings: Settings = defaults | args.settings
        self.result: dict[str, Any] = {"settings": self.settings, "curve": [], "peak_pss_gib": 0.0}
        self._args = args
        # Counted from boot, because the wall time of a process's creation is only good to a second.
        self._origin = psutil.Process().create_time() - psutil.boot_time()
        self._paused_at: float | None = None
        self._setup = 0.0
        self._deadline = 0.0
        self._next_point = 0.0
        self._targets = 0
        self._best_ndcg = -1.0
        self._points_since_best = 0
        threading.Thread(target=self._watch_memory, daemon=True).start()

    @classmethod
    def from_command_line(cls, defaults: Settings) -> "Run":
        """Parse the shared arguments. `--settings` overrides `defaults` and may name no other key."""
        parser = argparse.ArgumentParser()
        parser.add_argument("task", type=Path, help="a folder written by benchmarks.tasks.make_task")
        parser.add_argument("--settings", type=json.loads, default={}, help="a JSON object")
        parser.add_argument("--seconds", type=float, required=True, help="stop at this time on the clock")
        parser.add_argument("--out", type=Path, required=True, help="the result file")
        parser.add_argument("--after-setup", action="store_true", help="count --seconds from the first step")
        parser.add_argument("--every", type=float, default=np.inf, help="seconds between validation points")
        parser.add_argument("--patience", type=int, default=np.inf, help="stop after so many worse points")
        parser.add_argument("--recommend", action="store_true", help="also time the public recommend call")
        return cls(parser.parse_args(), defaults)

    @property
    def seconds(self) -> float:
        """The time on the clock."""
        return (self._paused_at or time.clock_gettime(time.CLOCK_BOOTTIME)) - self._origin

    @property
    def progress(self) -> float:
        """The share of the training time that is spent, for learning-rate schedules."""
        return min(1.0, (self.seconds - self._setup) / max(self._deadline - self._setup, 1e-9))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock and the memory watch."""
        self._paused_at = time.clock_gettime(time.CLOCK_BOOTTIME)
        try:
            yield
        finally:
            self._origin += time.clock_gettime(time.CLOCK_BOOTTIME) - self._paused_at
            self._paused_at = None

    def start_training(self) -> None:
        """Mark the end of the setup. Call it just before the first step."""
        self._setup = self.seconds
        self.result["setup_seconds"] = self._setup
        start = self._setup if self._args.after_setup else 0.0
        self._deadline = start + self._args.seconds
        self._next_point = start + self._args.every

    def step(self, targets: int, recommend: Recommend) -> bool:
        """Count a step's non-padding targets, record a point if one is due, and say whether to stop."""
        self._targets += targets
        now = self.seconds
        if now >= min(self._next_point, self._deadline):
            self._record_point(recommend)
            while self._next_point <= now:
                self._next_point += self._args.every
        return now >= self._deadline or self._points_since_best >= self._args.patience

    def finish(self, recommend: Recommend, public: Recommend | None = None) -> None:
        """Record the last point and mark the result finished.

        `public` is the contestant's own recommend call, where `recommend` is a cheaper stand-in for it.
        With `--recommend` it is timed, and the share of places on which the two agree is recorded.
        """
        curve = self.result["curve"]
        if not curve or curve[-1]["targets"] < self._targets:
            self._record_point(recommend)
        with self.paused():
            if self._args.recommend:
                histories = self._splits[0].histories[:RECOMMEND_USERS]
                start = time.perf_counter()
                items = (public or recommend)(histories)
                self.result["recommend_users_per_second"] = len(histories) / (time.perf_counter() - start)
                if public:
                    self.result["recommend_agreement"] = float((items == recommend(histories)).mean())
            self._write(finished=True)

    @cached_property
    def _splits(self) -> tuple[Split, Split]:
        return read_splits(self.task)

    def _record_point(self, recommend: Recommend) -> None:
        self._sample_memory()
        with self.paused():
            valid, test = self._splits
            ndcg, hr = valid.score(recommend)
            point = {"seconds": self.seconds, "targets": self._targets, "valid_ndcg": ndcg, "valid_hr": hr}
            self.result["curve"].append(point)
            self.result["targets_per_second"] = self._targets / (self.seconds - self._setup)
            self._points_since_best += 1
            if ndcg > self._best_ndcg:
                self._best_ndcg = ndcg
                self._points_since_best = 0
                self.result["test_ndcg"], self.result["test_hr"] = test.score(recommend)
            self._write(finished=False)
            print(json.dumps(point), flush=True)

    def _write(self, finished: bool) -> None:
        out: Path = self._args.out
        out.parent.mkdir(parents=True, exist_ok=True)
        partial = out.with_suffix(".partial")
        partial.write_text(json.dumps(self.result | {"finished": finished}, indent=1) + "\n")
        partial.replace(out)

    def _watch_memory(self) -> None:
        while True:
            if self._paused_at is None:
                self._sample_memory()
            time.sleep(MEMORY_POLL_SECONDS)

    def _sample_memory(self) -> None:
        me = psutil.Process()
        total = 0
        for process in [me, *me.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        self.result["peak_pss_gib"] = max(self.result["peak_pss_gib"], total / 2**30)
