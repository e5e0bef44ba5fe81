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
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distgrow.catalog import kernels
from distgrow.catalog.blocks import MASKED, Blocks
from distgrow.catalog.kernels import Request, RowStep, Shard, Touched
from distgrow.catalog.team import Index, Route, Team, upload
from distgrow.catalog.tree import Tree
from distgrow.data.arrays import containing, distinct, offsets_of, owners

INITIAL_SCALE = 0.05


class Placed(NamedTuple):
    """Where items lie in the tree."""

    top: Index  # [...]
    rows: Index  # [..., depth] from the top cluster down
    groups: Index  # [..., depth] of those rows
    bias: Index  # [...] summed over those rows


@dataclass
class _Scored:
    route: Route
    request: Request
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
    def __init__(self, tree: Tree, dim: int, bias: np.ndarray, team: Team, kernel: str) -> None:
        self.tree, self.team, self.dim, self.device = tree, team, dim, team.device
        self.bias, self.kernel = bias, kernel
        self.cuts = tree.cuts(team.size)
        self.low, self.high = (int(cut) for cut in self.cuts[team.rank : team.rank + 2])
        # The workers that hold parts of one cluster.
        self.span = team if tree.rank == 1 else Team(team.device)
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

    def place(self, items: Index) -> Placed:
        top, rows = self.tree.paths(items)
        return Placed(top, rows, self.tree.group[rows], np.einsum("...l->...", self.bias[rows]))

    def route(self, groups: Index, *details: Index) -> Route:
        """To whoever holds rows of each group."""
        owner = None if self.span.size == self.team.size else containing(self.cuts, self.tree.start[groups])
        return Route(self.team, owner, np.stack([groups, *details], axis=1))

    def held(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """This shard's part of each group: its first row, in the shard's own numbers, and its size."""
        start, stop = (self.tree.start[at].clip(self.low, self.high) for at in (groups, groups + 1))
        return start - self.low, stop - start

    def blocks(self, groups: np.ndarray) -> Blocks:
        return Blocks.of(*self.held(groups))

    def lookup(self, rows: Index) -> tuple[Tensor, Index]:
        """Vectors, and where each of `rows` is among them. A row travels once however often it is named."""
        if self.team.size == 1 and not torch.is_grad_enabled():
            return self.shard.weight, rows
        wanted, order, repeats = distinct(rows.ravel())
        places = np.empty_like(order)
        places[order] = owners(repeats)
        route = Route(self.team, containing(self.cuts, wanted), wanted[:, None])
        return self._fetch(route), places.reshape(rows.shape)

    def _fetch(self, route: Route) -> Tensor:
        held = self.shard.weight.index_select(0, upload(route.keys[:, 0] - self.low, self.device))
        vectors = route.answer(held)[0]
        if torch.is_grad_enabled():
            self._lookups.append((route, vectors.requires_grad_()))
        return vectors

    def log_partition(self, queries: Tensor, groups: Index, skip: Index) -> Tensor:
        """log Σ exp(query·row + bias) over each query's group, without its row `skip`. Once a step."""
        route = self.route(groups, skip)
        kind = self.device.type
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        arrived = route.ask(queries.detach().to(precision)).contiguous()
        request = Request(arrived, route.keys[:, 1] - self.low)
        lse, mean = self._score(arrived, route.keys[:, 0], request.skip)
        answers = route.answer(lse).detach().requires_grad_()
        self._scored = _Scored(route, request, lse, answers)
        parts = _ThroughQueries.apply(queries, answers, route.answer(mean))
        return parts[0] if len(parts) == 1 else parts.logsumexp(0)

    def _score(self, queries: Tensor, groups: Index, skip: Index) -> tuple[Tensor, Tensor]:
        self._slabs, number = self.blocks(groups).slabs(self._slab)
        score, request = kernels.load(self.kernel).score, Request(queries, skip)
        lse, mean = score(self.shard, request, self._slabs[number == 0])
        for slab in range(1, number.max(initial=0) + 1):
            more_lse, more_mean = score(self.shard, request, self._slabs[number == slab])
            mean.lerp_(more_mean, torch.sigmoid(more_lse - lse)[:, None])
            lse = torch.logaddexp(lse, more_lse).clamp_min_(MASKED)
        return lse, mean

    def _returned(self) -> tuple[_Scored, Tensor, list[tuple[Index, Tensor]]]:
        """After a backward pass, bring every gradient to the shard that it concerns.

        Returns the scoring, the gradient of its log-sum-exps, and each look-up's rows and gradients.
        """
        scored, lookups, self._scored, self._lookups = self._scored, self._lookups, None, []
        assert scored is not None
        scale = scored.route.send(gradient_of(scored.answers)).contiguous()
        return (
            scored,
            scale,
            [(route.keys[:, 0] - self.low, route.ask(gradient_of(x))) for route, x in lookups],
        )

    def _gathered(self) -> Touched:
        scored, scale, lookups = self._returned()
        looked_up, direct = np.concatenate([rows for rows, _ in lookups]), torch.cat([x for _, x in lookups])
        rows, order, _ = distinct(looked_up)
        blocks = self._slabs.covering(rows)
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
