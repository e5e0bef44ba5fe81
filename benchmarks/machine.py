"""What this machine can do at best: its matrix-multiply rate, and bare start-up times."""

import platform
import re
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import command, finish, matmul_flops, python, seconds_of
from distgrow.catalog.team import Team
from distgrow.launch.launcher import launched
from distgrow.run.folder import Run
from distgrow.training.step import precision_of


def measure() -> dict[str, Any]:
    cpu = torch.device("cpu")
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": f"{torch.get_num_threads()} cores of {names[0] if names else platform.machine()}",
        "versions": {name: version(name) for name in ("torch", "ray", "deepspeed", "numba")},
        "matmul_flops": matmul_flops(cpu, precision_of("auto", cpu)),
        "fp32_matmul_flops": matmul_flops(cpu, torch.float32),
        "help_seconds": seconds_of(lambda: finish(python("-m", "distgrow", "--help")), 1),
        "pyarrow_seconds": seconds_of(lambda: finish(python("-c", "import pyarrow")), 1),
        "bare_start_seconds": command("-m", "benchmarks.machine")["seconds"],
    }


def one_bare_step(run: Run, team: Team) -> dict[str, Any]:
    from distgrow.training.engine import deepspeed_engine
    from distgrow.training.optimizer import DenseOptimizer

    layer = torch.nn.Linear(2, 2)
    engine = deepspeed_engine(layer, DenseOptimizer(layer), team)
    engine.backward(engine(torch.ones(2)).sum())
    engine.step()
    return {}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        empty = Run(Path(folder))
        empty.manifest.touch()
        with launched(empty, 2, "cpu", None) as launch:
            launch("benchmarks.machine:one_bare_step")
