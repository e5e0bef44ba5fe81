"""A step as a CUDA graph: its few hundred small kernels then cost the host one launch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distgrow.distributed.transfer import pinned, upload_all

_Signature = tuple[tuple[str, tuple[int, ...]], ...]  # each array's name and shape


@dataclass(frozen=True)
class _Recording:
    """A graph, with the tensors that it reads and writes whenever it is replayed."""

    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    result: Tensor


class CudaGraphRunner:
    """A function of named tensors that is called with host arrays, and replayed as a graph on a GPU.

    The function must not read values on the host. Arrays of new shapes first run plainly, which compiles
    their kernels, and are recorded at their second call. On a CPU every call is a plain one.
    """

    def __init__(self, function: Callable[[dict[str, Tensor]], Tensor], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._warmed_up: set[_Signature] = set()
        self._recordings: dict[_Signature, _Recording] = {}

    def __call__(self, arrays: Mapping[str, np.ndarray]) -> Tensor:
        signature = tuple((name, array.shape) for name, array in arrays.items())
        if self._device.type != "cuda" or signature not in self._warmed_up:
            self._warmed_up.add(signature)
            return self._function(upload_all(arrays, self._device))
        if signature not in self._recordings:
            self._recordings[signature] = self._record(arrays)
        recording = self._recordings[signature]
        for name, array in arrays.items():
            recording.inputs[name].copy_(pinned(array), non_blocking=True)
        recording.graph.replay()
        return recording.result.clone()

    def _record(self, arrays: Mapping[str, np.ndarray]) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        inputs = upload_all(arrays, self._device)
        with torch.cuda.graph(graph):
            result = self._function(inputs)
        return _Recording(graph, inputs, result)
