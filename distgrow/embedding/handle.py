"""What a forward pass has read from the table. The caller holds it, and hands it back for the update."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from distgrow.distributed.all_to_all import Route
from distgrow.distributed.transfer import IndexArray
from distgrow.embedding.blocks import Blocks

if TYPE_CHECKING:  # Triton is not installed everywhere
    from distgrow.embedding.kernels.with_triton import WorkPlan


@dataclass(frozen=True)
class LookupPlan:
    """How to fetch some rows of the table."""

    route: Route
    shard_rows: IndexArray  # [arrived] the rows that this shard sends, counted from its first
    places: IndexArray  # where each row that was asked for will be among the fetched vectors


@dataclass(frozen=True)
class ScoringPlan:
    """How queries reach the shards that hold their groups."""

    route: Route
    groups: IndexArray  # [arrived]
    no_skip: IndexArray  # [arrived] all −1: no query leaves a row out


@dataclass(frozen=True)
class Lookup:
    """Fetched rows of the table."""

    plan: LookupPlan
    vectors: Tensor  # [fetched, dim] on the worker's device
    leaf: Tensor  # the same on the table's device, where the backward pass leaves their gradient

    def shard_gradient(self) -> Tensor:
        """[arrived, dim] the gradient of `plan.shard_rows`. A collective."""
        return self.plan.route.dispatch(gradient_of(self.leaf))


class ShardScores(NamedTuple):
    """The softmaxes of the queries that arrived, over one shard's part of their groups."""

    lse: Tensor  # [arrived] log-sum-exps
    mean: Tensor  # [arrived, dim] Σ p·row, which is the gradient of `lse` with respect to the query
    work: Blocks | WorkPlan | None  # how the kernels cut up the work; the update goes through it again


@dataclass(frozen=True)
class Scoring:
    """Log-sum-exps of queries over groups of rows, with what it takes to find those rows' gradient."""

    plan: ScoringPlan
    lse: Tensor  # [queries] of this worker's own queries, over whole groups
    leaf: Tensor  # [answers, queries] each shard's part of `lse`, where the backward pass leaves its gradient
    queries: Tensor  # [arrived, dim]
    skip: IndexArray  # [arrived] the shard's row that each leaves out, or a number outside the shard
    shard_lse: Tensor  # [arrived]
    work: Blocks | WorkPlan | None

    def shard_gradient(self) -> Tensor:
        """[arrived] the gradient of `shard_lse`. A collective."""
        return self.plan.route.dispatch_each(gradient_of(self.leaf)).contiguous()


@dataclass(frozen=True)
class WeightedSums:
    """Sums over clusters under the weights μ, as `Replacement.summarise` took them on one shard."""

    route: Route
    blocks: Blocks  # this shard's part of the clusters
    block_of: np.ndarray  # [arrived]
    logits: Tensor  # of the blocks' rows
    shard_sums: Tensor  # [arrived, dim + 4] as a function of `logits`
    leaf: Tensor  # [answers, targets, dim + 4], where the backward pass leaves their gradient


@dataclass
class Handle:
    """All that one forward pass has read from the table.

    The table keeps no record of its own. So a pass that gets no update is forgotten with its handle.
    """

    lookups: list[Lookup]
    scoring: Scoring | None = None
    weighted_sums: WeightedSums | None = None


class ForwardPass(NamedTuple):
    """What a model returns for a training batch."""

    loss: Tensor  # summed over this worker's targets
    handle: Handle


def gradient_of(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None, "the backward pass comes first"
    return leaf.grad
