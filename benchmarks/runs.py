"""distgrow as a user runs it: whole commands, timed from outside."""

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.pages import Results
from benchmarks.timing import Timed, command, finish, python
from distgrow.launch.private import kill_descendants, private_environment
from distgrow.retrieval.run import Run
from distgrow.training.checkpoint import read_state

_FROM_PYTHON = """
import sys, distgrow
task, out = sys.argv[1:]
distgrow.train(f"{task}/train.parquet", out, {"data.keep_seen": False},
               valid=f"{task}/valid.parquet", test=f"{task}/test.parquet")
"""
_WARM_UP_REPORTS = 2  # of progress, which a steady rate leaves out


def fresh(folder: Path) -> Path:
    """The path, with whatever was there removed."""
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def logged_events(run: Run, kind: str | None = None) -> list[Results]:
    """What a run's workers logged, of one kind or of all."""
    events, _ = run.event_log.read()
    return [event for event in events if kind in (None, event["event"])]


def steady_progress(run: Run) -> list[Results]:
    return logged_events(run, "progress")[_WARM_UP_REPORTS:]


def _stages(run: Run, began: float) -> dict[str, float]:
    """The seconds of each stage, by the times of the run's files and events."""
    read = (run.path / "split.safetensors").stat().st_mtime
    partitioned = (run.path / "partition.safetensors").stat().st_mtime
    started = logged_events(run, "start")[0]["time"]
    saving = 0.0
    for before, event in itertools.pairwise(logged_events(run)):
        if event["event"] == "checkpoint":
            saving += event["time"] - before["time"]
    return {
        "imports and reading": read - began,
        "partition": partitioned - read,
        "starting workers": started - partitioned,
        "training": read_state(run).seconds,
        "validation": sum(event["seconds"] for event in logged_events(run, "validation")),
        "checkpoints": saving,
        "transition memory": sum(event["seconds"] for event in logged_events(run, "memory")),
    }


def _result(timed: Timed, out: Path) -> Results:
    """A trained run's result, with the keys of a peer's. Its clock, unlike a peer's, never stops."""
    run = Run(out)
    state = read_state(run)
    curve = [
        {"seconds": event["time"] - timed["began"], "valid_ndcg": event["metrics"]["ndcg@10"]}
        for event in logged_events(run, "validation")
    ]
    evaluated = command("-m", "distgrow", "evaluate", out, "--json")
    return {
        "workers": logged_events(run, "start")[0]["workers"],
        "seconds": timed["seconds"],
        "peak_pss_gib": timed["peak_pss_gib"],
        "targets_per_second": state.targets / state.seconds,
        "curve": curve,
        "stages": _stages(run, timed["began"]),
        "evaluate_seconds": evaluated["seconds"],
        "test": json.loads(evaluated["output"]),
    }


def _contest_arguments(task: Path, out: Path) -> list[str | Path]:
    held_out = ["--valid", task / "valid.parquet", "--test", task / "test.parquet", "--drop-seen"]
    return ["-m", "distgrow", "train", task / "train.parquet", *held_out, "--out", out]


def contest(task: Path, out: Path) -> Results:
    """Train at the default settings, on the files that the peers get."""
    return _result(command(*_contest_arguments(task, fresh(out))), out)


def contest_from_python(task: Path, out: Path) -> Results:
    return _result(command("-c", _FROM_PYTHON, task, fresh(out)), out)


def contest_as_job(task: Path, out: Path) -> Results:
    """The same through `ray job submit`, to a private cluster that is already up."""
    ray = Path(sys.executable).with_name("ray")
    start = [ray, "start", "--head", "--block", "--object-store-memory=100000000"]
    submit = ["-m", "ray.scripts.scripts", "job", "submit", "--address", "http://127.0.0.1:8265"]
    job = [sys.executable, *_contest_arguments(task, fresh(out))]
    with tempfile.TemporaryDirectory(prefix="dg-", dir="/tmp") as folder:
        environment = private_environment(Path(folder)) | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(start, env=environment, stdout=subprocess.PIPE, text=True) as head:
            try:
                if not any("Ray runtime started" in line for line in head.stdout):
                    raise RuntimeError("Ray's head did not start")
                timed = command(*submit, "--", *job, **environment)
            finally:
                kill_descendants(head.pid)
                head.kill()
    return _result(timed, out)


def on_two_workers(task: Path, out: Path, *options: str) -> Results:
    """Train leave-one-out, so that every user is tested, and watch the memory."""
    arguments = [task / "sequences.parquet", "--out", fresh(out), "--split=leave-one-out", "--workers=2"]
    return _result(command("-m", "distgrow", "train", *arguments, *options, memory=True), out)


def _steady_rate(run: Run) -> float:
    progress = steady_progress(run)
    return sum(event["targets"] for event in progress) / sum(event["seconds"] for event in progress)


def scaling(trained: Path, work: Path, steps: int = 100) -> dict[str, float]:
    """Targets a second of one single-core worker, of two that share a run, and of two that do not."""

    def total_rate(runs: int, workers: int) -> float:
        copies = [fresh(work / f"scaling-{number}") for number in range(runs)]
        for copy in copies:  # the partition is kept, and the weights are not
            shutil.copytree(trained, copy, ignore=shutil.ignore_patterns("checkpoints", "progress.jsonl"))
        options = [f"--workers={workers}", f"--set=train.max_steps={steps}", "--set=model.memory=false"]
        processes = [
            python(
                "-m",
                "distgrow",
                "train",
                copy / "data",
                "--out",
                copy,
                *options,
                OMP_NUM_THREADS=str(workers),
            )
            for copy in copies
        ]
        for process in processes:
            finish(process)
        return sum(_steady_rate(Run(copy)) for copy in copies)

    return {
        "one": total_rate(runs=1, workers=1),
        "two": total_rate(runs=1, workers=2),
        "independent": total_rate(runs=2, workers=1),
    }
