"""The sharded table: each worker holds a range of its rows, and their Adagrad state.

To autograd the table is two differentiable functions, `lookup` and `log_partition`. Each returns a record of
what it read, and a `Handle` collects the records of one forward pass. After the backward pass, `step` turns
the handle into gradients and updates, a cache-sized chunk of rows at a time. So no gradient the size of the
table exists, and each row is updated once, with its whole gradient, whatever the number of workers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import containing, distinct, offsets_of, owners
from distgrow.distributed.all_to_all import AllToAllPlan
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.transfer import IndexArray, upload
from distgrow.embedding import kernels
from distgrow.embedding.blocks import Blocks
from distgrow.embedding.handle import Handle, Lookup, LookupPlan, Scoring, ScoringPlan, ShardScores
from distgrow.embedding.kernels import AdagradArgs, KernelName, ScoreInputs, Shard, SparseGrad
from distgrow.embedding.placement import Placement
from distgrow.jit.constants import DITHER, MASKED
from distgrow.partition.tree import Tree

INITIAL_SCALE = 0.05  # the standard deviation of the noise in a new row
_NOISE_ROWS = 4096  # that one seed gives noise for
_SEEDS = 1 << 16  # of bf16's rounding

# Adds, in place, to the gradient [rows, dim] of these rows of the shard.
GradHook = Callable[[np.ndarray, Tensor], None]


class _AttachToQueries(torch.autograd.Function):
    """Makes log-sum-exps that a shard computed a function of the queries that they came from."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, lse: Tensor, mean: Tensor) -> Tensor:
        ctx.save_for_backward(mean)
        return lse.clone()

    @staticmethod
    def backward(ctx: Any, grad_lse: Tensor) -> tuple[Tensor, Tensor, None]:
        (mean,) = ctx.saved_tensors
        by_shard = mean.mul_(grad_lse[..., None])
        grad_queries = by_shard[0] if len(by_shard) == 1 else by_shard.sum(0)
        return grad_queries, grad_lse, None


class ShardedEmbedding:
    """One worker's shard of the table, which has a row for every node of the tree below the top clusters.

    The rows of the first `biased_levels` levels have their log counts as a fixed bias, so a softmax over
    them starts out as popularity. Methods that plan, read or update are collectives within `shard_group`.
    """

    def __init__(
        self,
        tree: Tree,
        dim: int,
        biased_levels: int,
        comm: Communicator,
        kernel: KernelName,
        placement: Placement,
    ) -> None:
        self.tree = tree
        self.dim = dim
        self.biased_levels = biased_levels
        self.comm = comm
        self.kernel = kernel
        self.device = placement.device
        self.shard_offsets = tree.shard_offsets(comm.world_size)
        self.row_start = int(self.shard_offsets[comm.rank])
        self.row_end = int(self.shard_offsets[comm.rank + 1])
        # The workers that hold parts of one cluster. Only the lone cluster of a rank-1 model is ever split.
        self.shard_group = comm if tree.clusters == 1 else Communicator(self.device)

        rows = max(1, self.shard_rows)  # padding needs a row to point at, even in an empty shard
        self.shard = Shard(
            weight=placement.zeros(rows, dim),
            bias=upload(self._log_counts(rows), self.device),
            accumulator=torch.zeros(rows, device=self.device),
        )
        on_gpu = self.device.type == "cuda"
        self._block_rows = 1 << 16 if on_gpu else 2048  # the most in one block
        self._chunk_rows = 1 << 20 if on_gpu else 8192  # whose gradients exist at a time

    @property
    def shard_rows(self) -> int:
        return self.row_end - self.row_start

    @property
    def is_offloaded(self) -> bool:
        """Whether the shard lies in host memory or on disk while the worker computes on a GPU."""
        return self.device != self.comm.device

    def _log_counts(self, rows: int) -> np.ndarray:
        own = slice(self.row_start, self.row_end)
        items_are_biased = self.biased_levels == self.tree.depth
        is_biased = True if items_are_biased else self.tree.below[own] >= 0
        bias = np.zeros(rows, np.float32)
        np.log1p(self.tree.count[own], out=bias[: self.shard_rows], where=is_biased)
        return bias

    def initialise(self, seed: int, start: Iterable[tuple[int, Tensor]]) -> None:
        """Set the rows to starting vectors plus noise. `start` has chunks, each with its first row.

        A row's noise follows from its number in the table, so it does not depend on the sharding.
        """
        for first, vectors in start:
            end = first + len(vectors)
            for noise_start in range(first - first % _NOISE_ROWS, end, _NOISE_ROWS):
                rng = np.random.default_rng([seed, noise_start])
                noise = rng.random((_NOISE_ROWS, self.dim), np.float32) - 0.5
                low = max(noise_start, first)
                high = min(noise_start + _NOISE_ROWS, end)
                values = torch.from_numpy(noise[low - noise_start : high - noise_start])
                values.mul_(INITIAL_SCALE * 12**0.5).add_(vectors[low - first : high - first])
                self.shard.weight[low - self.row_start : high - self.row_start] = values

    def state(self) -> dict[str, Tensor]:
        """Views of this shard's rows, to save or to load into."""
        rows = self.shard_rows
        return {"weight": self.shard.weight[:rows], "moment": self.shard.accumulator[:rows]}

    def held(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """This shard's part of each group: its first row, counted from the shard's first, and its size."""
        start = self.tree.start[groups].clip(self.row_start, self.row_end)
        stop = self.tree.start[groups + 1].clip(self.row_start, self.row_end)
        return start - self.row_start, stop - start

    def blocks(self, groups: np.ndarray) -> Blocks:
        """The work of scoring query q against this shard's part of `groups[q]`."""
        return Blocks.of(*self.held(groups))

    # Planning, on the host. It reads no weight.

    def route_to_groups(self, groups: np.ndarray, *columns: np.ndarray) -> AllToAllPlan:
        """To every worker that holds rows of each group. The route's keys are the groups and `columns`."""
        return AllToAllPlan(self.shard_group, None, np.stack([groups, *columns], axis=1))

    def plan_lookup(self, rows: np.ndarray) -> LookupPlan:
        """A row is fetched once, however often `rows` names it."""
        wanted, order, repeats = distinct(rows.ravel())
        places = np.empty_like(order)
        places[order] = owners(repeats)
        route = AllToAllPlan(self.shard_group, containing(self.shard_offsets, wanted), wanted[:, None])
        return LookupPlan(route, route.keys[:, 0] - self.row_start, places.reshape(rows.shape))

    def plan_scoring(self, groups: np.ndarray) -> ScoringPlan:
        """For one query against each of `groups`."""
        route = self.route_to_groups(groups)
        return ScoringPlan(route, route.keys[:, 0], np.full(len(route.keys), -1))

    # The forward pass.

    def _fetch(self, plan: LookupPlan) -> Tensor:
        outgoing = self.shard.weight.index_select(0, upload(plan.shard_rows, self.device))
        return plan.route.combine(outgoing)[0].float()

    def lookup(self, plan: LookupPlan) -> Lookup:
        """The planned rows, as vectors that collect their gradient."""
        leaf = self._fetch(plan).requires_grad_()
        return Lookup(plan, leaf.to(self.comm.device), leaf)

    def read(self, rows: np.ndarray) -> tuple[Tensor, IndexArray]:
        """For inference: vectors, and where each of `rows` is among them. Rows at hand are not copied."""
        if self.shard_group.world_size == 1 and not self.is_offloaded:
            return self.shard.weight, rows - self.row_start
        plan = self.plan_lookup(rows)
        return self._fetch(plan).to(self.comm.device), plan.places

    def log_partition(self, queries: Tensor, plan: ScoringPlan, skip: np.ndarray | None = None) -> Scoring:
        """log Σ exp(query·row + bias) over the rows of each query's group. `queries` is [queries, dim].

        `skip` [queries] names a row of the table that each sum leaves out, or −1.
        """
        route = plan.route
        queries = queries.to(self.device)
        arrived = route.dispatch(queries.detach().to(_matmul_dtype(self.device))).contiguous()
        shard_skip = plan.no_skip
        if skip is not None:
            shard_skip = route.dispatch(torch.from_numpy(skip)).numpy() - self.row_start
        scores = self._score(arrived, plan.groups, shard_skip)

        leaf = route.combine(scores.lse).detach().requires_grad_()
        by_shard = _AttachToQueries.apply(queries, leaf, route.combine(scores.mean))
        lse = by_shard[0] if len(by_shard) == 1 else by_shard.logsumexp(0)
        return Scoring(plan, lse.to(self.comm.device), leaf, arrived, shard_skip, scores.lse, scores.work)

    def _score(self, queries: Tensor, groups: IndexArray, skip: IndexArray) -> ShardScores:
        """A wide group is scored a block at a time, and the blocks' softmaxes are merged."""
        score = kernels.load(self.kernel).score
        inputs = ScoreInputs(queries, np.asarray(skip))
        blocks, place_in_group = self.blocks(np.asarray(groups)).split_rows(self._block_rows)
        lse, mean = score(self.shard, inputs, blocks[place_in_group == 0])
        for place in range(1, place_in_group.max(initial=0) + 1):
            next_lse, next_mean = score(self.shard, inputs, blocks[place_in_group == place])
            mean.lerp_(next_mean, torch.sigmoid(next_lse - lse)[:, None])
            lse = torch.logaddexp(lse, next_lse).clamp_min_(MASKED)
        return ShardScores(lse, mean, blocks)

    # The update, after the backward pass.

    def _sparse_grad(self, handle: Handle) -> SparseGrad:
        """Bring every gradient in the handle to the shard that it concerns."""
        looked_up = np.concatenate([np.asarray(lookup.plan.shard_rows) for lookup in handle.lookups])
        lookup_gradients = torch.cat([lookup.shard_gradient() for lookup in handle.lookups])
        rows, order, _ = distinct(looked_up)
        scoring = handle.scoring
        if scoring is None:
            inputs = ScoreInputs(lookup_gradients[:0], rows[:0])
            blocks = Blocks.of(rows[:0], rows[:0])
            lse = grad_lse = self.shard.bias[:0]
        else:
            assert isinstance(scoring.work, Blocks)
            inputs = ScoreInputs(scoring.queries, np.asarray(scoring.skip))
            blocks = scoring.work
            lse = scoring.shard_lse
            grad_lse = scoring.shard_gradient()
        blocks = blocks.covering(rows)
        return SparseGrad(inputs, blocks, lse, grad_lse, looked_up[order], order, lookup_gradients)

    def gradients(
        self, handle: Handle, grad_hook: GradHook | None = None
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """The rows of this shard that the handle touched, and their gradients, a chunk at a time."""
        backend = kernels.load(self.kernel)
        sparse = self._sparse_grad(handle)
        blocks = sparse.blocks
        lookup_gradients = sparse.grad_lookups.index_select(0, upload(sparse.lookup_positions, self.device))
        # A slot is a place among the rows of all blocks, laid end to end.
        first_slot = offsets_of(blocks.size)
        lookup_block = containing(blocks.start, sparse.lookup_rows)
        lookup_slot = first_slot[lookup_block] + sparse.lookup_rows - blocks.start[lookup_block]
        chunk_starts = np.flatnonzero(np.diff(first_slot[:-1] // self._chunk_rows, prepend=-1))

        for first, last in itertools.pairwise(np.append(chunk_starts, len(blocks))):
            chunk = blocks[first:last]
            gradient = backend.gradient(self.shard, sparse.inputs, chunk, sparse.lse, sparse.grad_lse)
            in_chunk = slice(*np.searchsorted(lookup_block, [first, last]))
            places = upload(lookup_slot[in_chunk] - first_slot[first], self.device)
            gradient.index_add_(0, places, lookup_gradients[in_chunk])
            rows = chunk.rows()
            if grad_hook is not None:
                grad_hook(rows, gradient)
            yield rows, gradient

    def step(self, handle: Handle, args: AdagradArgs, grad_hook: GradHook | None = None) -> None:
        """Take one Adagrad step on the rows that the handle touched."""
        args = self._with_shard_seed(args)
        if self.kernel == "numba" and grad_hook is None:
            kernels.load("numba").fused_backward_update(self.shard, self._sparse_grad(handle), args)
            return
        update = kernels.load(self.kernel).update
        for rows, gradient in self.gradients(handle, grad_hook):
            update(self.shard.weight, self.shard.accumulator, rows, gradient, args)

    def _with_shard_seed(self, args: AdagradArgs) -> AdagradArgs:
        """Shift the rounding seed, so that a row is rounded by its place in the table, not in the shard."""
        shift = self.row_start * self.dim * DITHER % _SEEDS
        return replace(args, rounding_seed=(args.rounding_seed + shift) % _SEEDS)


def _matmul_dtype(device: torch.device) -> torch.dtype:
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return torch.float32
