"""The plan of a training step: which rows it reads, and what travels between the workers.

A plan follows from the batch and the tree. It reads no weight, so it can be made ahead of its step.

The worker that holds an item's path is the item's owner. An input's owner sums the path and sends one
vector back. A target's owner gets the user's vector and scores the whole path. At rank 1, where the one
cluster is split among all workers, items have no owner and stay with the worker whose batch they are in.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import containing
from distgrow.data.batches import Batch
from distgrow.distributed.all_to_all import DispatchPlan, Route
from distgrow.distributed.transfer import IndexArray, upload
from distgrow.embedding.handle import LookupPlan, ScoringPlan
from distgrow.embedding.sharded import ShardedEmbedding

# A worker's number of targets differs from step to step, and matrix products prepare anew for every shape.
# So among several workers it is padded to a multiple of this.
_TARGET_MULTIPLE = 128


@dataclass(frozen=True)
class InputPlan:
    """The input items whose paths this worker sums, and the way back to those who asked."""

    route: DispatchPlan
    shape: tuple[int, ...]  # of the items that this worker asked for
    top: IndexArray  # [arrived] top clusters
    places: IndexArray  # [arrived, depth] of the paths' rows among the fetched vectors


@dataclass(frozen=True)
class HostTargets:
    """What a head needs to make random draws for the targets, which it does on the host."""

    rows: np.ndarray  # [targets] of the items themselves
    keys: np.ndarray  # [targets]
    step: int


@dataclass(frozen=True)
class TargetPlan:
    """The targets that this worker scores. The last `padding` of them are copies with no weight."""

    route: DispatchPlan
    padding: int
    top: Tensor  # [targets] top clusters
    places: IndexArray  # [targets, depth] of the paths' rows among the fetched vectors
    bias: Tensor  # [targets] summed over each path
    weight: Tensor  # [targets] in the loss
    scoring: ScoringPlan  # of a query for each target and level
    host: HostTargets | None  # None in a plan that was made on the device


@dataclass(frozen=True)
class StepPlan:
    """The routing of one batch. Inputs and targets share a look-up, so a row is fetched only once."""

    lookup: LookupPlan
    inputs: InputPlan
    targets: TargetPlan


def plan_on_host(table: ShardedEmbedding, batch: Batch) -> StepPlan:
    """With NumPy, for any number of workers. A collective."""
    input_route, (input_items,) = send_to_owners(table, batch.item.ravel())
    target_route, columns = send_to_owners(
        table, batch.target.ravel(), batch.weight.ravel(), batch.keys.ravel()
    )
    target_items, weight, keys = columns
    padding = -len(target_items) % _TARGET_MULTIPLE if table.comm.world_size > 1 else 0
    if padding:
        target_items = np.pad(target_items, (0, padding), "edge")
        keys = np.pad(keys, (0, padding), "edge")
        weight = np.pad(weight, (0, padding))

    inputs = slice(len(input_items))
    targets = slice(len(input_items), None)
    top, rows = table.tree.paths(np.concatenate([input_items, target_items]))
    lookup = table.plan_lookup(rows)
    device = table.comm.device
    return StepPlan(
        lookup,
        InputPlan(input_route, batch.item.shape, top[inputs], lookup.places[inputs]),
        TargetPlan(
            route=target_route,
            padding=padding,
            top=upload(top[targets], device),
            places=lookup.places[targets],
            bias=upload(_path_bias(table, rows[targets]), device),
            weight=upload(weight, device),
            scoring=table.plan_scoring(table.tree.group[rows[targets]].ravel()),
            host=HostTargets(rows[targets, -1], keys, batch.step),
        ),
    )


def send_to_owners(
    table: ShardedEmbedding, items: np.ndarray, *columns: np.ndarray
) -> tuple[DispatchPlan, list[np.ndarray]]:
    """The route to the items' owners, and the items and `columns` that arrived here. A collective."""
    if table.shard_group.world_size == table.comm.world_size:  # a lone worker, or rank 1
        return DispatchPlan(), [items, *columns]
    owner = containing(table.shard_offsets, table.tree.row[items])
    return DispatchPlan.to_owners(table.comm, owner, items, *columns)


def _path_bias(table: ShardedEmbedding, rows: np.ndarray) -> np.ndarray:
    """[items, depth] → [items]."""
    log_counts = np.log1p(table.tree.count[rows[:, : table.biased_levels]])
    return np.einsum("il->i", log_counts)  # faster than `sum` over so short an axis


class _ItemPaths(NamedTuple):
    """Where every item lies in the tree."""

    top: Tensor  # [items]
    rows: Tensor  # [items, depth]
    groups: Tensor  # [items, depth]
    bias: Tensor  # [items]


class DevicePlanner:
    """Plans a lone worker's steps on its device, for the Triton kernels.

    No shape depends on the batch's values and nothing is read on the host, so a CUDA graph can hold it.
    """

    def __init__(self, table: ShardedEmbedding) -> None:
        self._table = table

    @cached_property
    def _paths(self) -> _ItemPaths:
        table = self._table
        top, rows = table.tree.paths(np.arange(len(table.tree.row)))
        return _ItemPaths(
            top=upload(top, table.device),
            rows=upload(rows, table.device),
            groups=upload(table.tree.group[rows], table.device),
            bias=upload(_path_bias(table, rows), table.device),
        )

    def plan(self, batch: Batch[Tensor]) -> StepPlan:
        assert self._table.comm.world_size == 1
        paths = self._paths
        input_top, target_top = paths.top[batch.pairs.flatten(1)]
        rows = paths.rows[batch.pairs.flatten(1)]  # [2, positions, depth]
        # Every mention of a row is fetched, since the number of distinct rows depends on the values.
        places = torch.arange(rows.numel(), device=rows.device).view_as(rows)
        target_items = batch.target.ravel()
        groups = paths.groups[target_items].ravel()
        return StepPlan(
            LookupPlan(Route(), rows.ravel(), places),
            InputPlan(DispatchPlan(), batch.item.shape, input_top, places[0]),
            TargetPlan(
                route=DispatchPlan(),
                padding=0,
                top=target_top,
                places=places[1],
                bias=paths.bias[target_items],
                weight=batch.weight.ravel(),
                scoring=ScoringPlan(Route(), groups, torch.full_like(groups, -1, dtype=torch.int64)),
                host=None,
            ),
        )
