"""Large catalogs and logs: time, memory and traffic of whole commands, beside what `distgrow plan` says."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import distgrow
from benchmarks import pages
from benchmarks.large_logs import large_log
from benchmarks.pages import Results
from benchmarks.suite import Job, run_suite
from benchmarks.targets import Goal, goal_table
from benchmarks.timing import ROOT, python
from distgrow.data.synthetic import shop_log
from distgrow.retrieval.run import Run

GIB = 1 << 30
SETTINGS = {
    "model.dim": 64,
    "model.layers": 1,
    "model.dropout": 0,
    "train.batch": 16384,
    "train.max_steps": 200,
}
PREPARED = 10**7, 200 * 10**6  # items and events; a quarter and a half are read too
# Items, events and workers.
RUNS = (
    (10**5, 8 * 10**6, 1),
    (10**7, 24 * 10**6, 1),
    (5 * 10**7, 10**8, 1),
    (10**5, 8 * 10**6, 8),
    (10**7, 24 * 10**6, 8),
)
BILLION = {"items": 10**9, "events": 10**10, "users": 10**8, "workers": 64}


def measured(*arguments: Any) -> dict[str, Any]:
    """A command's time, its output, and its largest process's peak resident size."""
    began, process = time.perf_counter(), python("-m", "distgrow", *arguments)
    output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"distgrow {arguments} failed")
    return {
        "seconds": time.perf_counter() - began,
        "user_seconds": usage.ru_utime,
        "peak_bytes": usage.ru_maxrss << 10,
        "output": output,
    }


def preparing(work: Path) -> dict[str, Any]:
    parts, found = sorted(large_log(*PREPARED, work).glob("*.parquet")), []
    for every in (4, 2, 1):
        shutil.rmtree(work / "prepared", ignore_errors=True)
        found.append(measured("prepare", *parts[::every], "--out", work / "prepared", "--json"))
        found[-1] |= json.loads(found[-1].pop("output"))
    shutil.rmtree(work / "prepared")
    return {"logs": found}


def whole_road(items: int, events: int, workers: int, work: Path) -> dict[str, Any]:
    data, run, users = work / f"data-{items}-{events}", work / "run", work / "users.parquet"
    if not data.exists():
        measured("prepare", large_log(items, events, work), "--out", data)
    shutil.rmtree(run, ignore_errors=True)
    options = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    result = {"train": measured("train", data, "--out", run, "--workers", workers, *options)}
    event_log = Run(run).event_log.read()[0]
    steady = [event for event in event_log if event["event"] == "progress"][2:]
    if workers == 1:
        pq.write_table(pa.table({"user": Run(run).data.user_ids[-10_000:]}), users)
        result["evaluate"] = measured("evaluate", run, "--json")
        result["recommend"] = measured("recommend", run, "--users", users, "--out", work / "top.parquet")
    result |= {
        "items": items,
        "counts": Run(run).data.counts(),
        "workers": event_log[-1]["workers"],
        "format": Run(run).settings.table.format,
        "seconds_per_target": float(np.median([event["seconds"] / event["targets"] for event in steady])),
    }
    shutil.rmtree(run)
    return result


def compiling(work: Path) -> dict[str, Any]:
    """So that no measured run compiles a kernel."""
    for format in ("fp32", "bf16"):
        shutil.rmtree(work / "run", ignore_errors=True)
        settings = SETTINGS | {"table.format": format, "train.max_steps": 2}
        distgrow.train(shop_log(20_000, 100_000), work / "run", settings | {"fading.rank": 1000}).recommend(
            [1]
        )
        distgrow.evaluate(work / "run")
    return {}


def jobs(work: Path) -> Iterator[Job]:
    yield "compiling", partial(compiling, work)
    for items, events, workers in RUNS:
        yield f"{items}-on-{workers}", partial(whole_road, items, events, workers, work)
    yield "prepare", partial(preparing, work)


def _runs(results: Results) -> list[dict[str, Any]]:
    return [results[f"{items}-on-{workers}"] for items, _, workers in RUNS]


def _peak(run: dict[str, Any]) -> int:
    return max(worker["peak_bytes"] for worker in run["workers"])


def _planned(run: dict[str, Any]) -> int:
    return distgrow.plan(None, SETTINGS, **run["counts"], workers=len(run["workers"]))["memory"]


def _allowed(run: dict[str, Any]) -> float:
    share = max(worker["rows"] for worker in run["workers"]) * (
        64 * (2 if run["format"] == "bf16" else 4) + 4
    )
    return 1.25 * share + GIB


def _traffic(run: dict[str, Any]) -> float:
    return sum(worker["sent_bytes"] for worker in run["workers"]) / run["workers"][0]["targets"]


def _imbalance(run: dict[str, Any], key: str) -> float:
    return max(worker[key] for worker in run["workers"]) / np.mean([worker[key] for worker in run["workers"]])


def goals(results: Results) -> str:
    runs, (quarter, _, whole) = _runs(results), results["prepare"]["logs"]
    small, large, _, few, many = runs
    peaks = [
        max(_peak(run), *(run.get(verb, {}).get("peak_bytes", 0) for verb in ("evaluate", "recommend")))
        for run in runs
    ]
    rows = {
        "Time for a target at 10 million items, over 100 thousand": (
            large["seconds_per_target"] / small["seconds_per_target"],
            "{:.2f}x",
            1.5,
        ),
        "A worker's peak, over 1.25x its share of the table plus 1 GiB: the worst run": (
            max(peak / _allowed(run) for peak, run in zip(peaks, runs, strict=True)),
            "{:.2f}x",
            1,
        ),
        "`prepare` on 200 million events: peak memory": (whole["peak_bytes"] / GIB, "{:.1f} GiB", 4),
        "Its time for an event, over that on a quarter of the log": (
            whole["seconds"] / whole["events"] / (quarter["seconds"] / quarter["events"]),
            "{:.2f}x",
            1.15,
        ),
        "Busiest of 8 workers over their mean, in CPU time": (
            max(_imbalance(run, "cpu_seconds") for run in (few, many)),
            "{:.2f}x",
            1.15,
        ),
        "The same in rows": (max(_imbalance(run, "rows") for run in (few, many)), "{:.2f}x", 1.15),
        "Traffic for a target at 10 million items, over 100 thousand": (
            _traffic(many) / _traffic(few),
            "{:.2f}x",
            1.05,
        ),
        "`plan` against measured memory: the largest error": (
            max(abs(_planned(run) / _peak(run) - 1) for run in runs),
            "{:.0%}",
            0.15,
        ),
    }
    return goal_table(Goal(name, *figures, True) for name, figures in rows.items())


def runs(results: Results) -> str:
    def verb(run: dict[str, Any], name: str) -> str:
        return f"{run[name]['seconds']:.0f} s, {run[name]['peak_bytes'] / GIB:.1f} GiB" if name in run else ""

    header = (
        "Items",
        "Workers",
        "Table",
        "`train`",
        "Worker's peak",
        "`plan`",
        "Targets/s",
        "Sent for a target",
        "`evaluate`",
        "`recommend`",
    )
    rows = (
        [
            f"{run['items']:,}", len(run["workers"]), run["format"], f"{run['train']['seconds']:.0f} s",
            f"{_peak(run) / GIB:.2f} GiB", f"{_planned(run) / GIB:.2f} GiB",
            f"{1 / run['seconds_per_target']:,.0f}",
            f"{_traffic(run):,.0f} B", verb(run, "evaluate"), verb(run, "recommend"),
        ]
        for run in _runs(results)
    )  # fmt: skip
    return pages.table(header, rows)


def prepare(results: Results) -> str:
    rows = (
        [
            *(f"{each[key]:,}" for key in ("events", "users", "items")),
            f"{each['seconds']:.0f} s",
            f"{each['peak_bytes'] / GIB:.1f} GiB",
        ]
        for each in results["prepare"]["logs"]
    )
    return pages.table(["Events", "Users", "Items", "Time", "Peak memory"], rows)


def projection(results: Results) -> str:
    plans = [distgrow.plan(None, {"model.dim": dim, "train.batch": 1 << 20}, **BILLION) for dim in (64, 128)]
    sizes = {
        "Share of the table": "table",
        "Device memory": "gpu",
        "Memory of a worker without a GPU": "memory",
        "Run folder": "storage",
    }
    rows = [[name, *(f"{plan[key] / GIB:,.1f} GiB" for plan in plans)] for name, key in sizes.items()]
    rows.append(
        ["Sent by a worker in a step", *(f"{plan['sent_per_step'] / 2**20:.0f} MiB" for plan in plans)]
    )
    return pages.table(["Projected", "d = 64", "d = 128"], rows)


def write(folder: Path) -> None:
    pages.rewrite(ROOT / "docs" / "scale.md", pages.read_results(folder), goals, runs, prepare, projection)


if __name__ == "__main__":
    run_suite("benchmarks.scale", __doc__, "scale", jobs, write, data=False)
