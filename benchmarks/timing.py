"""Clocks for calls and for whole commands."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parents[1]


def seconds_of(call: Callable[[], Any], budget: float = 2.0, least: int = 3) -> float:
    """The median time of a call, after one to warm up."""
    times: list[float] = []
    while len(times) <= least or sum(times[1:]) < budget:
        began = time.perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def matmul_flops(device: torch.device, precision: torch.dtype, size: int = 2048) -> float:
    square = torch.randn(size, size, device=device).to(precision)
    return 2 * size**3 / seconds_of(lambda: square @ square, 1)


def python(*arguments: Any, **environment: str) -> subprocess.Popen[str]:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def finish(process: subprocess.Popen[str]) -> str:
    output = process.communicate()[0]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return output


def command(*arguments: Any, memory: bool = False, **environment: str) -> dict[str, Any]:
    """Run `python ...`: its start, its duration, its output, and the peak PSS of all its processes."""
    began, process, peak = time.time(), python(*arguments, **environment), 0
    while memory and process.poll() is None:
        import psutil

        with contextlib.suppress(psutil.Error):
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
    output = finish(process)
    return {"began": began, "seconds": time.time() - began, "output": output, "peak_pss_gib": peak / 2**30}
