"""A step as a CUDA graph: its few hundred small kernels then cost the host one launch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.distributed.transfer import pinned, upload


class CudaGraphRunner:
    """Calls a function of tensors with host arrays. The function must not read values on the host.

    New shapes run plainly once, which compiles their kernels. They are recorded at their second call.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._recorded: dict[Any, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor] | None] = {}

    def __call__(self, *arrays: np.ndarray) -> Tensor:
        shapes = tuple(array.shape for array in arrays)
        if shapes not in self._recorded or self._device.type != "cuda":
            self._recorded[shapes] = None
            return self._function(*(upload(array, self._device) for array in arrays))
        graph, inputs, result = self._recorded[shapes] = self._recorded[shapes] or self._record(arrays)
        for tensor, array in zip(inputs, arrays, strict=True):
            tensor.copy_(pinned(array), non_blocking=True)
        graph.replay()
        return result.clone()

    def _record(self, arrays: tuple[np.ndarray, ...]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]:
        graph, inputs = torch.cuda.CUDAGraph(), [upload(array, self._device) for array in arrays]
        with torch.cuda.graph(graph):
            return graph, inputs, self._function(*inputs)
