"""One training step: the forward and backward passes, AdamW on the dense part, and Adagrad on the table."""

import math
from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from distgrow.config import Settings
from distgrow.data import noise
from distgrow.data.batches import Batch
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.handle import ForwardPass, Handle
from distgrow.embedding.kernels import AdagradArgs
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.training.cuda_graph import CudaGraphRunner
from distgrow.training.engine import DeepSpeedOptimizer
from distgrow.training.optimizer import DenseOptimizer, OptimizerState, initial_state

# Added to a row's squared gradients. Without it, a rare item's first faint push would move it a whole step.
MOMENT_FLOOR = 0.1


class TrainingBatch(Protocol):
    """What a step knows of any model's batch."""

    @property
    def targets(self) -> int:
        """How many terms the loss has, over all workers."""

    @property
    def step(self) -> int: ...


ModelBatch = TypeVar("ModelBatch", bound=TrainingBatch, contravariant=True)


class TrainableModel(Protocol[ModelBatch]):
    """An `nn.Module` whose parameters are its dense part, with a sharded table beside them."""

    settings: Settings
    tree: Tree

    @property
    def comm(self) -> Communicator: ...

    @property
    def table(self) -> ShardedEmbedding: ...

    def forward_pass(self, batch: ModelBatch) -> ForwardPass: ...

    def update_table(self, handle: Handle, args: AdagradArgs) -> None: ...

    def sharded_state(self) -> dict[str, Tensor]: ...


class StepScalars(NamedTuple):
    """The numbers that change from step to step. In a CUDA graph they are tensors, which it reads anew."""

    rate: float | Tensor  # the share of the peak learning rates
    decay: float | Tensor  # the factor on each row that the step touches
    grad_scale: float | Tensor  # what the summed loss is divided by
    rounding_seed: int | Tensor  # of a bf16 table


def precision_of(name: str, device: torch.device) -> torch.dtype:
    """The type that matrix products use under the setting `train.precision`."""
    is_bf16 = _has_fast_bf16(device) if name == "auto" else name == "bf16"
    return torch.bfloat16 if is_bf16 else torch.float32


def _has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class TrainStep(Generic[ModelBatch]):
    """A model with its optimizers. With `deepspeed`, DeepSpeed averages and steps the dense part.

    It must be made once the weights are loaded. `state` is that of the dense part's optimizer.
    """

    def __init__(
        self, network: TrainableModel[ModelBatch], deepspeed: bool, state: OptimizerState | None = None
    ) -> None:
        assert isinstance(network, nn.Module)
        self.network: TrainableModel[ModelBatch] = network
        self._settings = network.settings.train
        self._device = network.comm.device
        self._is_bf16 = precision_of(self._settings.precision, self._device) == torch.bfloat16
        top_events = network.tree.events[network.tree.top_groups]
        self._events = max(1.0, float(top_events.sum(dtype=np.float64)))

        self._graph: CudaGraphRunner | None = None
        if isinstance(network, RetrievalModel) and network.is_capturable and not deepspeed:
            self._graph = CudaGraphRunner(partial(self._step_on_device, network), self._device)
        self.optimizer: DenseOptimizer
        if deepspeed:
            self.optimizer = DeepSpeedOptimizer(network, network.comm, self._settings.deepspeed)
        else:
            is_captured = self._graph is not None and self._device.type == "cuda"
            self.optimizer = DenseOptimizer(network, is_captured)
        self.optimizer.load_state_dict(state or initial_state(network))

    def step(self, batch: ModelBatch, rate: float) -> Tensor:
        """Train on a batch at `rate` times the peak learning rates. Returns this worker's summed loss."""
        scalars = self._scalars(batch, rate)
        if self._graph is None:
            return self._update(self.backward(batch, scalars.grad_scale), scalars)
        assert isinstance(batch, Batch)
        return self._graph(batch.arrays() | {"scalars": np.array(scalars, np.float32)})

    def backward(self, batch: ModelBatch, grad_scale: float | Tensor) -> ForwardPass:
        """Leave the gradients of this worker's summed loss over `grad_scale`, and update nothing."""
        return self._backward(partial(self.network.forward_pass, batch), grad_scale)

    def _step_on_device(self, network: RetrievalModel, arrays: dict[str, Tensor]) -> Tensor:
        scalars = StepScalars(*arrays["scalars"])
        batch = Batch.of_arrays(arrays, targets=0, step=0)  # only the scalars depend on these two
        forward = partial(network.forward_pass_on_device, batch)
        return self._update(self._backward(forward, scalars.grad_scale), scalars)

    def _scalars(self, batch: TrainingBatch, rate: float) -> StepScalars:
        step_key = noise.mix(np.array(batch.step), self.network.settings.seed)[0]
        return StepScalars(
            rate=rate,
            decay=math.exp(-rate * self._settings.table_decay * batch.targets / self._events),
            # DeepSpeed averages over the workers, so this leaves the gradient of the mean loss.
            grad_scale=batch.targets / self.network.comm.world_size,
            rounding_seed=int(step_key) & 0xFFFF,
        )

    def _backward(self, forward: Callable[[], ForwardPass], grad_scale: float | Tensor) -> ForwardPass:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._is_bf16):
            loss, handle = forward()
        # Inside a caller's own autocast, leaving ours would keep the bf16 copies of this step's weights.
        torch.clear_autocast_cache()
        self.optimizer.backward(loss / grad_scale)
        return ForwardPass(loss.detach(), handle)

    def _update(self, forward: ForwardPass, scalars: StepScalars) -> Tensor:
        self.optimizer.step(scalars.rate * self._settings.lr)
        args = AdagradArgs(
            lr=scalars.rate * self._settings.table_lr,
            decay=scalars.decay,
            grad_scale=scalars.grad_scale,
            floor=MOMENT_FLOOR,
            rounding_seed=scalars.rounding_seed,
        )
        self.network.update_table(forward.handle, args)
        return forward.loss
