"""The table under the Triton kernels, which sort and cut a step's work on the device.

Given a plan that was made on the device too, a step needs nothing from the host and can be a CUDA graph.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.distributed.transfer import IndexArray, upload
from distgrow.embedding.handle import Handle, ShardScores
from distgrow.embedding.kernels import AdagradArgs, with_triton
from distgrow.embedding.sharded import GradHook, ShardedEmbedding


class _DeviceBlocks(NamedTuple):
    """This shard's part of every group, as one block each. The busiest come first: they take longest."""

    of_group: Tensor  # [groups] each group's block
    start: Tensor  # [blocks] first rows, counted from the shard's first
    size: Tensor  # [blocks]


class TritonEmbedding(ShardedEmbedding):
    """A `ShardedEmbedding` that scores and updates with the Triton kernels."""

    @cached_property
    def _slots(self) -> Tensor:
        """[rows] −1, except inside `step`, where a looked-up row has its place among the gradients."""
        return torch.full_like(self.shard.accumulator, -1, dtype=torch.int32)

    @cached_property
    def _device_blocks(self) -> _DeviceBlocks:
        busiest_first = np.argsort(-self.tree.events, kind="stable")
        start, size = self.held(busiest_first)
        return _DeviceBlocks(
            of_group=upload(np.argsort(busiest_first), self.device),
            start=upload(start, self.device),
            size=upload(size, self.device),
        )

    def work_plan(self, groups: IndexArray) -> with_triton.WorkPlan:
        """The kernels' programs for scoring query q against `groups[q]`."""
        blocks = self._device_blocks
        block = blocks.of_group[upload(groups, self.device)]
        return with_triton.WorkPlan.of(block, blocks.start, blocks.size, self.shard_rows, self.tree.widest)

    def _score(self, queries: Tensor, groups: IndexArray, skip: IndexArray) -> ShardScores:
        if not len(queries):
            return ShardScores(self.shard.bias.new_empty(0), self.shard.bias.new_empty(queries.shape), None)
        work = self.work_plan(groups)
        lse, mean = with_triton.score(self.shard, queries, upload(skip, self.device), work)
        return ShardScores(lse, mean, work)

    def log_softmaxes(
        self, queries: Tensor, user: Tensor, group: Tensor, base: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """base + log P(row | group, user) for all rows of each pair of a user and a group, end to end.

        Also returns where each pair's rows begin among those values [pairs + 1], and in the shard [pairs].
        """
        blocks = self._device_blocks
        block = blocks.of_group[group]
        first_row = blocks.start[block]
        first_value = F.pad(blocks.size[block].cumsum(0), (1, 0))
        values = with_triton.log_softmaxes(
            self.shard, queries.contiguous(), user, first_row, first_value, base
        )
        return values, first_value, first_row

    def step(self, handle: Handle, args: AdagradArgs, grad_hook: GradHook | None = None) -> None:
        rows, gradients = self._direct_gradients(handle, grad_hook)
        # Of a row that is named often, one mention wins the slot, and all add their gradients there.
        self._slots[rows] = torch.arange(len(rows), dtype=torch.int32, device=self.device)
        grad_lookups = torch.zeros_like(gradients).index_add_(0, self._slots[rows], gradients)
        adagrad = with_triton.pack_adagrad(self._with_shard_seed(args), self.device)

        scoring = handle.scoring
        if scoring is not None:
            grad_lse = scoring.shard_gradient()  # a collective, even for a shard that got no query
            if scoring.work is not None:
                assert isinstance(scoring.work, with_triton.WorkPlan)
                with_triton.fused_backward_update(
                    self.shard,
                    scoring.queries,
                    upload(scoring.skip, self.device),
                    scoring.work,
                    scoring.shard_lse,
                    grad_lse,
                    self._slots,
                    grad_lookups,
                    adagrad,
                )
        if len(rows):
            with_triton.update_unscored(self.shard, rows, self._slots, grad_lookups, adagrad)

    def _direct_gradients(self, handle: Handle, grad_hook: GradHook | None) -> tuple[Tensor, Tensor]:
        """Rows of the shard, with repeats, and the gradients that reach them other than through a softmax."""
        rows = [upload(lookup.plan.shard_rows, self.device) for lookup in handle.lookups]
        gradients = [lookup.shard_gradient() for lookup in handle.lookups]
        if grad_hook is not None and handle.scoring is not None:
            # The kernel never stores a scored row's gradient, so the hook adds to zeros that join it there.
            scored_rows = self.blocks(np.asarray(handle.scoring.plan.groups)).rows()
            added = self.shard.bias.new_zeros(len(scored_rows), self.dim)
            grad_hook(scored_rows, added)
            rows.append(upload(scored_rows, self.device))
            gradients.append(added)
        if len(rows) == 1:
            return rows[0], gradients[0]
        return torch.cat(rows), torch.cat(gradients)
