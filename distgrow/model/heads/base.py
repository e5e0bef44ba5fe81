"""The interface of a head, and the softmaxes over clusters that all heads share."""

from abc import ABC, abstractmethod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import Settings
from distgrow.data.histories import Histories
from distgrow.embedding.handle import Handle
from distgrow.embedding.items import Targets
from distgrow.embedding.kernels import AdagradArgs
from distgrow.embedding.queries import Queries
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.model.ops import Ops
from distgrow.partition.tree import Tree


class Head(nn.Module, ABC):
    """P(item | user), as a product of choices along the item's path.

    The choice of a top cluster is a softmax, and so are those at the first `levels` levels below it.
    `top_vectors` [tops, dim] are the top clusters' rows, which the input layer reads too.
    """

    top_bias: Tensor
    is_capturable = False  # whether `forward` needs nothing from the host, so that a CUDA graph can hold it

    def __init__(self, settings: Settings, table: ShardedEmbedding, ops: Ops) -> None:
        super().__init__()
        self.table = table
        self.ops = ops
        tree = table.tree
        self.levels = self.softmax_levels(tree)
        log_counts = np.log1p(tree.events[tree.top_groups])
        self.register_buffer("top_bias", torch.from_numpy(log_counts), persistent=False)
        # A query for the top clusters, and one for each softmax level. All start as the user's vector.
        dim = table.dim
        self.queries = nn.Linear(dim, dim * (1 + self.levels), bias=False)
        self.queries.weight.data = torch.eye(dim).repeat(1 + self.levels, 1) * min(1, 8 / dim**0.5)

    @staticmethod
    @abstractmethod
    def softmax_levels(tree: Tree) -> int:
        """How many of the tree's levels, from the top, are a softmax with the log counts as its bias."""

    @abstractmethod
    def forward(self, user: Tensor, top_vectors: Tensor, targets: Targets) -> Tensor:
        """User vectors [targets, dim] → each target's loss [targets]."""

    @abstractmethod
    def search(self, user: Tensor, top_vectors: Tensor, histories: Histories) -> Queries:
        """User vectors [histories, dim] → their distributions, in the form that top-k takes."""

    def sharded_state(self) -> dict[str, Tensor]:
        """What the head learns for each row of this worker's shard, besides the row itself."""
        return {}

    def update_table(self, handle: Handle, args: AdagradArgs) -> None:
        """After the backward pass, update the table and `sharded_state`."""
        self.table.step(handle, args)

    def project_queries(self, user: Tensor, top_vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of the top clusters [users, tops], and each softmax level's query [users, levels, dim]."""
        dim = self.table.dim
        top_projection, level_projections = self.queries.weight.tensor_split([dim])
        queries = F.linear(user, level_projections).view(len(user), self.levels, dim)
        if len(user) > len(top_vectors):  # projecting the clusters is then cheaper than projecting the users
            return F.linear(user, top_vectors @ top_projection, self.top_bias), queries
        return F.linear(F.linear(user, top_projection), top_vectors, self.top_bias), queries

    def softmax_loss(self, top_logits: Tensor, queries: Tensor, lse: Tensor, targets: Targets) -> Tensor:
        """[targets] −log P of each target's path, down to the last softmax level.

        `top_logits` and `queries` are from `project_queries`, and `lse` from `targets.log_partition`.
        """
        plan = targets.plan
        loss = F.cross_entropy(top_logits, plan.top, reduction="none")
        if self.levels == 0:
            return loss
        path_logits = self.ops.path_logits(queries, targets.vectors, plan.places[:, : self.levels])
        return loss - path_logits - plan.bias + lse[:, : self.levels].sum(1)
