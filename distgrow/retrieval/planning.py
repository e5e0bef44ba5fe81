"""What a job needs of each worker, from the log's size and the settings alone.

Memory is a process's peak resident size. The constants are measured: `python -m benchmarks.scale` compares
them with real runs.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

from distgrow.config import Settings
from distgrow.data.sizes import Sizes
from distgrow.embedding.placement import ROOM, row_bytes
from distgrow.errors import UserError
from distgrow.partition import cooccurrence
from distgrow.partition.tree import level_sizes
from distgrow.rescoring.transitions import PASS_EVENTS, PIECE_ROWS

USUAL_EVENTS = 20  # of a user, where the number of users is not given
SMALL_PARTITION = 2 << 30  # bytes
_MIB = 1 << 20
_PROCESS, _RAY_AND_DEEPSPEED = 520 * _MIB, 200 * _MIB
_IMBALANCE = 1.03  # the largest shard over the mean


@dataclass(frozen=True)
class ResourcePlan:
    """Bytes, of the busiest worker."""

    workers: int
    table: int  # its share of the rows, with their optimizer state
    stages: dict[str, int]  # peak memory in each, on CPUs
    mapped: int  # the part of those that is files, which the system can drop and read again
    gpu: int  # device memory, where the shard lies on a GPU
    sent_per_target: int
    sent_per_step: int
    storage: int  # the whole run folder

    @property
    def memory(self) -> int:
        return max(self.stages.values())

    def as_dict(self) -> dict[str, Any]:
        return {"memory": self.memory, **asdict(self)}


def partition_bytes(sizes: Sizes, settings: Settings, workers: int) -> float:
    width, levels = settings.model.partition_width, level_sizes(settings.fading.rank)
    windows = sizes.events / cooccurrence.WINDOW + sizes.users / 2
    kept = min(1, cooccurrence.most_windows(sizes.items) / windows) / workers
    index = 4 * kept * sizes.events + 20 * min(sizes.items, kept * sizes.events)
    lot = min(sizes.items, max(cooccurrence.CHUNK_NUMBERS / width, 1.5 * sizes.items / levels[0]))
    centres = 2 * width * kept * windows
    return 4 * sizes.items + index + max(2 * centres, centres + 12 * sizes.items + 20 * width * lot)


def is_small(sizes: Sizes, settings: Settings) -> bool:
    """Whether the command makes the partition itself, while the workers start."""
    return partition_bytes(sizes, settings, 1) < SMALL_PARTITION


def estimate(sizes: Sizes, settings: Settings, workers: int) -> ResourcePlan:
    dim, batch, levels = (
        settings.model.dim,
        settings.train.batch,
        level_sizes(settings.fading.rank),
    )
    all_rows, layers = sizes.items + sum(levels[1:]), settings.model.layers
    rows = (
        all_rows / min(workers, levels[0] if levels[0] > 1 else workers) * (_IMBALANCE if workers > 1 else 1)
    )
    table, base = (
        rows * row_bytes(dim, settings.table.format),
        _PROCESS + _RAY_AND_DEEPSPEED * (workers > 1),
    )
    log = 4 * sizes.events + 16 * sizes.users
    mapped = log + 4 * sizes.items + 17 * rows
    step = batch / workers * dim * (40 * layers + 30 * len(levels)) + 100 * _MIB
    resident = 0 if settings.table.place == "disk" else table
    stages = {
        "training": base + mapped + 40 * sizes.users + resident + step,
    }
    if workers == 1 or not is_small(sizes, settings):
        stages = {
            "partition": base + log + 8 * sizes.users + partition_bytes(sizes, settings, workers),
            **stages,
        }
    if settings.model.memory:
        piece = 8 * min(7 * sizes.events / workers, 32 * min(rows, 2 * PIECE_ROWS))
        listed = min(sizes.events / workers, max(PASS_EVENTS, 8 * rows))
        stages["transition memory"] = (
            base + mapped + max(8 * (listed + rows) + 2 * piece, resident + 150 * _MIB)
        )
    dense = 4 * dim * (levels[0] + dim * (8 * layers + 1 + len(levels)))
    # An input's vector and a user's each travel, and so do their gradients. One cluster spans all workers.
    per_target = (4 * 2 * dim + 32) * (workers - 1) / workers + (6 * dim + 24) * (workers - 1) * (
        levels[0] == 1
    )
    neighbours = 8 * min(7 * sizes.events, 32 * sizes.items) * settings.model.memory
    return ResourcePlan(
        workers,
        round(table),
        {stage: round(size) for stage, size in stages.items()},
        round(mapped),
        round(table + step + (16 + 16 * len(levels)) * sizes.items * (workers == 1) + 1024 * _MIB),
        round(per_target),
        round(per_target * batch / workers + 2 * dense * (workers - 1) / workers),
        round(
            all_rows * (3 * table / rows + 2 * settings.model.partition_width + 37)
            + 12 * sizes.events
            + neighbours
        ),
    )


def _needed(sizes: Sizes, settings: Settings, workers: int, device: str) -> float:
    """Host memory that no paging can spare."""
    plan, table = estimate(sizes, settings, workers), settings.table
    if device == "cuda" and table.place in ("auto", "device"):
        card = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else math.inf
        if table.place == "device" and plan.gpu > card:
            return math.inf
        if table.place == "device" or plan.table < ROOM * card:
            plan = estimate(sizes, settings.updated({"table.place": "disk"}), workers)
    return plan.memory - plan.mapped


def fits(sizes: Sizes, settings: Settings, workers: int, device: str, host_bytes: float) -> bool:
    return _needed(sizes, settings, workers, device) <= host_bytes


def check(sizes: Sizes, settings: Settings, workers: int, device: str, host_bytes: float) -> None:
    """Refuse a job whose workers, with `host_bytes` each, could not hold it, and say what they could."""
    if fits(sizes, settings, workers, device, host_bytes):
        return
    dim, heads, given = settings.model.dim, settings.model.heads, settings.flat()
    smaller = [
        {"table.format": "bf16", "model.dim": d}
        for d in (dim, 256, 128, 64, 32)
        if d <= dim and d % (2 * heads) == 0
    ]
    elsewhere: list[dict[str, Any]] = [{"table.place": "host"}, {"table.place": "disk"}]
    ways = []
    for options in (smaller, elsewhere):
        fitting = (
            each for each in options if fits(sizes, settings.updated(each), workers, device, host_bytes)
        )
        if changes := next(fitting, None):
            ways.append(
                " ".join(f"--set {key}={value}" for key, value in changes.items() if given[key] != value)
            )
    if enough := next(
        (n for n in range(workers + 1, 257) if fits(sizes, settings, n, device, host_bytes)), None
    ):
        ways.append(f"{enough} workers that each have that much (--workers {enough} --address CLUSTER)")
    needed, who = (
        _needed(sizes, settings, workers, device),
        f"each of {workers} workers" if workers > 1 else "its worker",
    )
    problem = "its table is too large for the GPU"
    if math.isfinite(needed):
        problem = f"{who} needs {amount(needed)} of memory and can have {amount(host_bytes)}"
    remedy = f"It would with {', or with '.join(ways)}" if ways else "It needs machines with more memory"
    raise UserError(f"This job cannot fit: {problem}. {remedy}. `distgrow plan` has the details.")


def amount(size: float) -> str:
    power = min(4, int(math.log2(max(1, size)) // 10))
    return f"{size / 1024**power:,.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
