"""The table under the Triton kernels, which sorts and cuts a step's work on the device.

A worker alone also takes its rows and groups as tensors there. Its step then needs nothing from the host,
and can be replayed as a CUDA graph.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.distributed.all_to_all import AllToAllPlan
from distgrow.distributed.transfer import IndexArray, upload
from distgrow.embedding.kernels import AdagradArgs, with_triton
from distgrow.embedding.sharded import Paths, ShardedEmbedding


class TritonEmbedding(ShardedEmbedding):
    _plan: with_triton.WorkPlan  # of the last scoring

    @cached_property
    def _every_item(self) -> list[Tensor]:
        placed = super().place(np.arange(len(self.tree.row)))
        return [upload(array, self.device) for array in placed]

    @cached_property
    def _slots(self) -> Tensor:
        """[rows] −1, except within `step`, where it names a looked-up row's place among their gradients."""
        return torch.full_like(self.shard.accumulator, -1, dtype=torch.int32)

    @cached_property
    def _blocks(self) -> list[Tensor]:
        """Each group's block, and each block's first row and size. The busiest, which take longest, lead."""
        order = np.argsort(-self.tree.events, kind="stable")
        return [upload(array, self.device) for array in (np.argsort(order), *self.held(order))]

    def plan(self, groups: IndexArray) -> with_triton.WorkPlan:
        block, start, size = self._blocks
        asked = block[upload(groups, self.device)]
        return with_triton.WorkPlan.of(asked, start, size, self.row_end - self.row_start, self.tree.widest)

    def place(self, items: IndexArray) -> Paths:
        if not isinstance(items, Tensor):
            return super().place(items)
        return Paths(*(known[items] for known in self._every_item))

    def route(self, groups: IndexArray, *details: IndexArray) -> AllToAllPlan:
        if not isinstance(groups, Tensor):
            return super().route(groups, *details)
        return AllToAllPlan(self.shard_group, None, torch.stack([groups, *details], 1))

    def lookup(self, rows: IndexArray) -> tuple[Tensor, IndexArray]:
        if not isinstance(rows, Tensor):
            return super().lookup(rows)
        return self._fetch(self.route(rows.ravel())), torch.arange(rows.numel(), device=self.device).view_as(
            rows
        )

    def _score(self, queries: Tensor, groups: IndexArray, skip: IndexArray) -> tuple[Tensor, Tensor]:
        if not len(queries):
            return self.shard.bias.new_empty(0), self.shard.bias.new_empty(queries.shape)
        self._plan = self.plan(groups)
        return with_triton.score(self.shard, queries, upload(skip, self.device), self._plan)

    def log_softmaxes(
        self, queries: Tensor, user: Tensor, group: Tensor, base: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """base + log P(row | group, user) for all rows of each pair of a user and a group, end to end.

        Also returns where each pair's rows begin among those [pairs + 1], and in the shard.
        """
        block, start, size = self._blocks
        start, first = start[block[group]], F.pad(size[block[group]].cumsum(0), (1, 0))
        return (
            with_triton.log_softmaxes(self.shard, queries.contiguous(), user, start, first, base),
            first,
            start,
        )

    def step(self, step: AdagradArgs, grad_hook: Callable[[np.ndarray, Tensor], None] | None = None) -> None:
        scored, scale, looked_up = self._returned()
        if grad_hook is not None and scored:
            amended = self.blocks(scored.route.keys[:, 0]).rows()
            looked_up.append((amended, self.shard.bias.new_zeros(len(amended), self.dim)))
            grad_hook(*looked_up[-1])
        rows = torch.cat([upload(rows, self.device) for rows, _ in looked_up])
        gradients = torch.cat([part for _, part in looked_up]) if len(looked_up) > 1 else looked_up[0][1]
        # Of a row that is named often, one mention wins the slot, and all add their gradients there.
        self._slots[rows] = torch.arange(len(rows), dtype=torch.int32, device=self.device)
        direct = torch.zeros_like(gradients).index_add_(0, self._slots[rows], gradients)
        rule = with_triton.rule_of(self._with_shard_seed(step), self.device)
        if scored and len(scored.lse):
            request = scored.request.queries, upload(scored.request.skip, self.device), self._plan
            with_triton.fused_backward_update(
                self.shard, *request, scored.lse, scale, self._slots, direct, rule
            )
        if len(rows):
            with_triton.update_rest(self.shard, rows, self._slots, direct, rule)
