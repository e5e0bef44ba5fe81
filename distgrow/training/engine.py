"""DeepSpeed's engine around the dense part: it averages the workers' gradients and steps AdamW."""

import json
import os
from typing import Any

import torch
from torch import Tensor, nn

from distgrow.distributed.communicator import Communicator
from distgrow.errors import UserError
from distgrow.training.optimizer import DenseOptimizer

_BUCKET = 1 << 24  # elements; DeepSpeed's own buffers would take 2 GB


def engine_config(given: str | None) -> dict[str, Any]:
    """The defaults under the JSON of `train.deepspeed`."""
    own = json.loads(given or "{}")
    # The dense part is usually under a megabyte, so by default ZeRO would only add collectives.
    zero = {"stage": 0, "reduce_bucket_size": _BUCKET, "allgather_bucket_size": _BUCKET}
    defaults = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,  # AdamW normalises every update already
        "steps_per_print": 2**62,
        "zero_force_ds_cpu_optimizer": False,  # which would need a C++ compiler
    }
    return defaults | own | {"zero_optimization": zero | own.get("zero_optimization", {})}


class DeepSpeedOptimizer(DenseOptimizer):
    """AdamW under DeepSpeed, on the default process group. ZeRO stages 1 and 2 shard its state."""

    def __init__(self, module: nn.Module, comm: Communicator, config: str | None = None) -> None:
        super().__init__(module)
        os.environ["DS_ACCELERATOR"] = comm.device.type
        os.environ["LOCAL_RANK"] = str(comm.device.index or 0)
        import deepspeed

        # On a CPU it would compile a shared-memory op that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # It would make a process group of its own, without the run's timeout.
        deepspeed.utils.groups._WORLD_GROUP = torch.distributed.group.WORLD
        try:
            self.engine, *_ = deepspeed.initialize(
                model=module, optimizer=self.adamw, config=engine_config(config)
            )
        except (AssertionError, ValueError) as error:
            if config is None:
                raise
            raise UserError(f"DeepSpeed refuses the configuration of train.deepspeed: {error}") from error
        self._is_sharded = self.engine.zero_optimization_stage() > 0
        dense_bytes = sum(parameter.nbytes for parameter in self.parameters.values())
        sent = 2 * dense_bytes * (comm.world_size - 1) // comm.world_size
        self.engine.allreduce_gradients = comm.meter.sending(sent)(self.engine.allreduce_gradients)

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss)

    def step(self, lr: float | Tensor) -> None:
        self._set_lr(lr)
        self.engine.step()

    def _get_moment(self, parameter: Tensor, moment: str) -> Tensor:
        from deepspeed.utils import safe_get_full_optimizer_state

        if self._is_sharded:
            return safe_get_full_optimizer_state(parameter, moment)
        return super()._get_moment(parameter, moment)

    def _set_moment(self, parameter: Tensor, moment: str, value: Tensor) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        if self._is_sharded:
            safe_set_full_optimizer_state(parameter, value, moment)
        else:
            super()._set_moment(parameter, moment, value)
