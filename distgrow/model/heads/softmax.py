"""The default head, `model.head=consistent`."""

from torch import Tensor

from distgrow.data.histories import Histories
from distgrow.embedding.items import Targets
from distgrow.embedding.queries import Queries
from distgrow.model.heads.base import Head
from distgrow.partition.tree import Tree


class HierarchicalSoftmaxHead(Head):
    """A softmax at every level of the tree, down to the items.

    Score entropy comes to this head's loss when all preference ratios stem from one distribution.
    """

    is_capturable = True

    @staticmethod
    def softmax_levels(tree: Tree) -> int:
        return tree.depth

    def forward(self, user: Tensor, top_vectors: Tensor, targets: Targets) -> Tensor:
        top_logits, queries = self.project_queries(user, top_vectors)
        lse = targets.log_partition(queries)
        return self.softmax_loss(top_logits, queries, lse, targets)

    def search(self, user: Tensor, top_vectors: Tensor, histories: Histories) -> Queries:
        top_logits, queries = self.project_queries(user, top_vectors)
        device = self.table.device
        return Queries(top_logits.log_softmax(1).to(device), queries.to(device))
