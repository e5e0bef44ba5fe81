"""Clocks for calls and for whole commands."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import torch

ROOT = Path(__file__).parents[1]
_MEMORY_POLL_SECONDS = 2


class Timed(TypedDict):
    """What was measured of one command."""

    began: float  # seconds since the epoch
    seconds: float
    output: str
    peak_pss_gib: float  # of all its processes; zero unless it was asked for


def seconds_of(call: Callable[[], object], budget: float = 2.0, least: int = 3) -> float:
    """The median time of a call, after one to warm up. It is timed `least` times, or for `budget` seconds."""

    def once() -> float:
        began = time.perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - began

    once()
    times: list[float] = []
    while len(times) < least or sum(times) < budget:
        times.append(once())
    return statistics.median(times)


def matmul_flops(device: torch.device, precision: torch.dtype, size: int = 2048) -> float:
    """The FLOP/s of a product of square matrices."""
    square = torch.randn(size, size, device=device).to(precision)
    return 2 * size**3 / seconds_of(lambda: square @ square, 1)


def python(*arguments: object, **environment: str) -> subprocess.Popen[str]:
    """Start `python ...` in the project's root."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
    )


def finish(process: subprocess.Popen[str]) -> str:
    """Wait for a process to succeed, and return its output."""
    output, _ = process.communicate()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return output


def _peak_pss(process: subprocess.Popen[str]) -> int:
    """Watch a process and its descendants until it ends, and return their largest total PSS in bytes."""
    import psutil  # the GPU benchmark imports this module on machines without it

    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            family = [parent, *parent.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_MEMORY_POLL_SECONDS)
    return peak


def command(*arguments: object, memory: bool = False, **environment: str) -> Timed:
    """Run `python ...` to its end. With `memory`, watch its memory too."""
    began = time.time()
    process = python(*arguments, **environment)
    peak = _peak_pss(process) if memory else 0
    output = finish(process)
    return Timed(began=began, seconds=time.time() - began, output=output, peak_pss_gib=peak / 2**30)
