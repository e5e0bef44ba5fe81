"""What a job needs of each worker, from the log's size and the settings alone.

All sizes are in bytes, and memory is a process's peak resident size. The constants are measured:
`python -m benchmarks.scale` compares them with real runs.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

from distgrow.config import Settings
from distgrow.data.sizes import Sizes
from distgrow.data.split import END_SHARES, SAMPLED_USERS
from distgrow.embedding.placement import ROOM, row_bytes
from distgrow.errors import UserError
from distgrow.partition import cooccurrence
from distgrow.partition.tree import level_sizes
from distgrow.rescoring import shortlist
from distgrow.rescoring.content import SIMILAR_ITEMS
from distgrow.rescoring.counting import NEIGHBOURS
from distgrow.rescoring.fitting import MOST_QUESTIONS
from distgrow.rescoring.statistics import STATISTICS
from distgrow.rescoring.transitions import CHUNK_ROWS, events_per_pass

USUAL_EVENTS = 20  # of a user, where the number of users is not given
SMALL_PARTITION = 2 << 30
# About how many inputs the gate has for a shortlisted item, and how many an item table adds.
GATE_INPUTS = 100
CONTENT_INPUTS = 20

_MIB = 1 << 20
_PROCESS = 520 * _MIB  # Python with torch and the other libraries
_RAY_AND_DEEPSPEED = 200 * _MIB
_STEP_OVERHEAD = 100 * _MIB
_GATE_OVERHEAD = 150 * _MIB
_GPU_OVERHEAD = 1024 * _MIB
_IMBALANCE = 1.03  # the largest shard over the mean
_ENTRY_BYTES = 8  # of one neighbour of an item, in the rescorer's counts
_ENTRIES_PER_EVENT = 7
_RECENT_SHARE = 0.25  # of the events, which the recent transitions count
_FRAGMENTATION = 1.5  # the gate's examples are joined from parts, whose memory is not all used again
_QUESTIONS_AT_A_TIME = 1024
_WORKING_BYTES = 16  # of each of those questions' inputs
_GROWING_BYTES = 100  # of each row, while the tree takes in the items of the held-out events
_TREE_BYTES = 25  # of each row, as stored
_MOST_SUGGESTED_WORKERS = 256


@dataclass(frozen=True)
class ResourcePlan:
    """What the busiest worker of a job needs, in bytes."""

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


def estimate(sizes: Sizes, settings: Settings, workers: int) -> ResourcePlan:
    job = _Job(sizes, settings, workers)
    stages = {}
    if workers == 1 or not is_small(sizes, settings):
        stages["partition"] = round(job.partition_peak())
    stages["training"] = round(job.training_peak())
    if settings.model.memory:
        stages["transition memory"] = round(job.rescorer_peak(job.held_out_visits() / 2))
    if job.catches_up:
        stages["catching up"] = round(job.catch_up_peak())
    return ResourcePlan(
        workers=workers,
        table=round(job.table_shard()),
        stages=stages,
        mapped=round(job.mapped_files()),
        gpu=round(job.gpu_peak()),
        sent_per_target=round(job.sent_per_target()),
        sent_per_step=round(job.sent_per_step()),
        storage=round(job.run_folder()),
    )


def is_small(sizes: Sizes, settings: Settings) -> bool:
    """Whether the command makes the partition itself, while the workers start."""
    return _Job(sizes, settings, workers=1).partition_arrays() < SMALL_PARTITION


class _Job:
    """The terms of a plan. Each method gives bytes, for the busiest worker."""

    def __init__(self, sizes: Sizes, settings: Settings, workers: int) -> None:
        self.sizes = sizes
        self.settings = settings
        self.workers = workers
        self.levels = level_sizes(settings.fading.rank)
        self.top_clusters = self.levels[0]
        self.table_rows = sizes.items + sum(self.levels[1:])
        # A shard is made of whole top clusters. Only a lone cluster is spread over the workers.
        shards = min(workers, self.top_clusters) if self.top_clusters > 1 else workers
        self.shard_rows = self.table_rows / shards
        if workers > 1:
            self.shard_rows *= _IMBALANCE
        # Without a log, some settings are still open. They then count as their costlier choice.
        data = settings.data
        self.is_default_split = data.split == "default"
        self.catches_up = self.is_default_split if data.catch_up is None else data.catch_up
        self.has_trends = data.split == "time" or (self.is_default_split and data.holdout != "last")
        self.may_keep_seen = data.keep_seen is not False

    def process(self) -> float:
        return _PROCESS + _RAY_AND_DEEPSPEED if self.workers > 1 else _PROCESS

    def log(self) -> float:
        """Each event's item, and each user's bounds."""
        return 4 * self.sizes.events + 16 * self.sizes.users

    def content(self) -> float:
        return 2 * self.sizes.content_width * self.sizes.items

    def mapped_files(self) -> float:
        """The log with its times and types, each item's row and vector, and the shard's part of the tree."""
        times_and_types = (self.sizes.event_bytes - 4) * self.sizes.events
        return self.log() + times_and_types + 4 * self.sizes.items + self.content() + 17 * self.shard_rows

    def table_shard(self) -> float:
        return self.shard_rows * row_bytes(self.settings.model.dim, self.settings.table.format)

    def resident_table(self) -> float:
        return 0 if self.settings.table.place == "disk" else self.table_shard()

    def activations(self) -> float:
        model = self.settings.model
        targets = self.settings.train.batch / self.workers
        return targets * model.dim * (40 * model.layers + 30 * len(self.levels)) + _STEP_OVERHEAD

    def partition_arrays(self) -> float:
        """What the co-occurrence embedding and k-means hold at their peak."""
        sizes = self.sizes
        width = self.settings.model.partition_width
        windows = sizes.events / cooccurrence.WINDOW + sizes.users / 2
        kept_share = min(1, cooccurrence.most_windows(sizes.items) / windows) / self.workers
        kept_events = kept_share * sizes.events
        window_index = 4 * kept_events + 20 * min(sizes.items, kept_events)
        window_vectors = 2 * width * kept_share * windows

        largest_top_cluster = 1.5 * sizes.items / self.top_clusters
        chunk_items = min(sizes.items, max(cooccurrence.CHUNK_NUMBERS / width, largest_top_cluster))
        embedding = 2 * window_vectors
        clustering = window_vectors + 12 * sizes.items + 20 * width * chunk_items
        return 4 * sizes.items + window_index + max(embedding, clustering)

    def partition_peak(self) -> float:
        return self.process() + self.log() + 8 * self.sizes.users + self.partition_arrays()

    def training_peak(self) -> float:
        shuffled_users = 40 * self.sizes.users
        held = self.process() + self.mapped_files() + shuffled_users
        return held + self.resident_table() + self.known_items() + self.activations()

    def rescorer_peak(self, questions: float) -> float:
        """The counting ends, and similar items are found, before the table is loaded to fit the gate."""
        fitting = self.resident_table() + self.known_items() + self.gate_fitting(questions)
        return self.process() + self.mapped_files() + max(self.counting(), self.similar_search(), fitting)

    def counting(self) -> float:
        shard_events = self.sizes.events / self.workers
        pass_share = min(1, events_per_pass(self.shard_rows) / shard_events)
        indexed_events = pass_share * shard_events
        if self.has_trends:
            indexed_events *= 1 + _RECENT_SHARE
        of_pass = 8 * indexed_events + (32 + 4 * STATISTICS) * pass_share * self.shard_rows
        return of_pass + 2 * self.counts(shard_events, min(self.shard_rows, 2 * CHUNK_ROWS))

    def counts(self, events: float, rows: float) -> float:
        """The neighbours and the statistics of so many rows, which have these events."""
        shares = (1, _RECENT_SHARE) if self.has_trends else (1,)
        entries = sum(min(_ENTRIES_PER_EVENT * share * events, NEIGHBOURS * rows) for share in shares)
        return _ENTRY_BYTES * entries + (8 * len(shares) + 4 + 4 * STATISTICS) * rows

    def similar_lists(self) -> float:
        return 4 * SIMILAR_ITEMS * self.sizes.items if self.sizes.content_width else 0

    def similar_search(self) -> float:
        """The first worker indexes every item's vector, in fp32."""
        return 4 * self.sizes.content_width * self.sizes.items + self.similar_lists()

    def known_items(self) -> float:
        """Masks of the whole catalog, in a model that is tested before it catches up."""
        return 3 * self.table_rows if self.catches_up else 0

    def held_out_visits(self) -> float:
        """The most that validation and the test have together."""
        if self.has_trends:
            return END_SHARES[-1] * self.sizes.events
        return 2 * (min(self.sizes.users, SAMPLED_USERS) if self.is_default_split else self.sizes.users)

    def gate_fitting(self, questions: float) -> float:
        """The first worker holds the inputs of every place of every question's shortlist, in fp16."""
        absent_places = [
            0 if self.may_keep_seen else shortlist.FROM_OWN,
            0 if self.has_trends else shortlist.FROM_TRENDING + shortlist.FROM_RECENT,
            0 if self.sizes.content_width else shortlist.FROM_SIMILAR,
        ]
        places = shortlist.MOST_PLACES - sum(absent_places)
        inputs = GATE_INPUTS + (CONTENT_INPUTS if self.sizes.content_width else 0)
        questions = min(questions, MOST_QUESTIONS)
        examples = questions * places * (2 * inputs + 16)
        at_a_time = min(questions, _QUESTIONS_AT_A_TIME) * places * inputs * _WORKING_BYTES
        return _GATE_OVERHEAD + _FRAGMENTATION * examples + at_a_time

    def catch_up_peak(self) -> float:
        """The first worker grows the whole tree. Then all train as before, and make a second rescorer."""
        growing = self.process() + self.mapped_files() + _GROWING_BYTES * self.table_rows
        rescoring = self.rescorer_peak(self.held_out_visits()) if self.settings.model.memory else 0
        return max(growing, self.training_peak(), rescoring)

    def gpu_peak(self) -> float:
        # A lone worker plans its steps on the device, so the tree lies there too.
        tree = (16 + 16 * len(self.levels)) * self.sizes.items if self.workers == 1 else 0
        return self.table_shard() + self.activations() + tree + _GPU_OVERHEAD

    def sent_per_target(self) -> float:
        dim = self.settings.model.dim
        others = self.workers - 1
        # An input's vector and a user's each travel, and so do their gradients.
        sent = (8 * dim + 32) * others / self.workers
        if self.top_clusters == 1:  # every worker then scores a part of the cluster, for every target
            sent += (6 * dim + 24) * others
        return sent

    def sent_per_step(self) -> float:
        model = self.settings.model
        matrices = 8 * model.layers + 1 + len(self.levels)
        dense_gradients = 4 * model.dim * (self.top_clusters + model.dim * matrices)
        all_reduce = 2 * dense_gradients * (self.workers - 1) / self.workers
        return self.sent_per_target() * self.settings.train.batch / self.workers + all_reduce

    def run_folder(self) -> float:
        """Of the whole job, not of one worker."""
        sizes = self.sizes
        model = self.settings.model
        checkpoints = 3 * row_bytes(model.dim, self.settings.table.format)
        of_model: float = self.table_rows * (checkpoints + _TREE_BYTES)
        if model.memory:
            of_model += self.counts(sizes.events, self.table_rows) + self.similar_lists()
        starting_vector = 2 * model.partition_width
        item_id = 12
        data = sizes.event_bytes * sizes.events + self.content() + item_id * sizes.items
        models = 2 if self.catches_up else 1
        return models * of_model + self.table_rows * starting_vector + data


def fits(sizes: Sizes, settings: Settings, workers: int, device: str, host_bytes: float) -> bool:
    """Whether workers that each have `host_bytes` of memory can hold the job."""
    return _least_host_bytes(sizes, settings, workers, device) <= host_bytes


def check(sizes: Sizes, settings: Settings, workers: int, device: str, host_bytes: float) -> None:
    """Refuse a job whose workers, with `host_bytes` each, could not hold it, and say what they could."""
    needed = _least_host_bytes(sizes, settings, workers, device)
    if needed <= host_bytes:
        return
    if math.isfinite(needed):
        who = f"each of {workers} workers" if workers > 1 else "its worker"
        problem = f"{who} needs {amount(needed)} of memory and can have {amount(host_bytes)}"
    else:
        problem = "its table is too large for the GPU"
    remedies = _remedies(sizes, settings, workers, device, host_bytes)
    advice = (
        f"It would with {', or with '.join(remedies)}" if remedies else "It needs machines with more memory"
    )
    raise UserError(f"This job cannot fit: {problem}. {advice}. `distgrow plan` has the details.")


def _least_host_bytes(sizes: Sizes, settings: Settings, workers: int, device: str) -> float:
    """The host memory that no paging can spare. It is infinite if the table must lie on too small a GPU."""
    plan = estimate(sizes, settings, workers)
    place = settings.table.place
    if device == "cuda" and place in ("auto", "device"):
        gpu_bytes = (
            torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else math.inf
        )
        if place == "device" and plan.gpu > gpu_bytes:
            return math.inf
        if place == "device" or plan.table < ROOM * gpu_bytes:
            # A table on the GPU takes no more of the host's memory than one on disk.
            plan = estimate(sizes, settings.updated({"table.place": "disk"}), workers)
    return plan.memory - plan.mapped


def _remedies(sizes: Sizes, settings: Settings, workers: int, device: str, host_bytes: float) -> list[str]:
    """The mildest change of each kind that lets the job fit: a smaller table, another place, more workers."""
    model = settings.model
    dims = [dim for dim in (model.dim, 256, 128, 64, 32) if dim <= model.dim and dim % (2 * model.heads) == 0]
    smaller: list[dict[str, object]] = [{"table.format": "bf16", "model.dim": dim} for dim in dims]
    elsewhere: list[dict[str, object]] = [{"table.place": "host"}, {"table.place": "disk"}]
    current = settings.flat()

    remedies = []
    for options in (smaller, elsewhere):
        for changes in options:
            if fits(sizes, settings.updated(changes), workers, device, host_bytes):
                flags = [f"--set {key}={value}" for key, value in changes.items() if current[key] != value]
                remedies.append(" ".join(flags))
                break
    for more in range(workers + 1, _MOST_SUGGESTED_WORKERS + 1):
        if fits(sizes, settings, more, device, host_bytes):
            remedies.append(f"{more} workers that each have that much (--workers {more} --address CLUSTER)")
            break
    return remedies


def amount(size: float) -> str:
    """Bytes as a person reads them, such as `1.5 GiB`."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(len(units) - 1, int(math.log2(max(1, size)) // 10))
    decimals = 1 if power else 0
    return f"{size / 1024**power:,.{decimals}f} {units[power]}"
