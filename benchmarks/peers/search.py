"""Each peer's candidate settings, the short search among them, and the long run with the winner."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.peers.protocol import Settings

ROOT = Path(__file__).resolve().parents[2]
MODULES = {"rectools": "rectools_models", "replay": "replay_models"}


@dataclass(frozen=True)
class Budget:
    """The time that a contestant gets on a task, in seconds."""

    trial: float  # of training, for each candidate
    run: float  # on the clock of the long run
    every: float  # between its validations
    patience: int | None = None  # validations without gain that end it


BUDGETS = {
    "brunch": Budget(trial=45, run=1800, every=300),
    "beauty": Budget(trial=20, run=300, every=15, patience=3),
    "ml-1m": Budget(trial=15, run=180, every=30),
}
# The baseline lets its learning rate fall over the whole run, so a longer run is not simply a better one.
BASELINE_BUDGETS = {
    "brunch": Budget(trial=25, run=360, every=60),
    "beauty": Budget(trial=8, run=30, every=5),
    "ml-1m": Budget(trial=8, run=60, every=10),
}
# Toys is kept out of all tuning: it runs with what wins on Beauty.
TUNED_ON = {"toys": "beauty"}
# A trial ends inside its first epoch, so it cannot show the worth of more data. In half an hour a peer
# would pass over the ends of the histories many times, so the long run gets the whole of them.
LONG_RUN_SETTINGS: dict[str, Settings] = {"brunch": {"windows": True}}

_FAST = {"reuse_memory": True, "fused_adam": True}
_BRUNCH = _FAST | {"dropout": 0.0, "decay": True, "lr": 4e-3}
# Most Amazon histories are shorter than ten events, and RecTools pays for every padded position.
_BEAUTY = _FAST | {"history": 10, "windows": True, "dropout": 0.3, "lr": 3e-3}
_MOVIES = _FAST | {"windows": True, "dropout": 0.1, "decay": True, "lr": 5e-3, "batch_size": 64}
CANDIDATES: dict[str, dict[str, list[Settings]]] = {
    "rectools": {
        "brunch": [
            _BRUNCH | {"negatives": 32},
            _BRUNCH | {"negatives": 32, "model": "esasrec"},
        ],
        "beauty": [
            _BEAUTY | {"negatives": 64},
            _BEAUTY | {"negatives": 64, "model": "esasrec"},
            _BEAUTY | {"loss": "softmax", "bf16": True},
        ],
        "ml-1m": [
            _MOVIES | {"negatives": 64, "model": "esasrec"},
            _MOVIES | {"loss": "softmax", "bf16": True},
        ],
    },
    "replay": {
        "brunch": [
            _BRUNCH | {"negatives": 4096, "bf16": True, "popularity": 0.4, "lr": 1e-2, "batch_size": 256},
            _BRUNCH | {"negatives": 64, "shared": False},
            _BRUNCH | {"negatives": 128, "shared": False, "lr": 1e-2, "bf16": True},
        ],
    },
    "baseline": {
        "brunch": [
            {"layers": 1, "negatives": 1024},
            {"layers": 1, "negatives": 1024, "batch": 2048},
            {"layers": 1, "negatives": 1024, "batch": 2048, "dim": 128},
        ],
        "beauty": [
            {"batch": 2048, "dropout": 0.4, "negatives": 1024},
            {"batch": 2048, "dropout": 0.4, "negatives": 256, "prior": 0.0},
        ],
        "ml-1m": [{"batch": 4096, "dropout": 0.2, "negatives": negatives} for negatives in (256, 1024)],
    },
}


def peer_python(peer: str, work: Path) -> Path:
    """Each installed peer needs an environment of its own."""
    if peer not in MODULES:
        return Path(sys.executable)
    python = work / "envs" / peer / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        requirements = ROOT / "benchmarks" / "peers" / f"requirements-{peer}.txt"
        for what in ([f"torch=={version('torch').split('+')[0]}"], ["-r", requirements]):
            subprocess.run([python, "-m", "pip", "install", "-q", *what], check=True)
    return python


def run_once(
    module: str, task_dir: Path, python: Path, out: Path, settings: Settings, *options: str
) -> dict[str, Any]:
    """Run `benchmarks.peers.<module>` with the protocol's `options`, unless `out` holds a finished run."""
    if not (out.exists() and json.loads(out.read_text())["finished"]):
        # These variables force OpenBLAS onto kernels for another processor.
        env = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
        command = [python.absolute(), "-m", f"benchmarks.peers.{module}", task_dir.absolute(), *options]
        command += ["--settings", json.dumps(settings), "--out", out.absolute()]
        subprocess.run(command, cwd=ROOT, env=env, check=True)
    return json.loads(out.read_text())


def search(
    peer: str, task_dir: Path, python: Path, results_dir: Path, budget: Budget, candidates: list[Settings]
) -> Settings:
    """Give each candidate a short trial, and return the settings with the best validation NDCG."""
    options = ["--seconds", str(budget.trial), "--after-setup"]
    trials = []
    for number, settings in enumerate(candidates, 1):
        out = results_dir / task_dir.name / f"{peer}-trial{number}.json"
        trials.append(run_once(MODULES.get(peer, peer), task_dir, python, out, settings, *options))
    return max(trials, key=lambda trial: max(point["valid_ndcg"] for point in trial["curve"]))["settings"]


def search_and_run(
    peer: str,
    task_dir: Path,
    python: Path,
    results_dir: Path,
    long_run: bool = True,
) -> dict[str, Any] | None:
    """Search, then run the winner into `results_dir/<task>/<peer>.json` and return that result.

    Finished runs are reused.
    A task in `TUNED_ON` needs the task that it borrows its settings from in the same parent folder.
    """
    tuning_task = TUNED_ON.get(task_dir.name, task_dir.name)
    budget = (BUDGETS if peer in MODULES else BASELINE_BUDGETS)[tuning_task]
    candidates = CANDIDATES[peer][tuning_task]
    settings = search(peer, task_dir.with_name(tuning_task), python, results_dir, budget, candidates)
    if not long_run:
        return None
    if peer in MODULES:
        settings |= LONG_RUN_SETTINGS.get(tuning_task, {})
    options = ["--seconds", str(budget.run), "--every", str(budget.every), "--recommend"]
    if budget.patience:
        options += ["--patience", str(budget.patience)]
    out = results_dir / task_dir.name / f"{peer}.json"
    return run_once(MODULES.get(peer, peer), task_dir, python, out, settings, *options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=CANDIDATES)
    parser.add_argument("task", type=Path, help="a folder written by benchmarks.tasks.make_task")
    parser.add_argument("python", type=Path, help="the interpreter of the peer's environment")
    parser.add_argument("results", type=Path)
    parser.add_argument("--search-only", action="store_true")
    args = parser.parse_args()
    search_and_run(args.peer, args.task, args.python, args.results, long_run=not args.search_only)


if __name__ == "__main__":
    main()
