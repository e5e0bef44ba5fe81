"""The table as a model sees it: by item, and as if one device held all of it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.config import Settings
from distgrow.data.batches import Batch
from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.transfer import IndexArray, upload
from distgrow.embedding import kernels
from distgrow.embedding.handle import Handle
from distgrow.embedding.placement import Placement
from distgrow.embedding.plan import (
    DevicePlanner,
    InputPlan,
    StepPlan,
    TargetPlan,
    plan_on_host,
    send_to_owners,
)
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.partition.tree import Tree

# Events that a worker encodes at a time. On a CPU, the activations then stay in cache.
_ENCODED_EVENTS = {"cpu": 4096, "cuda": 64 * 4096}

# From top clusters [items], vectors, and the paths' places among those [items, depth] to [items, dim].
Pooling = Callable[[IndexArray, Tensor, IndexArray], Tensor]


@dataclass(frozen=True)
class InputPaths:
    """The rows on the paths of some input items."""

    plan: InputPlan
    vectors: Tensor

    def pooled(self, pooling: Pooling) -> Tensor:
        """[*items' shape, dim]. Each path is pooled where its rows lie, so only one vector travels."""
        plan = self.plan
        pooled = pooling(plan.top, self.vectors, plan.places)
        return plan.route.combine(pooled).unflatten(0, plan.shape)


@dataclass(frozen=True)
class Targets:
    """The targets that a head scores, and its access to the table. All that it reads joins `handle`."""

    plan: TargetPlan
    vectors: Tensor  # `plan.places` says which of them lie on each target's path
    table: ShardedEmbedding
    handle: Handle

    def item_vectors(self) -> Tensor:
        """[targets, dim] the last row of each path, which is the item's own."""
        return self.vectors.index_select(0, upload(self.plan.places[:, -1], self.vectors.device))

    def lookup(self, rows: np.ndarray) -> Tensor:
        """[targets, dim] one more row of each target's cluster."""
        lookup = self.table.lookup(self.table.plan_lookup(rows))
        self.handle.lookups.append(lookup)
        return lookup.vectors.index_select(0, upload(lookup.plan.places, lookup.vectors.device))

    def log_partition(self, queries: Tensor, skip: np.ndarray | None = None) -> Tensor:
        """[targets, depth, dim] → [targets, depth]: at each level, log Σ exp(query·row + bias) over the
        path's row and its siblings.

        `skip` [targets] names a row that the last level's sum leaves out.
        """
        assert self.handle.scoring is None, "a forward pass scores once"
        targets, depth, _ = queries.shape
        skipped = None
        if skip is not None:
            skipped = np.full(targets * depth, -1)
            skipped[depth - 1 :: depth] = skip
        self.handle.scoring = self.table.log_partition(queries.flatten(0, 1), self.plan.scoring, skipped)
        return self.handle.scoring.lse.view(targets, depth)


@dataclass(frozen=True)
class BatchLookup:
    """The rows that a batch reads."""

    inputs: InputPaths
    targets: Targets
    handle: Handle


class ItemEmbedding:
    """The sharded table, addressed by item. It does all of a model's routing; its methods are collectives."""

    def __init__(self, settings: Settings, tree: Tree, biased_levels: int, comm: Communicator) -> None:
        self.table = _make_table(settings, tree, biased_levels, comm)
        self._device_planner = DevicePlanner(self.table)

    @property
    def can_plan_on_device(self) -> bool:
        return self.table.kernel == "triton" and self.table.comm.world_size == 1

    def plan(self, batch: Batch) -> StepPlan:
        """The batch's routing. It reads no weight, so it can be made ahead of the step."""
        return plan_on_host(self.table, batch)

    def plan_on_device(self, batch: Batch[Tensor]) -> StepPlan:
        """As `plan`, inside a CUDA graph. Only where `can_plan_on_device`."""
        return self._device_planner.plan(batch)

    def lookup(self, plan: StepPlan) -> BatchLookup:
        """Fetch the rows on the paths of the inputs and the targets, and open the pass's handle."""
        lookup = self.table.lookup(plan.lookup)
        handle = Handle([lookup])
        inputs = InputPaths(plan.inputs, lookup.vectors)
        targets = Targets(plan.targets, lookup.vectors, self.table, handle)
        return BatchLookup(inputs, targets, handle)

    def dispatch(self, user: Tensor, plan: StepPlan) -> Tensor:
        """[rows, length, dim] → [targets, dim]: send each user vector to where its target is scored."""
        arrived = plan.targets.route.dispatch(user.flatten(0, 1))
        if plan.targets.padding:
            return F.pad(arrived, (0, 0, 0, plan.targets.padding))
        return arrived

    def read(self, items: np.ndarray) -> InputPaths:
        """For inference: the paths of these items, with no handle."""
        route, (arrived,) = send_to_owners(self.table, items.ravel())
        top, rows = self.table.tree.paths(arrived)
        vectors, places = self.table.read(rows)
        return InputPaths(InputPlan(route, items.shape, top, places), vectors)

    def map_histories(self, encode: Callable[[Histories], Tensor], histories: Histories, most: int) -> Tensor:
        """[histories, dim] from `encode`, which reads the last `most` events of each history.

        Every worker gives the same histories, encodes a part of them, and gets the whole result.
        """
        if len(histories) == 1:
            return encode(histories)
        comm = self.table.comm
        lengths = np.minimum(histories.lengths, most)
        waiting = np.argsort(-lengths, kind="stable")  # like lengths go together, so little is padding
        result = torch.empty(len(histories), self.table.dim, device=comm.device)
        while len(waiting):
            fitting = max(1, _ENCODED_EVENTS[comm.device.type] // lengths[waiting[0]])
            per_worker = min(fitting, -(-len(waiting) // comm.world_size))
            chunk, waiting = np.split(waiting, [per_worker * comm.world_size])
            # The last chunk repeats histories until every worker has as many.
            own = np.resize(chunk, (comm.world_size, per_worker))[comm.rank]
            encoded = comm.all_gather(encode(histories[own])).flatten(0, 1)
            result[upload(chunk, comm.device)] = encoded[: len(chunk)]
        return result


def _make_table(settings: Settings, tree: Tree, biased_levels: int, comm: Communicator) -> ShardedEmbedding:
    dim = settings.model.dim
    largest_shard = int(np.diff(tree.shard_offsets(comm.world_size)).max())
    placement = Placement.of(settings.table, largest_shard, dim, comm.device)
    kernel = kernels.choose(settings.train.kernels, placement.device, tree)
    if kernel == "triton":
        from distgrow.embedding.triton_backend import TritonEmbedding  # Triton is not installed everywhere

        return TritonEmbedding(tree, dim, biased_levels, comm, kernel, placement)
    return ShardedEmbedding(tree, dim, biased_levels, comm, kernel, placement)
