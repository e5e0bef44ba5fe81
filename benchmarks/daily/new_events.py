"""Brunch's last week as new events: the old model as it is, retrained, and continued with `train --from`."""

from pathlib import Path

import numpy as np
import pandas as pd

import distgrow
from benchmarks.pages import Results
from benchmarks.runs import fresh, logged_events
from benchmarks.tasks import EVALUATED_USERS, WEEK_BEFORE_THE_END, make_task
from benchmarks.timing import command
from distgrow.retrieval.run import Run

_FLAGS = ("--drop-seen", "--ties=order")


def run_folder(name: str, work: Path) -> Path:
    return work / "days" / name


def _task(data: Path, work: Path) -> Path:
    """A folder with `old`, `new`, `valid` and `test` events.

    The last two hold the final two events of a sample of users, for whom both events are new.
    """
    folder = work / "brunch-days"
    if folder.exists():
        return folder
    log = pd.read_parquet(make_task("brunch", data, work) / "events.parquet")
    is_new = log.timestamp > WEEK_BEFORE_THE_END
    from_end = log.groupby("user_id").cumcount(ascending=False)
    eligible = log.user_id[is_new & (from_end == 1)]
    users = np.random.default_rng(0).choice(eligible, EVALUATED_USERS, replace=False)
    is_held_out = log.user_id.isin(users) & (from_end < 2)
    parts = {
        "old": ~is_new,
        "new": is_new & ~is_held_out,
        "valid": is_held_out & (from_end == 1),
        "test": is_held_out & (from_end == 0),
    }
    folder.mkdir()
    for name, rows in parts.items():
        log[rows].to_parquet(folder / f"{name}.parquet", index=False)
    return folder


def _train(out: Path, *arguments: str | Path) -> Results:
    """The command's time, and its peak memory beside the estimate of `plan`."""
    timed = command("-m", "distgrow", "train", *arguments, *_FLAGS, "--out", fresh(out))
    run = Run(out)
    (worker, *_) = logged_events(run, "usage")[-1]["workers"]
    return {
        "seconds": timed["seconds"],
        "peak": worker["peak_bytes"],
        "plan": distgrow.plan(run.data_folder)["memory"],
    }


def _train_and_test(out: Path, task: Path, *arguments: str | Path) -> Results:
    result = _train(out, *arguments, "--valid", task / "valid.parquet", "--test", task / "test.parquet")
    report = distgrow.evaluate(out)
    return result | {"test": report["ndcg@10"], "network": report["network"]["ndcg@10"]}


def before(data: Path, work: Path) -> Results:
    """The model of the old events. It is tested with the new events in its users' histories."""
    task = _task(data, work)
    out = run_folder("before", work)
    result = _train(out, task / "old.parquet")

    targets = pd.read_parquet(task / "test.parquet").set_index("user_id").item_id
    history = pd.concat(pd.read_parquet(task / f"{part}.parquet") for part in ("old", "new", "valid"))
    history = history[history.user_id.isin(targets.index)]
    lists = distgrow.load(out).recommend(history=history).to_pandas()
    is_hit = lists.item_id.to_numpy() == targets[lists.user_id].to_numpy()
    gains = 1 / np.log2(lists["rank"][is_hit] + 1)
    return result | {"test": float(gains.sum() / len(targets))}


def retrained(data: Path, work: Path) -> Results:
    task = _task(data, work)
    return _train_and_test(run_folder("retrained", work), task, task / "old.parquet", task / "new.parquet")


def continued(data: Path, work: Path) -> Results:
    task = _task(data, work)
    parent = run_folder("before", work)
    return _train_and_test(run_folder("continued", work), task, task / "new.parquet", "--from", parent)
