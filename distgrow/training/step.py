"""One training step, on DeepSpeed or on a plain optimizer."""

import ctypes
import math
import platform

import torch
from torch import Tensor

from distgrow.catalog.kernels import RowStep
from distgrow.data.batches import Batch
from distgrow.model.network import Network
from distgrow.training.optimizer import DenseOptimizer

# Of a row's squared gradients. Without it, a rare item's first faint push would move it by a whole step.
MOMENT_FLOOR = 0.1


def precision_of(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        cuda = device.type == "cuda"
        fast = (
            torch.cuda.is_bf16_supported(including_emulation=False)
            if cuda
            else torch.cpu._is_avx512_bf16_supported()
        )
        name = "bf16" if fast else "fp32"
    return torch.bfloat16 if name == "bf16" else torch.float32


def reuse_memory() -> None:
    """Have glibc keep freed tensors' pages. Otherwise every step faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


class Stepper:
    def __init__(self, network: Network, deepspeed: bool) -> None:
        self.network, self._settings = network, network.settings.train
        self._precision = precision_of(self._settings.precision, network.team.device)
        self.optimizer = DenseOptimizer(network)
        self._events = max(1.0, float(network.tree.count[network.tree.row].sum()))
        self._engine = None
        if deepspeed:
            from distgrow.training.engine import deepspeed_engine

            self._engine = deepspeed_engine(network, self.optimizer, network.team)

    def backward(self, batch: Batch) -> tuple[Tensor, float]:
        """Leave the mean loss's gradient in the dense part. Returns this worker's summed loss, and the
        factor that turns the table's gradient into that of the loss summed over all workers."""
        team = self.network.team
        with torch.autocast(team.device.type, torch.bfloat16, enabled=self._precision == torch.bfloat16):
            loss = self.network(batch)
        unit = batch.targets / team.size
        if self._engine is None:
            (loss / unit).backward()
        else:
            self._engine.backward(loss / unit)
        return loss.detach(), unit

    def step(self, batch: Batch, rate: float) -> Tensor:
        """Train on a batch at `rate` times the peak learning rates."""
        loss, unit = self.backward(batch)
        self.optimizer.lr, table_lr = rate * self._settings.lr, rate * self._settings.table_lr
        (self._engine or self.optimizer).step()
        self.optimizer.zero_grad()
        keep = math.exp(-rate * self._settings.table_decay * batch.targets / self._events)
        self.network.step_table(RowStep(table_lr, keep, unit, MOMENT_FLOOR))
        return loss
