"""The sharded table.

To the model it is two differentiable functions, `lookup` and `log_partition`. They note what they touched,
and after the backward pass `step` turns those notes into gradients and updates, a cache-sized stretch of
rows at a time. So no gradient the size of the table exists, and each row is updated once, with its whole
gradient, whatever the number of workers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.catalog import kernels
from distgrow.catalog.blocks import MASKED, Blocks
from distgrow.catalog.kernels import Request, RowStep, Shard, Touched
from distgrow.catalog.team import Route, Team, upload
from distgrow.catalog.tree import Tree
from distgrow.data.arrays import containing, distinct, offsets_of, owners

INITIAL_SCALE = 0.05


@dataclass
class _Scored:
    route: Route
    request: Request
    blocks: Blocks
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


class Table:
    def __init__(self, tree: Tree, dim: int, bias: np.ndarray, team: Team, kernel: str = "auto") -> None:
        self.tree, self.team, self.dim, self.device = tree, team, dim, team.device
        self.cuts = tree.cuts(team.size)
        self.low, self.high = (int(cut) for cut in self.cuts[team.rank : team.rank + 2])
        # The workers that hold parts of one cluster.
        self.span = team if tree.rank == 1 else Team(team.device)
        load = np.add.reduceat(tree.count, tree.start[:-1]) + 1
        self.kernel = kernels.choose(kernel, team.device, float(np.average(tree.size, weights=load)))
        rows = max(1, self.high - self.low)  # padding needs a row to point at, even in an empty shard
        weight, moment = _zeros(rows, dim, self.device), torch.zeros(rows, device=self.device)
        self.shard = Shard(weight, upload(np.resize(bias[self.low : self.high], rows), self.device), moment)
        self._slab, self._stretch = (1 << 16, 1 << 20) if self.device.type == "cuda" else (2048, 8192)
        self._lookups: list[tuple[Route, Tensor]] = []
        self._scored: _Scored | None = None

    def initialise(self, seed: int, start: Callable[[slice], Tensor]) -> None:
        """Rows from `start`, with noise that is drawn in fixed stretches, whatever the shards."""
        stretch, weight = 4096, self.state()["weight"]
        for first in range(self.low // stretch * stretch, self.high, stretch):
            noise = np.random.default_rng([seed, first]).random((stretch, self.dim), np.float32) - 0.5
            low, high = max(first, self.low), min(first + stretch, self.high)
            values = torch.from_numpy(noise[low - first : high - first]).mul_(INITIAL_SCALE * 12**0.5)
            weight[low - self.low : high - self.low] = values.add_(start(slice(low, high)))

    def state(self) -> dict[str, Tensor]:
        """Views of this shard's rows, to save or to load into."""
        rows = self.high - self.low
        return {"weight": self.shard.weight[:rows], "moment": self.shard.moment[:rows]}

    def route(self, groups: np.ndarray, *details: np.ndarray) -> Route:
        """To whoever holds rows of each group."""
        owner = None if self.span.size > 1 else containing(self.cuts, self.tree.start[groups])
        return Route(self.team, owner, np.stack([groups, *details], axis=1))

    def blocks(self, groups: np.ndarray) -> Blocks:
        """This shard's part of each query's group, in the shard's own row numbers."""
        start, stop = (self.tree.start[at].clip(self.low, self.high) for at in (groups, groups + 1))
        return Blocks.of(start - self.low, stop - start)

    def lookup(self, rows: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Vectors, and where each of `rows` is among them. A row travels once however often it is named."""
        if self.team.size == 1 and not torch.is_grad_enabled():
            return self.shard.weight, rows
        wanted, order, repeats = distinct(rows.ravel())
        places = np.empty_like(order)
        places[order] = owners(repeats)
        route = Route(self.team, containing(self.cuts, wanted), wanted[:, None])
        held = self.shard.weight.index_select(0, upload(route.keys[:, 0] - self.low, self.device))
        vectors = route.answer(held)[0]
        if torch.is_grad_enabled():
            self._lookups.append((route, vectors.requires_grad_()))
        return vectors, places.reshape(rows.shape)

    def log_partition(self, queries: Tensor, groups: np.ndarray, skip: np.ndarray) -> Tensor:
        """log Σ exp(query·row + bias) over each query's group, without its row `skip`. Once a step."""
        route = self.route(groups, skip)
        kind = self.device.type
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        arrived = route.ask(queries.detach().to(precision)).contiguous()
        request = Request(arrived, route.keys[:, 1] - self.low)
        blocks, number = self.blocks(route.keys[:, 0]).slabs(self._slab)
        score = kernels.load(self.kernel).score
        lse, mean = score(self.shard, request, blocks[number == 0])
        for slab in range(1, number.max(initial=0) + 1):
            more_lse, more_mean = score(self.shard, request, blocks[number == slab])
            mean.lerp_(more_mean, torch.sigmoid(more_lse - lse)[:, None])
            lse = torch.logaddexp(lse, more_lse).clamp_min_(MASKED)
        answers = route.answer(lse).detach().requires_grad_()
        self._scored = _Scored(route, request, blocks, lse, answers)
        parts = _ThroughQueries.apply(queries, answers, route.answer(mean))
        return parts[0] if len(parts) == 1 else parts.logsumexp(0)

    def _gathered(self) -> Touched:
        """After a backward pass: bring every gradient to the shard that it concerns."""
        scored, lookups, self._scored, self._lookups = self._scored, self._lookups, None, []
        assert scored is not None
        scale = scored.route.send(gradient_of(scored.answers)).contiguous()
        looked_up = np.concatenate([route.keys[:, 0] for route, _ in lookups]) - self.low
        direct = torch.cat([route.ask(gradient_of(vectors)) for route, vectors in lookups])
        rows, order, _ = distinct(looked_up)
        blocks = scored.blocks.covering(rows)
        return Touched(scored.request, blocks, scored.lse, scale, looked_up[order], order, direct)

    def gradients(
        self, amend: Callable[[np.ndarray, Tensor], None] | None = None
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
            if amend is not None:
                amend(rows, gradient)
            yield rows, gradient

    def step(self, step: RowStep, amend: Callable[[np.ndarray, Tensor], None] | None = None) -> None:
        if self.kernel == "numba" and amend is None:
            from distgrow.catalog.kernels.with_numba import descend

            descend(self.shard, self._gathered(), step)
            return
        for rows, gradient in self.gradients(amend):
            kernels.load(self.kernel).update(self.shard.weight, self.shard.moment, rows, gradient, step)


def _zeros(rows: int, dim: int, device: torch.device) -> Tensor:
    """On a CPU, NumPy's memory has huge pages, which makes scattered reads a quarter faster than torch's."""
    if device.type != "cpu":
        return torch.zeros(rows, dim, device=device)
    memory = np.zeros(rows * dim + 16, np.float32)
    aligned = -memory.ctypes.data % 64 // 4
    return torch.from_numpy(memory[aligned : aligned + rows * dim]).view(rows, dim)


def gradient_of(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None, "the backward pass comes first"
    return leaf.grad
