"""DeepSpeed's engine around the dense part: it keeps the workers' copies equal and steps the optimizer."""

import os
from typing import Any

import torch
from torch import nn

from distgrow.catalog.team import Team
from distgrow.training.optimizer import DenseOptimizer


class _Client(torch.optim.Optimizer):
    """The form in which DeepSpeed takes an optimizer."""

    def __init__(self, optimizer: DenseOptimizer) -> None:
        super().__init__(optimizer.parameters, {"lr": optimizer.lr})
        self._optimizer = optimizer

    def step(self, closure: Any = None) -> Any:
        self._optimizer.step()


def deepspeed_engine(module: nn.Module, optimizer: DenseOptimizer, team: Team) -> Any:
    """Needs a process group. The engine averages gradients over the workers."""
    os.environ["DS_ACCELERATOR"] = team.device.type
    os.environ["LOCAL_RANK"] = str(team.device.index or 0)
    import deepspeed

    # On a CPU it would compile a shared-memory op that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # It would make a process group of its own, without the run's timeout.
    deepspeed.utils.groups._WORLD_GROUP = torch.distributed.group.WORLD
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,  # every update is normalised already
        "steps_per_print": 2**62,
        # The dense part is under a megabyte, so ZeRO would save nothing and add collectives.
        "zero_optimization": {"stage": 0},
    }
    engine = deepspeed.initialize(model=module, optimizer=_Client(optimizer), config=config)[0]
    size = 2 * optimizer.state["mean"].nbytes * (team.size - 1) // team.size
    engine.allreduce_gradients = team.meter.sending(size)(engine.allreduce_gradients)
    return engine
