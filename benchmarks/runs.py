"""distgrow as a user runs it: whole commands, timed from outside."""

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.timing import command, finish, python
from distgrow.launch.private import kill_descendants, private_environment
from distgrow.retrieval.run import Run
from distgrow.training.checkpoint import read_state

_FROM_PYTHON = """
import sys, distgrow
task, out = sys.argv[1:]
distgrow.train(f"{task}/train.parquet", out, {"data.keep_seen": False},
               valid=f"{task}/valid.parquet", test=f"{task}/test.parquet")
"""


def _fresh(out: Path) -> Path:
    shutil.rmtree(out, ignore_errors=True)
    return out


def _record(timed: dict[str, Any], out: Path) -> dict[str, Any]:
    """The run in the peers' terms. Unlike theirs, its clock runs on during validation and checkpoints."""
    run, began = Run(out), timed["began"]
    events, state = run.event_log.read()[0], read_state(run)
    validations = [event for event in events if event["event"] == "validation"]
    saving = [b["time"] - a["time"] for a, b in itertools.pairwise(events) if b["event"] == "checkpoint"]
    read, partitioned = (
        (out / name).stat().st_mtime - began for name in ("split.safetensors", "partition.safetensors")
    )
    evaluated = command("-m", "distgrow", "evaluate", out, "--json")
    start = next(event for event in events if event["event"] == "start")
    return {
        "workers": start["workers"],
        "seconds": timed["seconds"],
        "peak_pss_gib": timed["peak_pss_gib"],
        "targets_per_second": state.targets / state.seconds,
        "curve": [{"seconds": e["time"] - began, "valid_ndcg": e["metrics"]["ndcg@10"]} for e in validations],
        "stages": {
            "imports and reading": read,
            "partition": partitioned - read,
            "starting workers": start["time"] - began - partitioned,
            "training": state.seconds,
            "validation": sum(event["seconds"] for event in validations),
            "checkpoints": sum(saving),
            "transition memory": sum(event["seconds"] for event in events if event["event"] == "memory"),
        },
        "evaluate_seconds": evaluated["seconds"],
        "test": json.loads(evaluated["output"]),
    }


def _contest(task: Path, out: Path) -> tuple[Any, ...]:
    held_out = "--valid", task / "valid.parquet", "--test", task / "test.parquet", "--drop-seen"
    return "-m", "distgrow", "train", task / "train.parquet", *held_out, "--out", _fresh(out)


def contest(task: Path, out: Path) -> dict[str, Any]:
    """Default settings, on the files that the peers get."""
    return _record(command(*_contest(task, out)), out)


def contest_from_python(task: Path, out: Path) -> dict[str, Any]:
    return _record(command("-c", _FROM_PYTHON, task, _fresh(out)), out)


def contest_as_job(task: Path, out: Path) -> dict[str, Any]:
    """Through `ray job submit`, to a private cluster that is already up."""
    ray = Path(sys.executable).with_name("ray")
    with tempfile.TemporaryDirectory(prefix="dg-", dir="/tmp") as scratch:
        environment = private_environment(Path(scratch)) | {"PYTHONUNBUFFERED": "1"}
        start = [ray, "start", "--head", "--block", "--object-store-memory=100000000"]
        with subprocess.Popen(start, env=environment, stdout=subprocess.PIPE, text=True) as head:
            try:
                next(line for line in head.stdout if "Ray runtime started" in line)
                submit = "-m", "ray.scripts.scripts", "job", "submit", "--address", "http://127.0.0.1:8265"
                timed = command(*submit, "--", sys.executable, *_contest(task, out), **environment)
            finally:
                kill_descendants(head.pid)
                head.kill()
    return _record(timed, out)


def leave_one_out(task: Path, out: Path, *options: str) -> dict[str, Any]:
    """On two workers, with every user tested."""
    arguments = (
        task / "events.parquet",
        "--out",
        _fresh(out),
        "--split",
        "leave-one-out",
        "--workers",
        2,
        *options,
    )
    return _record(command("-m", "distgrow", "train", *arguments, memory=True), out)


def scaling(trained: Path, work: Path, steps: int = 100) -> dict[str, float]:
    """Targets a second of one single-core worker, of two that share a run, and of two that do not."""

    def rate(runs: int, workers: int) -> float:
        copies = [_fresh(work / f"scaling-{number}") for number in range(runs)]
        for copy in copies:  # the partition is kept, and the weights are not
            shutil.copytree(trained, copy, ignore=shutil.ignore_patterns("checkpoints", "progress.jsonl"))
        options = "--workers", workers, "--set", f"train.max_steps={steps}", "--set", "model.memory=false"
        threads = {"OMP_NUM_THREADS": str(workers)}
        for process in [
            python("-m", "distgrow", "train", c / "data", "--out", c, *options, **threads) for c in copies
        ]:
            finish(process)
        return sum(_steady_rate(Run(copy)) for copy in copies)

    return {"one": rate(1, 1), "two": rate(1, 2), "independent": rate(2, 1)}


def _steady_rate(run: Run) -> float:
    events = run.event_log.read()[0]
    steady = [event for event in events if event["event"] == "progress"][2:]
    return sum(event["targets"] for event in steady) / sum(event["seconds"] for event in steady)
