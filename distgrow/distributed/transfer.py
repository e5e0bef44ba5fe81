"""Copies from host memory to a worker's device."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
# Indices are NumPy arrays in a step that is planned on the host, and tensors in one planned on the device.
IndexArray: TypeAlias = np.ndarray | Tensor


def pinned(array: np.ndarray) -> Tensor:
    """A copy in page-locked memory, which a GPU can read while the host goes on."""
    return torch.from_numpy(np.ascontiguousarray(array)).pin_memory()


def upload(array: IndexArray, device: torch.device) -> Tensor:
    """The array as a contiguous tensor on `device`. A tensor must be there already.

    The host does not wait for a copy to a GPU.
    """
    if isinstance(array, Tensor):
        return array.contiguous()
    if device.type == "cuda":
        return pinned(array).to(device, non_blocking=True)
    return torch.from_numpy(np.ascontiguousarray(array))


def upload_all(arrays: Mapping[str, IndexArray], device: torch.device) -> dict[str, Tensor]:
    return {name: upload(array, device) for name, array in arrays.items()}
