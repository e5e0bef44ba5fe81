"""Copies from host memory to a worker's device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
IndexArray = Any  # a NumPy array, or in a step that is planned on the device a tensor there


def pinned(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).pin_memory()


def upload(array: IndexArray, device: torch.device) -> Tensor:
    """An array on a device. The copy to a GPU is from pinned memory, so the host does not wait for it."""
    if isinstance(array, Tensor):
        return array.contiguous()
    if device.type == "cuda":
        return pinned(array).to(device, non_blocking=True)
    return torch.from_numpy(np.ascontiguousarray(array))
