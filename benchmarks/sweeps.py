"""The cost of the default sweep, and of a random search whose 16 trials all run to their end, on Beauty."""

import shutil
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from benchmarks import pages
from benchmarks.pages import Results
from benchmarks.suite import Job, run_suite
from benchmarks.tasks import make_task
from benchmarks.timing import ROOT, command
from distgrow.storage import files
from distgrow.tuning.sweep import FINISHED, Sweep

SWEEPS = {"random": ("--search=random", "--no-pruning"), "default": ()}
HEADER = (
    "Sweep",
    "Finished trials",
    "Time",
    "Overhead",
    "The defaults",
    "Best other trial",
    "Winner on test",
)


def measure(name: str, data: Path, work: Path) -> Results:
    log = make_task("beauty", data, work) / "events.parquet"
    folder = work / f"sweep-{name}"
    shutil.rmtree(folder, ignore_errors=True)
    timed = command("-m", "distgrow", "tune", log, "--split=leave-one-out", "--out", folder, *SWEEPS[name])
    sweep = Sweep(folder)
    return {
        "seconds": timed["seconds"],
        "at_once": torch.get_num_threads(),
        "trials": [asdict(trial) for trial in sweep.trials()],
        "test": files.read_json(sweep.best / "metrics.json")["ndcg@10"],
    }


def jobs(data: Path, work: Path) -> Iterator[Job]:
    for name in SWEEPS:
        yield name, partial(measure, name, data, work)


def _overhead(sweep: Results) -> float:
    """The time in which a core is in no trial, over the time in trials."""
    in_trials = sum(trial["seconds"] for trial in sweep["trials"])
    return sweep["seconds"] * sweep["at_once"] / in_trials - 1


def _row(name: str, sweep: Results) -> list[str]:
    scores = [trial["score"] for trial in sweep["trials"] if trial["status"] == FINISHED]
    defaults, *others = scores
    return [
        name,
        str(len(scores)),
        f"{sweep['seconds']:.0f} s",
        f"{_overhead(sweep):.0%}",
        f"{defaults:.4f}",
        f"{max(others):.4f}" if others else "none finished",
        f"{sweep['test']:.4f}",
    ]


def sweeps(results: Results) -> str:
    return pages.table(HEADER, [_row(name, results[name]) for name in SWEEPS])


def write(folder: Path) -> None:
    pages.rewrite(ROOT / "docs" / "tuning.md", pages.read_results(folder), sweeps)


if __name__ == "__main__":
    run_suite("benchmarks.sweeps", __doc__, "sweeps", jobs, write)
