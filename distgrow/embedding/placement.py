"""Where a shard's rows lie, and in what format."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distgrow.config import TableSettings
from distgrow.distributed.transfer import CPU
from distgrow.host_memory import host_bytes, mapped_array

FORMATS = {"fp32": torch.float32, "bf16": torch.bfloat16}
ROOM = 0.8  # the share of a device's or a host's memory that a shard may take
_ALIGNMENT = 64  # bytes: a cache line


def row_bytes(dim: int, format: str) -> int:
    """Of a row's vector, its Adagrad accumulator and its bias."""
    return dim * FORMATS[format].itemsize + 8


@dataclass(frozen=True)
class Placement:
    """The memory that holds a shard, and the type of its numbers."""

    device: torch.device = CPU
    dtype: torch.dtype = torch.float32
    on_disk: bool = False

    @staticmethod
    def of(settings: TableSettings, rows: int, dim: int, device: torch.device) -> Placement:
        """For a shard of `rows` rows, on a worker that computes on `device`."""
        format = settings.format or "fp32"
        place = settings.place
        if place == "auto":
            place = _first_place_with_room(rows * row_bytes(dim, format), device)
        return Placement(device if place == "device" else CPU, FORMATS[format], on_disk=place == "disk")

    def zeros(self, rows: int, dim: int) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(rows, dim, dtype=self.dtype, device=self.device)
        size = rows * dim * self.dtype.itemsize
        if self.on_disk:
            memory = mapped_array(size, np.uint8, reserved=True)
        else:
            # NumPy's memory has huge pages, which makes scattered reads a quarter faster than torch's.
            memory = np.zeros(size + _ALIGNMENT, np.uint8)
        first_byte = -memory.ctypes.data % _ALIGNMENT
        return torch.from_numpy(memory[first_byte : first_byte + size]).view(self.dtype).view(rows, dim)


def _first_place_with_room(shard_bytes: int, device: torch.device) -> str:
    needed = shard_bytes / ROOM
    if device.type == "cuda" and needed < torch.cuda.get_device_properties(device).total_memory:
        return "device"
    return "host" if needed < host_bytes() else "disk"
