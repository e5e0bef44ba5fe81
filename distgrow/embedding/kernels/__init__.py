"""The operations on a shard's rows: scoring them, their gradient, and their update. There are three backends.

| Backend       | For                          | Its work is planned | Interface                    |
|---------------|------------------------------|---------------------|------------------------------|
| `with_torch`  | any device; wide clusters    | on the host         | `Kernels`                    |
| `with_numba`  | CPUs                         | on the host         | `FusedKernels`               |
| `with_triton` | GPUs                         | on the device       | its own, around a `WorkPlan` |

A backend is imported only when it is used, so a machine needs only one of Numba and Triton.
"""

import os
import shutil
from typing import Literal, overload

import numpy as np
import torch

from distgrow.embedding.kernels.interface import (
    AdagradArgs,
    FusedKernels,
    Kernels,
    ScoreInputs,
    Shard,
    SparseGrad,
)
from distgrow.partition.tree import Tree

__all__ = [
    "AdagradArgs",
    "FusedKernels",
    "KernelName",
    "Kernels",
    "ScoreInputs",
    "Shard",
    "SparseGrad",
    "choose",
    "load",
]

KernelName = Literal["torch", "numba", "triton"]

# When a query meets more rows than this, matrix products repay the padding that they need.
_WIDE_GROUP = 1024


def choose(setting: str, device: torch.device, tree: Tree) -> KernelName:
    """The backend for a table on `device`, given the setting `train.kernels`."""
    if setting == "torch":
        return "torch"
    if setting == "triton":
        return "triton"
    assert setting == "auto", setting
    rows_per_query = np.average(tree.size, weights=tree.events + 1)
    if rows_per_query > _WIDE_GROUP:
        return "torch"
    if device.type == "cpu":
        return "numba"
    # Triton builds its launchers with a C compiler, and training must not need one.
    return "triton" if _has_c_compiler() else "torch"


def _has_c_compiler() -> bool:
    compilers = [os.environ.get("CC", "gcc"), "clang"]
    return any(shutil.which(compiler) for compiler in compilers)


@overload
def load(name: Literal["numba"]) -> FusedKernels: ...
@overload
def load(name: KernelName) -> Kernels: ...
def load(name: KernelName) -> Kernels:
    """Import one of the backends whose work is planned on the host."""
    if name == "torch":
        from distgrow.embedding.kernels import with_torch

        return with_torch
    if name == "numba":
        from distgrow.embedding.kernels import with_numba

        return with_numba
    raise ValueError(f"The {name} backend does not implement `Kernels`.")
