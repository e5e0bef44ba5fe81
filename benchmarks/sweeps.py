"""The default sweep against a random search whose 16 trials all run to their end, on Beauty."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import pages
from benchmarks.pages import Results
from benchmarks.suite import Job, run_suite
from benchmarks.targets import Goal, goal_table
from benchmarks.tasks import make_task
from benchmarks.timing import ROOT, command
from distgrow.storage import files
from distgrow.tuning.sweep import FINISHED, Sweep

SWEEPS = {"random": ("--search=random", "--no-pruning"), "default": ()}


def measure(name: str, data: Path, work: Path) -> dict[str, Any]:
    log, sweep = make_task("beauty", data, work) / "events.parquet", Sweep(work / f"sweep-{name}")
    shutil.rmtree(sweep.path, ignore_errors=True)
    timed = command(
        "-m", "distgrow", "tune", log, "--split=leave-one-out", "--out", sweep.path, *SWEEPS[name]
    )
    trials = list(map(asdict, sweep.trials()))
    for trial in trials:  # on the command's clock
        trial["ended"] = (sweep.path / "trials" / f"{trial['number']:04d}.json").stat().st_mtime - timed[
            "began"
        ]
    test = files.read_json(sweep.best / "metrics.json")["ndcg@10"]
    return {"seconds": timed["seconds"], "at_once": torch.get_num_threads(), "trials": trials, "test": test}


def jobs(data: Path, work: Path) -> Iterator[Job]:
    return ((name, partial(measure, name, data, work)) for name in SWEEPS)


def _finished(sweep: Results) -> list[Results]:
    return [trial for trial in sweep["trials"] if trial["status"] == FINISHED]


def _overhead(sweep: Results) -> float:
    return sweep["seconds"] * sweep["at_once"] / sum(trial["seconds"] for trial in sweep["trials"]) - 1


def sweeps(results: Results) -> str:
    best = {name: max(trial["score"] for trial in _finished(results[name])) for name in SWEEPS}
    rows = (
        [
            name, len(_finished(sweep)), f"{sweep['seconds']:.0f} s", f"{_overhead(sweep):.0%}",
            f"{sweep['trials'][0]['score']:.4f}", f"{max(t['score'] for t in _finished(sweep)[1:]):.4f}",
            f"{sweep['test']:.4f}",
        ]
        for name, sweep in ((name, results[name]) for name in SWEEPS)
    )  # fmt: skip
    goals = (
        Goal(
            "The default sweep's best, over the random search's",
            best["default"] / best["random"],
            "{:.3f}",
            1,
        ),
        Goal(
            "Its time, over the random search's",
            results["default"]["seconds"] / results["random"]["seconds"],
            "{:.2f}",
            1 / 3,
            True,
        ),
        Goal("Its overhead", _overhead(results["default"]), "{:.0%}", 0.15, True),
    )
    header = (
        "Sweep",
        "Finished trials",
        "Time",
        "Overhead",
        "The defaults",
        "Best other trial",
        "Winner on test",
    )
    return f"{pages.table(header, rows)}\n\n{goal_table(goals)}"


def write(folder: Path) -> None:
    pages.rewrite(ROOT / "docs" / "tuning.md", pages.read_results(folder), sweeps)


if __name__ == "__main__":
    run_suite("benchmarks.sweeps", __doc__, "sweeps", jobs, write)
