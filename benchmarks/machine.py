"""What this machine can do at best: its matrix-multiply rate, and bare start-up times."""

import platform
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.pages import Results
from benchmarks.timing import command, finish, matmul_flops, python, seconds_of
from distgrow.distributed.communicator import Communicator
from distgrow.launch.worker_group import worker_group
from distgrow.retrieval.run import Run
from distgrow.training.engine import DeepSpeedOptimizer
from distgrow.training.step import precision_of


def measure() -> Results:
    cpu = torch.device("cpu")
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = models[0] if models else platform.machine()
    return {
        "cpu": f"{torch.get_num_threads()} cores of {processor}",
        "versions": {name: version(name) for name in ("torch", "ray", "deepspeed", "numba")},
        "matmul_flops": matmul_flops(cpu, precision_of("auto", cpu)),
        "fp32_matmul_flops": matmul_flops(cpu, torch.float32),
        "help_seconds": seconds_of(lambda: finish(python("-m", "distgrow", "--help")), 1),
        "pyarrow_seconds": seconds_of(lambda: finish(python("-c", "import pyarrow")), 1),
        "bare_start_seconds": command("-m", "benchmarks.machine")["seconds"],
    }


def one_bare_step(run: Run, comm: Communicator) -> None:
    """The least that a worker can do with DeepSpeed."""
    layer = torch.nn.Linear(2, 2)
    optimizer = DeepSpeedOptimizer(layer, comm)
    optimizer.backward(layer(torch.ones(2)).sum())
    optimizer.step(1e-3)


if __name__ == "__main__":
    from benchmarks import machine  # workers cannot import a function of `__main__`

    with tempfile.TemporaryDirectory() as folder:
        empty = Run(Path(folder))
        empty.manifest.touch()
        with worker_group(empty, 2, "cpu", None) as workers:
            workers(machine.one_bare_step)
