"""The fading weights μ, sharded beside the table: drawing from them, summing over them, learning them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.config import FadingSettings
from distgrow.data.arrays import containing, offsets_of, owners
from distgrow.distributed.all_to_all import AllToAllPlan
from distgrow.distributed.transfer import upload
from distgrow.embedding.blocks import Blocks
from distgrow.embedding.kernels import AdagradArgs, with_torch
from distgrow.embedding.sharded import ShardedEmbedding, gradient_of
from distgrow.fading.entropy import xlogx
from distgrow.fading.weights import fading_weights

_BAG = 1024  # rows summed in one go: one long sum would be serial on a GPU, and inexact


@dataclass(frozen=True)
class Summary:
    mean: Tensor  # [targets, dim] Σ μ·row over the cluster
    mu_log_mu: Tensor  # [targets]
    mu: Tensor  # [targets, 2] of the two rows that were asked for


@dataclass(frozen=True)
class _Summed:
    route: AllToAllPlan
    blocks: Blocks
    block_of: np.ndarray  # of each request that arrived
    logits: Tensor  # of the blocks' rows
    sums: Tensor  # of each request that arrived, as a function of `logits`
    answers: Tensor  # a leaf


class Replacement:
    """μ is a softmax over each cluster's `logits`. They stay on the host, where the draws are needed."""

    def __init__(self, table: ShardedEmbedding, settings: FadingSettings) -> None:
        self.table, self.learned = table, settings.kind == "adaptive"
        tree, mine = table.tree, slice(table.row_start, table.row_end)
        items = (tree.size - int(tree.item[-1] < 0)).astype(np.float32)[tree.group[mine]]  # less the ⊥
        self.logits = torch.zeros(len(table.shard.bias))
        mu = fading_weights(torch.from_numpy(tree.item[mine] >= 0), torch.from_numpy(items), settings)
        self.logits[: len(mu)] = mu.log()
        self.accumulator = torch.zeros_like(self.logits)
        self._summed: _Summed | None = None

    def state(self) -> dict[str, Tensor]:
        rows = self.table.row_end - self.table.row_start
        return (
            {"fading": self.logits[:rows], "fading_moment": self.accumulator[:rows]} if self.learned else {}
        )

    def _blocks(self, route: AllToAllPlan) -> tuple[Blocks, np.ndarray, np.ndarray]:
        blocks = self.table.blocks(route.keys[:, 0])
        block_of = np.empty_like(blocks.order)
        block_of[blocks.order] = owners(blocks.count)
        return blocks, block_of, offsets_of(blocks.size)

    def draw(self, groups: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """A row of each cluster, with probability μ."""
        route = self.table.route(groups, uniform.view(np.int64))
        blocks, block_of, slots = self._blocks(route)
        rows = blocks.rows()
        running = np.append(0, np.cumsum(self.logits[rows].double().exp().numpy()))
        before, mass = running[slots[block_of]], np.diff(running[slots])[block_of]
        mine, point = self.table.shard_group.share(
            torch.tensor(mass), torch.tensor(route.keys[:, 1]).view(torch.float64)
        )
        slot = np.minimum(containing(running, before + point.numpy()), slots[block_of + 1] - 1)
        drawn = np.where(
            mine.numpy(), blocks.start[block_of] + slot - slots[block_of] + self.table.row_start, 0
        )
        # Only weights that have diverged leave a draw outside its cluster; the loss reports those.
        start = self.table.tree.start
        return route.answer(torch.from_numpy(drawn)).sum(0).numpy().clip(start[groups], start[groups + 1] - 1)

    def summarise(self, groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> Summary:
        """What score entropy needs to know of μ. Differentiable; once a step."""
        table, device = self.table, self.table.device
        route = table.route(groups, first, second)
        blocks, block_of, slots = self._blocks(route)
        rows = blocks.rows()
        logits = self.logits[rows].requires_grad_(self.learned)
        weights = (
            (logits.pin_memory() if device.type == "cuda" else logits).to(device, non_blocking=True).exp()
        )
        bags, _ = blocks.slabs(_BAG)
        starts = upload(offsets_of(bags.size)[:-1], device)
        places, vectors = upload(rows, device), table.shard.weight
        if vectors.dtype != weights.dtype:
            places, vectors = torch.arange(len(rows), device=device), vectors[places].float()
        means = F.embedding_bag(places, vectors, starts, mode="sum", per_sample_weights=weights)
        bag_block, row_block = (upload(owners(n), device) for n in (-(-blocks.size // _BAG), blocks.size))
        means = means.new_zeros(len(blocks), table.dim).index_add(0, bag_block, means)
        scalars = [
            torch.zeros(len(blocks), dtype=torch.float64, device=device).index_add(0, row_block, x.double())
            for x in (weights, xlogx(weights))
        ]
        column = route.keys[:, 1:] - table.row_start - blocks.start[block_of, None]
        here = (column >= 0) & (column < blocks.size[block_of, None])
        asked = F.pad(weights, (0, 1))[
            upload(np.where(here, slots[block_of, None] + column, len(rows)), device)
        ]
        per_block = torch.cat([means, torch.stack(scalars, 1).float()], 1)
        sums = torch.cat([per_block.index_select(0, upload(block_of, device)), asked], 1)
        answers = route.answer(sums.detach()).requires_grad_()
        self._summed = _Summed(route, blocks, block_of, logits, sums, answers)
        mean, total, w_log_w, pair = answers.sum(0).split([table.dim, 1, 1, 2], dim=1)
        return Summary(mean / total, (w_log_w / total - total.log())[:, 0], pair / total)

    def gradients(self) -> tuple[np.ndarray, Tensor | None, Callable[[np.ndarray, Tensor], None]]:
        """After a backward pass: the summed rows, their logits' gradient, and what the table must add."""
        summed, self._summed, device = self._summed, None, self.table.device
        assert summed is not None
        blocks, arrived = summed.blocks, summed.route.send(gradient_of(summed.answers))
        if self.learned:
            summed.sums.backward(arrived)
        of_means = arrived.new_zeros(len(blocks) + 1, self.table.dim)
        of_means.index_add_(0, upload(summed.block_of, device), arrived[:, : self.table.dim])
        stop = np.append(blocks.start + blocks.size, 0)

        def grad_hook(rows: np.ndarray, gradient: Tensor) -> None:
            block = containing(blocks.start, rows)
            weights = upload(self.logits[rows].exp().numpy() * (rows < stop[block]), device)
            gradient.addcmul_(weights[:, None], of_means.index_select(0, upload(block % len(stop), device)))

        return blocks.rows(), summed.logits.grad, grad_hook

    def step(self, step: AdagradArgs) -> None:
        """Update the table, and then μ."""
        rows, gradient, grad_hook = self.gradients()
        self.table.step(step, grad_hook)
        if gradient is not None:
            with_torch.update(
                self.logits[:, None], self.accumulator, rows, gradient[:, None], replace(step, decay=1.0)
            )
