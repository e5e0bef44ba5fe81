"""A team's daily work, on Brunch: reading a log, going on with a week's events, and serving."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import distgrow
from benchmarks import pages
from benchmarks.daily import described, load
from benchmarks.pages import Results
from benchmarks.peers.search import peer_python
from benchmarks.suite import Job, run_suite
from benchmarks.targets import Goal, goal_table
from benchmarks.tasks import EVALUATED_USERS, SOURCES, WEEK_BEFORE_THE_END, make_task
from benchmarks.timing import ROOT, command, seconds_of
from distgrow.retrieval.run import Run


def reading(data: Path, work: Path) -> dict[str, Any]:
    log, out = data / SOURCES["brunch"], work / "prepared"
    peer = [peer_python("rectools", work), ROOT / "benchmarks/peers/rectools_reading.py", log]
    theirs = [json.loads(subprocess.check_output(peer)) for _ in range(2)]
    ours = seconds_of(lambda: shutil.rmtree(out, ignore_errors=True) or distgrow.prepare(log, out), 0, 2)
    shutil.rmtree(out)
    return {"ours": ours, **min(theirs, key=lambda each: each["whole"])}


def _week(data: Path, work: Path) -> Path:
    """`old` and `new` events, less the last two of some users whose last two are new."""
    if not (folder := work / "brunch-days").exists():
        log = pd.read_parquet(make_task("brunch", data, work) / "events.parquet")
        new, from_end = log.timestamp > WEEK_BEFORE_THE_END, log.groupby("user_id").cumcount(ascending=False)
        users = np.random.default_rng(0).choice(
            log.user_id[new & (from_end == 1)], EVALUATED_USERS, replace=False
        )
        held = log.user_id.isin(users) & (from_end < 2)
        folder.mkdir()
        for name, rows in {
            "old": ~new,
            "new": new & ~held,
            "valid": held & (from_end == 1),
            "test": held & (from_end == 0),
        }.items():
            log[rows].to_parquet(folder / f"{name}.parquet", index=False)
    return folder


def training(name: str, data: Path, work: Path) -> dict[str, Any]:
    task, out = _week(data, work), work / "days" / name
    held_out = "--valid", task / "valid.parquet", "--test", task / "test.parquet"
    arguments = {
        "before": [task / "old.parquet"],
        "retrained": [task / "old.parquet", task / "new.parquet", *held_out],
        "continued": [task / "new.parquet", "--from", work / "days" / "before", *held_out],
    }
    shutil.rmtree(out, ignore_errors=True)
    seconds = command("-m", "distgrow", "train", *arguments[name], "--drop-seen", "--out", out)["seconds"]
    run = Run(out)
    memory = {
        "peak": run.event_log.read()[0][-1]["workers"][0]["peak_bytes"],
        "plan": distgrow.plan(run.data_folder)["memory"],
    }
    if name != "before":
        report = distgrow.evaluate(out)
        return {
            "seconds": seconds,
            "test": report["ndcg@10"],
            "network": report["network"]["ndcg@10"],
            **memory,
        }
    test = pd.read_parquet(task / "test.parquet").set_index("user_id").item_id
    history = pd.concat(pd.read_parquet(task / f"{part}.parquet") for part in ("old", "new", "valid"))
    lists = distgrow.load(out).recommend(history=history[history.user_id.isin(test.index)]).to_pandas()
    hits = lists["rank"][lists.item_id.to_numpy() == test[lists.user_id].to_numpy()]
    return {"seconds": seconds, "test": float((1 / np.log2(hits + 1)).sum() / len(test)), **memory}


def jobs(data: Path, work: Path) -> Iterator[Job]:
    yield "reading", partial(reading, data, work)
    for name in ("before", "retrained", "continued"):
        yield name, partial(training, name, data, work)
    yield "serving", partial(load.measure, work / "days" / "retrained")
    yield "described", partial(described.measure, data)


def _rate(results: Results, name: str) -> float:
    return results["serving"][name]["requests_per_second"] * results["serving"][name]["users"]


def goals(results: Results) -> str:
    read, full, more = results["reading"], results["retrained"], results["continued"]
    batch = results["serving"]["batch_users_per_second"]
    table = goal_table(
        [
            Goal(
                "Reading and preparing, over pandas and RecTools",
                read["ours"] / read["whole"],
                "{:.2f}",
                0.2,
                True,
            ),
            Goal(
                "`--from` on the last week: NDCG@10, over retraining's",
                more["test"] / full["test"],
                "{:.1%}",
                0.98,
            ),
            Goal("Its time, over retraining's", more["seconds"] / full["seconds"], "{:.2f}", 0.1, True),
            Goal(
                "`serve`, one user a request: users/s over the batch rate",
                _rate(results, "busy") / batch,
                "{:.0%}",
                0.5,
            ),
            Goal("The same with 100 users a request", _rate(results, "batches") / batch, "{:.0%}", 0.5),
            Goal(
                "`plan`'s error on the retraining's memory",
                abs(full["plan"] / full["peak"] - 1),
                "{:.0%}",
                0.15,
                True,
            ),
        ]
    )
    return (
        f"{table}\n\n`prepare` reads the raw log of 22 million events and stores it in {read['ours']:.1f} s. "
        f"pandas and RecTools take {read['dataset']:.1f} s to a `Dataset`,\nand {read['whole']:.1f} s to "
        "what SASRec trains on. Imports are left out on both sides."
    )


def continuing(results: Results) -> str:
    names = {"before": "Last week's model, as it is", "retrained": "Retrained", "continued": "`--from`"}
    rows = (
        [
            label,
            f"{r['seconds']:.0f} s" if name != "before" else "",
            f"{r['test']:.4f}",
            f"{r['network']:.4f}" if "network" in r else "",
        ]
        for name, label in names.items()
        for r in [results[name]]
    )
    return pages.table(["Model", "Whole command", "Test NDCG@10", "Network alone"], rows)


def serving(results: Results) -> str:
    def times(found: Results, status: str) -> list[str]:
        return [f"{1000 * seconds:,.1f} ms" for seconds in found[status]] if status in found else ["", ""]

    rows = (
        [
            found["connections"],
            found["users"],
            f"{found['requests_per_second']:,.0f}",
            f"{_rate(results, name):,.0f}",
            *times(found, "200"),
            *times(found, "503"),
        ]
        for name in load.LOADS
        for found in [results["serving"][name]]
    )
    header = (
        "Connections",
        "Users a request",
        "Requests/s",
        "Users/s",
        "p50",
        "p99",
        "p50 of a 503",
        "p99 of a 503",
    )
    rate = results["serving"]["batch_users_per_second"]
    return f"{pages.table(header, rows)}\n\nIn the same run, batch recommendation does {rate:,.0f} users/s."


def vectors(results: Results) -> str:
    found = results["described"]
    names = {
        "among": "HR@10 among the held-out items",
        "likeness": "The same, by the cosine with the user's last items alone",
        "chance": "The same, by chance",
        "open": "HR@20 among all items, which is zero without vectors",
        "with": "NDCG@10 on the other items, with vectors",
        "without": "The same without",
    }
    return pages.table(
        ["Measure", "Result"], ([label, f"{found[name]:.3f}"] for name, label in names.items())
    )


def write(folder: Path) -> None:
    pages.rewrite(ROOT / "docs" / "daily.md", pages.read_results(folder), goals, continuing, serving, vectors)


if __name__ == "__main__":
    run_suite("benchmarks.daily", __doc__, "daily", jobs, write)
