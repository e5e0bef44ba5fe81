"""One training step, on DeepSpeed or on a plain optimizer."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.catalog.kernels import RowStep
from distgrow.config import chosen
from distgrow.data import noise
from distgrow.data.batches import Batch
from distgrow.model.network import Network
from distgrow.training.optimizer import DenseOptimizer
from distgrow.training.replay import Replay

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


class Stepper:
    def __init__(self, network: Network, deepspeed: bool) -> None:
        self.network, self._settings = network, network.settings.train
        self._precision = precision_of(self._settings.precision, network.team.device)
        self.optimizer = DenseOptimizer(network)
        self._events = max(1.0, float(network.tree.events[network.tree.top_groups].sum(dtype=np.float64)))
        self._engine, self._replay = None, Replay(self._step_on_device, network.team.device)
        if deepspeed:
            from distgrow.training.engine import deepspeed_engine

            self._engine = deepspeed_engine(network, self.optimizer, network.team)

    def backward(self, batch: Batch, unit: Any) -> Tensor:
        """Leave the gradient of this worker's summed loss over `unit`, and return that sum."""
        kind = self.network.team.device.type
        with torch.autocast(kind, torch.bfloat16, enabled=self._precision == torch.bfloat16):
            loss = self.network(batch)
        if self._engine is None:
            (loss / unit).backward()
        else:
            self._engine.backward(loss / unit)
        return loss.detach()

    def step(self, batch: Batch, rate: float) -> Tensor:
        """Train on a batch at `rate` times the peak learning rates."""
        keep = math.exp(-rate * chosen(self._settings.table_decay) * batch.targets / self._events)
        # The engine averages over the workers, so this unit leaves the gradient of the mean loss.
        unit, seed = batch.targets / self.network.team.size, self.network.settings.seed
        numbers = rate, keep, unit, int(noise.mix(np.array(batch.step), seed)[0]) & 0xFFFF
        if not self.network.replayable:
            return self._step(batch, *numbers)
        return self._replay(np.array(numbers, np.float32), batch.pairs, batch.user, batch.weight, batch.keys)

    def _step(self, batch: Batch, rate: Any, keep: Any, unit: Any, salt: Any) -> Tensor:
        loss = self.backward(batch, unit)
        self.optimizer.lr = rate * self._settings.lr
        (self._engine or self.optimizer).step()
        self.optimizer.zero_grad()
        self.network.step_table(
            RowStep(rate * chosen(self._settings.table_lr), keep, unit, MOMENT_FLOOR, salt)
        )
        return loss

    def _step_on_device(
        self, numbers: Tensor, pairs: Tensor, user: Tensor, weight: Tensor, keys: Tensor
    ) -> Tensor:
        return self._step(Batch(pairs, user, weight, keys, targets=0, step=0), *numbers)  # neither is read
