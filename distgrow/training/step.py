"""One training step, on DeepSpeed or on a plain optimizer."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.data import noise
from distgrow.data.batches import Batch
from distgrow.embedding.kernels import AdagradArgs
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.training.cuda_graph import CudaGraphRunner
from distgrow.training.engine import DeepSpeedOptimizer
from distgrow.training.optimizer import DenseOptimizer, OptimizerState, initial_state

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


class TrainStep:
    def __init__(self, network: RetrievalModel, deepspeed: bool, state: OptimizerState | None = None) -> None:
        self.network, self._settings = network, network.settings.train
        self._precision = precision_of(self._settings.precision, network.comm.device)
        self._events = max(1.0, float(network.tree.events[network.tree.top_groups].sum(dtype=np.float64)))
        self._replay = CudaGraphRunner(self._step_on_device, network.comm.device)
        self._captured = network.is_capturable and not deepspeed
        self.optimizer: DenseOptimizer
        if deepspeed:
            self.optimizer = DeepSpeedOptimizer(network, network.comm, self._settings.deepspeed)
        else:
            self.optimizer = DenseOptimizer(network, self._captured and network.comm.device.type == "cuda")
        self.optimizer.load_state_dict(state or initial_state(network))

    def backward(self, batch: Batch, grad_scale: Any) -> Tensor:
        """Leave the gradient of this worker's summed loss over `grad_scale`, and return that sum."""
        kind = self.network.comm.device.type
        with torch.autocast(kind, torch.bfloat16, enabled=self._precision == torch.bfloat16):
            loss = self.network(batch)
        self.optimizer.backward(loss / grad_scale)
        return loss.detach()

    def step(self, batch: Batch, rate: float) -> Tensor:
        """Train on a batch at `rate` times the peak learning rates."""
        decay = math.exp(-rate * self._settings.table_decay * batch.targets / self._events)
        # The engine averages over the workers, so this unit leaves the gradient of the mean loss.
        grad_scale, seed = batch.targets / self.network.comm.world_size, self.network.settings.seed
        numbers = rate, decay, grad_scale, int(noise.mix(np.array(batch.step), seed)[0]) & 0xFFFF
        if not self._captured:
            return self._step(batch, *numbers)
        return self._replay(np.array(numbers, np.float32), batch.pairs, batch.user, batch.weight, batch.keys)

    def _step(self, batch: Batch, rate: Any, decay: Any, grad_scale: Any, rounding_seed: Any) -> Tensor:
        loss = self.backward(batch, grad_scale)
        self.optimizer.step(rate * self._settings.lr)
        self.network.update_table(
            AdagradArgs(rate * self._settings.table_lr, decay, grad_scale, MOMENT_FLOOR, rounding_seed)
        )
        return loss

    def _step_on_device(
        self, numbers: Tensor, pairs: Tensor, user: Tensor, weight: Tensor, keys: Tensor
    ) -> Tensor:
        return self._step(Batch(pairs, user, weight, keys, targets=0, step=0), *numbers)  # neither is read
