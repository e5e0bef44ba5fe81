"""What the two Lightning-based peers share: training windows, trainer options and the link to the clock."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.peers.protocol import Recommend, Run, Settings

COMMON_DEFAULTS: Settings = {
    "dim": 64,
    "blocks": 2,
    "heads": 2,
    "history": 50,
    "dropout": 0.2,
    "batch_size": 128,
    "lr": 1e-3,
    "decay": False,  # Bring the learning rate down to zero over the second half of the time.
    "bf16": False,
    "device": "cpu",
    "fused_adam": False,
    "windows": False,  # Train on all of a long history, not only on its end.
    "reuse_memory": False,  # Keep freed memory in the process (glibc only).
}
# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def prepare_process(settings: Settings) -> None:
    """Seed torch and set up the allocator."""
    torch.manual_seed(0)
    if settings["reuse_memory"]:
        # By default each large tensor is mapped afresh, and its page faults cost more than its arithmetic.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def training_windows(users: np.ndarray, settings: Settings) -> np.ndarray:
    """Return [windows, history + 1] row numbers into a log sorted by user, padded on the left with -1.

    Both peers train on the end of each sequence only, so to use a whole history one cuts it into several.
    """
    history = settings["history"]
    starts = np.flatnonzero(np.r_[True, users[1:] != users[:-1]])
    ends = np.r_[starts[1:], len(users)]
    counts = np.ceil((ends - starts - 1) / history).astype(np.int64)
    if not settings["windows"]:
        counts = counts.clip(max=1)
    owners = np.repeat(np.arange(len(starts)), counts)
    steps_back = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    rows = (ends[owners] - steps_back * history)[:, None] + np.arange(-history - 1, 0)
    return np.where(rows >= starts[owners, None], rows, -1)


def trainer_options(settings: Settings) -> dict[str, Any]:
    """Options for a Lightning trainer that does nothing but train until it is stopped."""
    return {
        "accelerator": settings["device"],
        "precision": "bf16-mixed" if settings["bf16"] else "32-true",
        "max_epochs": -1,
        "limit_val_batches": 0,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }


class ClockHooks:
    """Lightning hooks that report to a `Run`. A mixin, since the peers' Callback classes are distinct."""

    def __init__(self, run: Run, recommend: Recommend, count_targets: Callable[[Any], int]) -> None:
        self._run = run
        self._recommend = recommend
        self._count_targets = count_targets

    def __deepcopy__(self, memo: dict) -> "ClockHooks":
        # RecTools copies its trainer before fitting, and there must be only one clock.
        return self

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if trainer.global_step == 0:
            self._run.start_training()
        if self._run.settings["decay"]:
            for group in trainer.optimizers[0].param_groups:
                group["lr"] = self._run.settings["lr"] * min(1.0, 2 * (1 - self._run.progress))

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        trainer.should_stop = self._run.step(self._count_targets(batch), self._recommend)
        module.train()  # An evaluation leaves dropout off.
