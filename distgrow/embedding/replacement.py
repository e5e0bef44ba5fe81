"""The weights μ with which a cluster's rows replace a faded item. They are sharded beside the table."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.data.arrays import containing, offsets_of, owners
from distgrow.distributed.all_to_all import AllToAllPlan
from distgrow.distributed.sampling import locate_draw
from distgrow.distributed.transfer import upload
from distgrow.embedding.blocks import Blocks
from distgrow.embedding.handle import Handle, WeightedSums, gradient_of
from distgrow.embedding.kernels import AdagradArgs, with_torch
from distgrow.embedding.sharded import GradHook, ShardedEmbedding

_BAG_ROWS = 1024  # summed in one go: one long sum would be serial on a GPU, and inexact
_LEAST_LOGIT = -69.0  # keeps w·log w at zero, and its gradient finite, where a weight is zero


@dataclass(frozen=True)
class Summary:
    """What score entropy needs to know of μ over each target's cluster."""

    mean: Tensor  # [targets, dim] Σ μ·row
    mu_log_mu: Tensor  # [targets] Σ μ·log μ
    mu_target: Tensor  # [targets]
    mu_faded: Tensor  # [targets]


class ReplacementGradients(NamedTuple):
    """What a backward pass through a `Summary` leaves for one shard."""

    rows: np.ndarray  # that were summed, counted from the shard's first
    logits: Tensor | None  # the gradient of their logits, if μ is learned
    grad_hook: GradHook  # adds the gradient that reaches the table's rows through Σ μ·row


class _Clusters(NamedTuple):
    """This shard's part of the clusters that some requests name, as one block each."""

    blocks: Blocks
    block_of: np.ndarray  # [arrived] of each request
    first_slot: np.ndarray  # [blocks + 1] where a block begins among the rows of all, laid end to end


class Replacement:
    """A distribution μ over each cluster's rows: the softmax of `logits`.

    The logits stay on the host, where the draws are made. `initial` gives μ for rows, from whether each is
    an item and how many items its cluster has. Drawing, summing and updating are collectives.
    """

    def __init__(
        self, table: ShardedEmbedding, initial: Callable[[Tensor, Tensor], Tensor], learned: bool
    ) -> None:
        self.table = table
        self.learned = learned
        tree = table.tree
        own = slice(table.row_start, table.row_end)
        has_negative_rows = tree.item[-1] < 0  # then each cluster ends in a row that is no item
        group_items = tree.size - 1 if has_negative_rows else tree.size
        cluster_items = group_items.astype(np.float32)[tree.group[own]]
        mu = initial(torch.from_numpy(tree.item[own] >= 0), torch.from_numpy(cluster_items))
        self.logits = torch.zeros(len(table.shard.bias))
        self.logits[: len(mu)] = mu.log()
        self.accumulator = torch.zeros_like(self.logits)

    def state(self) -> dict[str, Tensor]:
        """Views of this shard's learned values, to save or to load into."""
        if not self.learned:
            return {}
        rows = self.table.shard_rows
        return {"fading": self.logits[:rows], "fading_moment": self.accumulator[:rows]}

    def _clusters(self, route: AllToAllPlan) -> _Clusters:
        blocks = self.table.blocks(route.keys[:, 0])
        block_of = np.empty_like(blocks.order)
        block_of[blocks.order] = owners(blocks.count)
        return _Clusters(blocks, block_of, offsets_of(blocks.size))

    def draw(self, clusters: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """A row of each of these clusters, with probability μ."""
        table = self.table
        route = table.route_to_groups(clusters, uniform.view(np.int64))
        blocks, block_of, first_slot = self._clusters(route)
        weights = self.logits[blocks.rows()].double().exp().numpy()
        running = np.append(0, np.cumsum(weights))
        mass = np.diff(running[first_slot])[block_of]
        arrived_uniform = torch.tensor(route.keys[:, 1]).view(torch.float64)
        is_mine, point = locate_draw(table.shard_group, torch.tensor(mass), arrived_uniform)

        low = first_slot[block_of]
        high = first_slot[block_of + 1]
        slot = np.minimum(containing(running, running[low] + point.numpy()), high - 1)
        row = table.row_start + blocks.start[block_of] + slot - low
        drawn = route.combine(torch.from_numpy(np.where(is_mine.numpy(), row, 0))).sum(0).numpy()
        # Only weights that have diverged leave a draw outside its cluster; the loss reports those.
        return drawn.clip(table.tree.start[clusters], table.tree.start[clusters + 1] - 1)

    def summarise(self, target_rows: np.ndarray, faded_rows: np.ndarray, handle: Handle) -> Summary:
        """Differentiable sums over the clusters of `target_rows`. What they read joins `handle`."""
        assert handle.weighted_sums is None, "a forward pass sums once"
        table = self.table
        route = table.route_to_groups(table.tree.group[target_rows], target_rows, faded_rows)
        clusters = self._clusters(route)
        rows = clusters.blocks.rows()
        logits = self.logits[rows].requires_grad_(self.learned)
        device_logits = logits
        if table.device.type == "cuda":
            device_logits = logits.pin_memory().to(table.device, non_blocking=True)
        weights = device_logits.exp()  # μ before it is normalised, which takes every shard's total

        block_sums = self._block_sums(clusters.blocks, rows, weights, device_logits)
        request_sums = block_sums.index_select(0, upload(clusters.block_of, table.device))
        shard_sums = torch.cat([request_sums, self._weights_at(route.keys[:, 1:], clusters, weights)], 1)
        leaf = route.combine(shard_sums.detach()).requires_grad_()
        handle.weighted_sums = WeightedSums(
            route, clusters.blocks, clusters.block_of, logits, shard_sums, leaf
        )

        weighted_rows, total, w_log_w, pair = leaf.sum(0).split([table.dim, 1, 1, 2], dim=1)
        mu_target, mu_faded = (pair / total).unbind(1)
        mu_log_mu = (w_log_w / total - total.log())[:, 0]
        return Summary(weighted_rows / total, mu_log_mu, mu_target, mu_faded)

    def _block_sums(self, blocks: Blocks, rows: np.ndarray, weights: Tensor, logits: Tensor) -> Tensor:
        """[blocks, dim + 2]: Σ w·row, Σ w and Σ w·log w over each block's `rows`."""
        device = self.table.device
        vectors = self.table.shard.weight
        places = upload(rows, device)
        if vectors.dtype != weights.dtype:
            vectors = vectors[places].float()
            places = torch.arange(len(rows), device=device)
        bags, _ = blocks.split_rows(_BAG_ROWS)
        bag_starts = upload(offsets_of(bags.size)[:-1], device)
        bag_sums = F.embedding_bag(places, vectors, bag_starts, mode="sum", per_sample_weights=weights)
        block_of_bag = upload(owners(-(-blocks.size // _BAG_ROWS)), device)
        weighted_rows = bag_sums.new_zeros(len(blocks), self.table.dim).index_add(0, block_of_bag, bag_sums)

        block_of_row = upload(owners(blocks.size), device)
        zeros = torch.zeros(len(blocks), dtype=torch.float64, device=device)
        total = zeros.index_add(0, block_of_row, weights.double())
        w_log_w = zeros.index_add(0, block_of_row, (weights * logits.clamp_min(_LEAST_LOGIT)).double())
        return torch.cat([weighted_rows, torch.stack([total, w_log_w], 1).float()], 1)

    def _weights_at(self, table_rows: np.ndarray, clusters: _Clusters, weights: Tensor) -> Tensor:
        """The weights of `table_rows` [arrived, 2], and zero for those that another shard holds."""
        block = clusters.block_of[:, None]
        column = table_rows - self.table.row_start - clusters.blocks.start[block]
        is_held = (column >= 0) & (column < clusters.blocks.size[block])
        slot = np.where(is_held, clusters.first_slot[block] + column, len(weights))
        return F.pad(weights, (0, 1))[upload(slot, weights.device)]

    def gradients(self, handle: Handle) -> ReplacementGradients:
        """After the backward pass, bring the sums' gradients to the shards that took the sums."""
        sums = handle.weighted_sums
        assert sums is not None
        device = self.table.device
        dim = self.table.dim
        blocks = sums.blocks
        grad_sums = sums.route.dispatch_each(gradient_of(sums.leaf))
        if self.learned:
            sums.shard_sums.backward(grad_sums)
        # One more block, with no gradient, stands for the rows that lie before the first.
        grad_weighted_rows = grad_sums.new_zeros(len(blocks) + 1, dim)
        grad_weighted_rows.index_add_(0, upload(sums.block_of, device), grad_sums[:, :dim])
        block_stop = np.append(blocks.start + blocks.size, 0)

        def grad_hook(rows: np.ndarray, gradient: Tensor) -> None:
            block = containing(blocks.start, rows) % len(block_stop)
            weights = np.where(rows < block_stop[block], self.logits[rows].exp().numpy(), 0)
            grad_rows = grad_weighted_rows.index_select(0, upload(block, device))
            gradient.addcmul_(upload(weights, device)[:, None], grad_rows)

        return ReplacementGradients(blocks.rows(), sums.logits.grad, grad_hook)

    def step(self, handle: Handle, args: AdagradArgs) -> None:
        """Update the table, and then μ."""
        rows, grad_logits, grad_hook = self.gradients(handle)
        self.table.step(handle, args, grad_hook)
        if grad_logits is not None:
            undecayed = replace(args, decay=1.0)
            with_torch.update(self.logits[:, None], self.accumulator, rows, grad_logits[:, None], undecayed)
