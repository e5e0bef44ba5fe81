"""Run a function of (run, team) on workers: in this process, on a private Ray cluster, or on the user's.

Ray runs under a driver process of its own. So its environment, its output and its signal handlers stay out
of the caller, and it starts up while the caller is still partitioning the catalog.
"""

import contextlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch

from distgrow.catalog.team import Team
from distgrow.errors import UserError, WorkerError
from distgrow.launch.job import Job
from distgrow.launch.private import kill_descendants, private_environment
from distgrow.run.folder import Run


def cluster_address(address: str | None) -> str | None:
    """The given address, or inside `ray job submit` the job's own cluster."""
    if address is None and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        return os.environ.get("RAY_ADDRESS", "auto")
    return address


def local_workers(workers: int | None, device: str, long_job: bool) -> tuple[int, str]:
    """How many workers this machine gets, and their device."""
    gpus = torch.cuda.device_count() if device != "cpu" else 0
    if (gpus or device == "cuda") and (workers or 1) > gpus:
        raise UserError(
            f"{workers or 1} GPU workers were asked for, but this machine has {gpus} GPUs. "
            "Ask for fewer, or use --set train.device=cpu."
        )
    if gpus:
        return workers or gpus, "cuda"
    # A few threads beat as many processes, and only a long job repays Ray's start-up.
    return workers or (min(max(1, torch.get_num_threads() // 4), 8) if long_job else 1), "cpu"


def check_machine(workers: int | None, device: str, address: str | None) -> None:
    """Refuse a local job that asks for GPUs that are not there, before anything is written."""
    if cluster_address(address) is None:
        local_workers(workers, device, long_job=False)


@contextlib.contextmanager
def launched(
    function: str, run: Run, workers: int | None, device: str, address: str | None, long_job: bool = False
) -> Iterator[Callable[[], dict[str, Any]]]:
    """Start what the workers need, and yield a call that runs them and returns the first one's result."""
    address, threads = cluster_address(address), 1
    if address is None:
        workers, device = local_workers(workers, device, long_job)
        threads = max(1, torch.get_num_threads() // workers)
        if workers == 1:
            team = Team(torch.device("cuda", torch.cuda.current_device())) if device == "cuda" else Team()
            yield lambda: pkgutil.resolve_name(function)(run, team)
            return
    # Ray's sockets live here, and a socket's path has room for about a hundred bytes.
    short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 24 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="dg-", dir=short, ignore_cleanup_errors=True) as scratch:
        job = Job(function, str(run.path), workers, device, address, scratch, threads, os.environ.get("HOME"))
        with _driver(job, run.log) as driver:
            yield lambda: _outcome(driver, run.log)


@contextlib.contextmanager
def _driver(job: Job, log: Path) -> Iterator[subprocess.Popen[str]]:
    with log.open("a") as chatter:
        driver = subprocess.Popen(
            [sys.executable, "-P", "-m", "distgrow.launch.driver", json.dumps(asdict(job))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=chatter,
            text=True,
            env=private_environment(Path(job.scratch)) if job.address is None else None,
            start_new_session=True,  # Ctrl-C is for the caller, who turns it into a checkpoint
        )
    try:
        yield driver
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(driver.pid).suspend()  # or it might start more of Ray behind the sweep
        kill_descendants(driver.pid)
        driver.kill()
        driver.communicate()


def _outcome(driver: subprocess.Popen[str], log: Path) -> dict[str, Any]:
    assert driver.stdin is not None and driver.stdout is not None
    with contextlib.suppress(BrokenPipeError):  # it may have refused the job already
        os.write(driver.stdin.fileno(), b"\n")
    outcome = json.loads(driver.stdout.readline() or '{"failure": "Ray\'s driver died."}')
    if "mistake" in outcome:
        raise UserError(outcome["mistake"])
    if "failure" in outcome:
        raise WorkerError(f"A worker failed: {outcome['failure']}\nThe details are in {log}.")
    return dict(outcome["result"])
