"""The evaluator: the chance of positive feedback at each position, and a list's rank-weighted sum of them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import Settings
from distgrow.rerank.encoder import Encoded
from distgrow.rerank.layers import Attention, NeighbourMixer, arranged, perceptron


class Evaluator(nn.Module):
    """A logit is the item's own, plus what the order adds.

    The first part is fitted alone. A log shows few orders of the same items, and a search would exploit
    whatever of an item's worth the model had put down to its place.
    """

    order_matters: Tensor  # whether the utility has the second part; validation decides

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        dim = settings.model.dim
        self.alone, self.added = nn.Linear(dim, 1), perceptron(dim, 1)
        self.in_order = NeighbourMixer(settings.rerank.length, dim)
        self.attention = Attention(dim, settings.model.heads)
        # A pair's effect may show in neither item alone. Rows that start as noise then find it only through
        # a product that is there from the first step: here, half attracts and half repels.
        self.likeness = nn.Parameter(torch.diag(2.0 * (-1) ** torch.arange(dim)))
        self.register_buffer("order_matters", torch.tensor(True))

    def forward(self, lists: Encoded, arrangement: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [lists, beams, positions], without the order's part and with it."""
        own = arranged(self.alone(lists.x)[..., 0], lists.layout, arrangement).float()
        x = self.in_order(lists.x, lists.layout, arrangement)
        x = x + self.attention(x, x, lists.layout.is_shown[:, None])
        item = arranged(lists.item, lists.layout, arrangement)
        likeness = (item * F.pad(item @ self.likeness, (0, 0, 1, -1))).sum(3)
        return own, own.detach() + self.added(x)[..., 0] + likeness

    def utility(self, lists: Encoded, arrangement: Tensor) -> Tensor:
        """[lists, beams] the expected DCG."""
        weights = lists.layout.is_shown / torch.log2(lists.layout.positions + 2)
        alone, in_order = self(lists, arrangement)
        return (in_order.where(self.order_matters, alone).sigmoid() * weights[:, None]).sum(2)

    def losses(self, lists: Encoded, positive: Tensor) -> Tensor:
        """[2, lists] the binary cross-entropy of the logged lists, for each kind of logit."""
        logits = torch.stack(self(lists, lists.layout.start))[:, :, 0]
        losses = F.binary_cross_entropy_with_logits(
            logits, positive.float().expand_as(logits), reduction="none"
        )
        return (losses * lists.layout.is_shown).sum(2)
