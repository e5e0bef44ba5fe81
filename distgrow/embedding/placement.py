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
ROOM = 0.8  # of a memory, that a shard may take


def row_bytes(dim: int, format: str) -> int:
    """With the optimizer's number and the bias."""
    return dim * FORMATS[format].itemsize + 8


@dataclass(frozen=True)
class Placement:
    device: torch.device = CPU
    kind: torch.dtype = torch.float32
    on_disk: bool = False

    @staticmethod
    def of(settings: TableSettings, rows: int, dim: int, device: torch.device) -> Placement:
        """`auto` is the first with room of the worker's device, host memory and the disk."""
        format, place = settings.format or "fp32", settings.place
        size = rows * row_bytes(dim, format) / ROOM
        if place == "auto" and device.type == "cuda":
            place = "device" if size < torch.cuda.get_device_properties(device).total_memory else "auto"
        if place == "auto":
            place = "host" if size < host_bytes() else "disk"
        return Placement(device if place == "device" else CPU, FORMATS[format], place == "disk")

    def zeros(self, rows: int, dim: int) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(rows, dim, dtype=self.kind, device=self.device)
        size = rows * dim * self.kind.itemsize
        # NumPy's memory has huge pages, which makes scattered reads a quarter faster than torch's.
        memory = (
            mapped_array(size, np.uint8, reserved=True) if self.on_disk else np.zeros(size + 64, np.uint8)
        )
        aligned = -memory.ctypes.data % 64
        return torch.from_numpy(memory[aligned : aligned + size]).view(self.kind).view(rows, dim)
