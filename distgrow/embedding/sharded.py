"""The sharded table.

A worker's targets and inputs first take a `trip` to the workers that hold their paths. There, the table is
two differentiable functions, `lookup` and `log_partition`. They note what they touched, and
after the backward pass `step` turns those notes into gradients and updates, a cache-sized stretch of
rows at a time. So no gradient the size of the table exists, and each row is updated once, with its whole
gradient, whatever the number of workers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import containing, distinct, offsets_of, owners
from distgrow.distributed.all_to_all import AllToAllPlan, DispatchPlan
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.transfer import IndexArray, upload
from distgrow.embedding import kernels
from distgrow.embedding.blocks import Blocks
from distgrow.embedding.kernels import AdagradArgs, ScoreInputs, Shard, SparseGrad
from distgrow.embedding.placement import Placement
from distgrow.jit.constants import DITHER, MASKED
from distgrow.partition.tree import Tree

INITIAL_SCALE = 0.05
_NOISE = 4096  # rows


class Paths(NamedTuple):
    """Where items lie in the tree."""

    top: IndexArray  # [...]
    rows: IndexArray  # [..., depth] from the top cluster down
    groups: IndexArray  # [..., depth] of those rows
    bias: IndexArray  # [...] summed over those rows


@dataclass
class _Scored:
    route: AllToAllPlan
    request: ScoreInputs
    lse: Tensor  # over this shard's rows, of the queries that arrived
    answers: Tensor  # the log-sum-exps of this worker's own queries; a leaf, which collects their gradient


class _ThroughQueries(torch.autograd.Function):
    """Ties a log-sum-exp that another worker computed to the queries that it came from."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, lse: Tensor, mean: Tensor) -> Tensor:
        ctx.save_for_backward(mean)
        return lse.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        parts = ctx.saved_tensors[0].mul_(gradient[..., None])
        return parts[0] if len(parts) == 1 else parts.sum(0), gradient, None


class ShardedEmbedding:
    """`biased` levels, from the top, start out as popularity: their rows have the log counts as a bias."""

    def __init__(
        self, tree: Tree, dim: int, biased: int, comm: Communicator, kernel: str, home: Placement
    ) -> None:
        self.tree, self.comm, self.dim, self.device = tree, comm, dim, home.device
        self._biased, self.kernel = biased, kernel
        self.shard_offsets = tree.shard_offsets(comm.world_size)
        self.row_start, self.row_end = (int(cut) for cut in self.shard_offsets[comm.rank : comm.rank + 2])
        # The workers that hold parts of one cluster.
        self.shard_group = comm if tree.clusters == 1 else Communicator(self.device)
        rows = max(
            1, self.row_end - self.row_start
        )  # padding needs a row to point at, even in an empty shard
        bias, mine = np.zeros(rows, np.float32), slice(self.row_start, self.row_end)
        np.log1p(
            tree.count[mine],
            out=bias[: self.row_end - self.row_start],
            where=biased == tree.depth or tree.below[mine] >= 0,
        )
        self.shard = Shard(
            home.zeros(rows, dim), upload(bias, self.device), torch.zeros(rows, device=self.device)
        )
        self._slab, self._stretch = (1 << 16, 1 << 20) if self.device.type == "cuda" else (2048, 8192)
        self._lookups: list[tuple[AllToAllPlan, Tensor]] = []
        self._scored: _Scored | None = None

    def initialise(self, seed: int, start: Iterable[tuple[int, Tensor]]) -> None:
        """Rows from pieces of `start`, with noise that is drawn in fixed stretches, whatever the shards."""
        for first, vectors in start:
            for at in range(first // _NOISE * _NOISE, first + len(vectors), _NOISE):
                noise = np.random.default_rng([seed, at]).random((_NOISE, self.dim), np.float32) - 0.5
                low, high = max(at, first), min(at + _NOISE, first + len(vectors))
                values = torch.from_numpy(noise[low - at : high - at]).mul_(INITIAL_SCALE * 12**0.5)
                self.shard.weight[low - self.row_start : high - self.row_start] = values.add_(
                    vectors[low - first : high - first]
                )

    def state(self) -> dict[str, Tensor]:
        """Views of this shard's rows, to save or to load into."""
        rows = self.row_end - self.row_start
        return {"weight": self.shard.weight[:rows], "moment": self.shard.accumulator[:rows]}

    def trip(self, items: IndexArray, *details: IndexArray) -> DispatchPlan:
        """To the worker that holds each item's whole path. Where paths span workers, items stay at home."""
        owner = (
            None
            if self.shard_group.world_size == self.comm.world_size
            else containing(self.shard_offsets, self.tree.row[items])
        )
        return DispatchPlan(self.comm, owner, items, *details)

    def place(self, items: IndexArray) -> Paths:
        top, rows = self.tree.paths(items)
        bias = np.einsum("...l->...", np.log1p(self.tree.count[rows[..., : self._biased]]))
        return Paths(top, rows, self.tree.group[rows], bias)

    def route(self, groups: IndexArray, *details: IndexArray) -> AllToAllPlan:
        """To whoever holds rows of each group."""
        return AllToAllPlan(self.shard_group, None, np.stack([groups, *details], axis=1))

    def held(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """This shard's part of each group: its first row, in the shard's own numbers, and its size."""
        start, stop = (self.tree.start[at].clip(self.row_start, self.row_end) for at in (groups, groups + 1))
        return start - self.row_start, stop - start

    def blocks(self, groups: np.ndarray) -> Blocks:
        return Blocks.of(*self.held(groups))

    def lookup(self, rows: IndexArray) -> tuple[Tensor, IndexArray]:
        """Vectors, and where each of `rows` is among them. A row travels once however often it is named."""
        if (
            self.shard_group.world_size == 1
            and self.device == self.comm.device
            and not torch.is_grad_enabled()
        ):
            return self.shard.weight, rows - self.row_start
        wanted, order, repeats = distinct(rows.ravel())
        places = np.empty_like(order)
        places[order] = owners(repeats)
        route = AllToAllPlan(self.shard_group, containing(self.shard_offsets, wanted), wanted[:, None])
        return self._fetch(route), places.reshape(rows.shape)

    def _fetch(self, route: AllToAllPlan) -> Tensor:
        held = self.shard.weight.index_select(0, upload(route.keys[:, 0] - self.row_start, self.device))
        vectors = route.answer(held)[0].float()
        if torch.is_grad_enabled():
            self._lookups.append((route, vectors.requires_grad_()))
        return vectors.to(self.comm.device)

    def log_partition(self, queries: Tensor, groups: IndexArray, skip: IndexArray) -> Tensor:
        """log Σ exp(query·row + bias) over each query's group, without its row `skip`. Once a step."""
        route, queries = self.route(groups, skip), queries.to(self.device)
        kind = self.device.type
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        arrived = route.ask(queries.detach().to(precision)).contiguous()
        request = ScoreInputs(arrived, route.keys[:, 1] - self.row_start)
        lse, mean = self._score(arrived, route.keys[:, 0], request.skip)
        answers = route.answer(lse).detach().requires_grad_()
        self._scored = _Scored(route, request, lse, answers)
        parts = _ThroughQueries.apply(queries, answers, route.answer(mean))
        return (parts[0] if len(parts) == 1 else parts.logsumexp(0)).to(self.comm.device)

    def _score(self, queries: Tensor, groups: IndexArray, skip: IndexArray) -> tuple[Tensor, Tensor]:
        self._slabs, number = self.blocks(groups).slabs(self._slab)
        score, request = kernels.load(self.kernel).score, ScoreInputs(queries, skip)
        lse, mean = score(self.shard, request, self._slabs[number == 0])
        for slab in range(1, number.max(initial=0) + 1):
            more_lse, more_mean = score(self.shard, request, self._slabs[number == slab])
            mean.lerp_(more_mean, torch.sigmoid(more_lse - lse)[:, None])
            lse = torch.logaddexp(lse, more_lse).clamp_min_(MASKED)
        return lse, mean

    def _returned(self) -> tuple[_Scored | None, Tensor, list[tuple[IndexArray, Tensor]]]:
        """After a backward pass, bring every gradient to the shard that it concerns.

        Returns the scoring, the gradient of its log-sum-exps, and each look-up's rows and gradients.
        """
        scored, lookups, self._scored, self._lookups = self._scored, self._lookups, None, []
        scale = scored.route.send(gradient_of(scored.answers)).contiguous() if scored else self.shard.bias[:0]
        return (
            scored,
            scale,
            [(route.keys[:, 0] - self.row_start, route.ask(gradient_of(x))) for route, x in lookups],
        )

    def _gathered(self) -> SparseGrad:
        scored, scale, lookups = self._returned()
        looked_up, direct = np.concatenate([rows for rows, _ in lookups]), torch.cat([x for _, x in lookups])
        rows, order, _ = distinct(looked_up)
        if scored is None:  # a step may only look rows up
            request, lse, blocks = ScoreInputs(direct[:0], rows[:0]), scale, Blocks.of(rows[:0], rows[:0])
        else:
            request, lse, blocks = scored.request, scored.lse, self._slabs
        return SparseGrad(request, blocks.covering(rows), lse, scale, looked_up[order], order, direct)

    def gradients(
        self, grad_hook: Callable[[np.ndarray, Tensor], None] | None = None
    ) -> Iterator[tuple[np.ndarray, Tensor]]:
        """After a backward pass: the touched rows of this shard and their gradients, a stretch at a time."""
        touched, backend = self._gathered(), kernels.load(self.kernel)
        blocks, direct = touched.blocks, touched.direct.index_select(0, upload(touched.places, self.device))
        slots, within = offsets_of(blocks.size), containing(blocks.start, touched.looked_up)
        slot = slots[within] + touched.looked_up - blocks.start[within]
        edges = np.append(np.flatnonzero(np.diff(slots[:-1] // self._stretch, prepend=-1)), len(blocks))
        for first, last in itertools.pairwise(edges):
            stretch = blocks[first:last]
            gradient = backend.gradient(self.shard, touched.request, stretch, touched.lse, touched.scale)
            low, high = np.searchsorted(within, [first, last])
            gradient.index_add_(0, upload(slot[low:high] - slots[first], self.device), direct[low:high])
            rows = stretch.rows()
            if grad_hook is not None:
                grad_hook(rows, gradient)
            yield rows, gradient

    def _with_shard_seed(self, step: AdagradArgs) -> AdagradArgs:
        """So that a row is rounded by its place in the table, not in the shard."""
        return replace(
            step, rounding_seed=(step.rounding_seed + self.row_start * self.dim * DITHER % 0x10000) % 0x10000
        )

    def step(self, step: AdagradArgs, grad_hook: Callable[[np.ndarray, Tensor], None] | None = None) -> None:
        step = self._with_shard_seed(step)
        if self.kernel == "numba" and grad_hook is None:
            from distgrow.embedding.kernels.with_numba import fused_backward_update

            fused_backward_update(self.shard, self._gathered(), step)
            return
        for rows, gradient in self.gradients(grad_hook):
            kernels.load(self.kernel).update(self.shard.weight, self.shard.accumulator, rows, gradient, step)


def gradient_of(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None, "the backward pass comes first"
    return leaf.grad
