"""Whole commands on generated logs, with their time and peak memory."""

import json
import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import distgrow
from benchmarks.pages import Results
from benchmarks.runs import fresh, logged_events, steady_progress
from benchmarks.scale.logs import large_log
from benchmarks.timing import python
from distgrow.data.synthetic import shop_log
from distgrow.retrieval.run import Run


class RunSize(NamedTuple):
    """The size of a measured training run."""

    items: int
    events: int
    workers: int

    @property
    def name(self) -> str:
        return f"{self.items}-on-{self.workers}"


RUNS = (
    RunSize(items=100_000, events=8_000_000, workers=1),
    RunSize(items=10_000_000, events=24_000_000, workers=1),
    RunSize(items=50_000_000, events=100_000_000, workers=1),
    RunSize(items=100_000, events=8_000_000, workers=8),
    RunSize(items=10_000_000, events=24_000_000, workers=8),
)
SETTINGS = {
    "model.dim": 64,
    "model.layers": 1,
    "model.dropout": 0,
    "train.batch": 16384,
    "train.max_steps": 200,
}
RECOMMENDED_USERS = 10_000


def measured(*arguments: object) -> Results:
    """A command's time, its output, and the peak resident size of its largest process."""
    began = time.perf_counter()
    process = python("-m", "distgrow", *arguments)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"distgrow {arguments} failed")
    return {
        "seconds": time.perf_counter() - began,
        "user_seconds": usage.ru_utime,
        "peak_bytes": usage.ru_maxrss * 1024,
        "output": output,
    }


def preparing(work: Path) -> Results:
    """`prepare` on a quarter, a half and all of a log's files."""
    files = sorted(large_log(items=10_000_000, events=200_000_000, work=work).glob("*.parquet"))
    out = work / "prepared"
    logs = []
    for stride in (4, 2, 1):
        result = measured("prepare", *files[::stride], "--out", fresh(out), "--json")
        counts = json.loads(result.pop("output"))
        logs.append(result | counts)
    shutil.rmtree(out)
    return {"logs": logs}


def whole_run(size: RunSize, work: Path) -> Results:
    """`train`, and on one worker also `evaluate` and `recommend`."""
    data = work / f"data-{size.items}-{size.events}"
    if not data.exists():
        measured("prepare", large_log(size.items, size.events, work), "--out", data)
    out = fresh(work / "run")
    options = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    result = {"train": measured("train", data, "--out", out, "--workers", size.workers, *options)}

    run = Run(out)
    if size.workers == 1:
        users = work / "users.parquet"
        pq.write_table(pa.table({"user": run.data.user_ids[-RECOMMENDED_USERS:]}), users)
        result["evaluate"] = measured("evaluate", out, "--json")
        result["recommend"] = measured("recommend", out, "--users", users, "--out", work / "top.parquet")
    seconds_per_target = [event["seconds"] / event["targets"] for event in steady_progress(run)]
    result |= {
        "items": size.items,
        "counts": run.data.counts(),
        "workers": logged_events(run, "usage")[-1]["workers"],
        "format": run.settings.table.format,
        "seconds_per_target": float(np.median(seconds_per_target)),
    }
    shutil.rmtree(out)
    return result


def compile_kernels(work: Path) -> Results:
    """Fill Numba's cache, so that no measured run compiles a kernel."""
    log = shop_log(users=20_000, items=100_000)
    for table_format in ("fp32", "bf16"):
        out = fresh(work / "run")
        settings = SETTINGS | {"table.format": table_format, "train.max_steps": 2, "fading.rank": 1000}
        distgrow.train(log, out, settings).recommend([1])
        distgrow.evaluate(out)
    return {}
