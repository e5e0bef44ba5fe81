"""The evaluator: the chance of positive feedback at each position, and a list's rank-weighted sum of them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import Settings
from distgrow.rerank.encoder import Encoded
from distgrow.rerank.layers import Attention, NeighbourMixer, arranged, from_above, perceptron


class Evaluator(nn.Module):
    """The network that predicts feedback. A logit is the item's own part, plus a part that the order adds.

    The first part is fitted alone. A log shows few orders of the same items, and a search would exploit
    whatever of an item's worth the model had put down to its place.
    """

    order_matters: Tensor  # whether the utility has the second part; validation decides

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        dim = settings.model.dim
        self.alone = nn.Linear(dim, 1)
        self.added = perceptron(dim, 1)
        self.in_order = NeighbourMixer(settings.rerank.length, dim)
        self.attention = Attention(dim, settings.model.heads)
        # A bilinear form of two neighbours' rows. A pair's effect may show in neither item alone, and rows
        # that start as noise then find it only through a product that is there from the first step. So it
        # starts as a diagonal of alternating signs: half of the dimensions attract, and half repel.
        self.likeness = nn.Parameter(torch.diag(2.0 * (-1) ** torch.arange(dim)))
        self.register_buffer("order_matters", torch.tensor(True))

    def forward(self, lists: Encoded, arrangement: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [lists, beams, positions], without the order's part and with it."""
        layout = lists.layout
        own_logits = arranged(self.alone(lists.x)[..., 0], layout, arrangement).float()
        x = self.in_order(lists.x, layout, arrangement)
        x = x + self.attention(x, x, layout.is_shown[:, None])
        item = arranged(lists.item, layout, arrangement)
        likeness = (item * from_above(item @ self.likeness)).sum(3)
        return own_logits, own_logits.detach() + self.added(x)[..., 0] + likeness

    def utility(self, lists: Encoded, arrangement: Tensor) -> Tensor:
        """[lists, beams] the expected DCG."""
        discounts = lists.layout.is_shown / torch.log2(lists.layout.positions + 2)
        without_order, with_order = self(lists, arrangement)
        logits = torch.where(self.order_matters, with_order, without_order)
        return (logits.sigmoid() * discounts[:, None]).sum(2)

    def losses(self, lists: Encoded, positive: Tensor) -> Tensor:
        """[2, lists] the binary cross-entropy of the logged lists, without the order's part and with it."""
        logits = torch.stack(self(lists, lists.layout.start))[:, :, 0]  # [2, lists, positions]
        labels = positive.float().expand_as(logits)
        losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return (losses * lists.layout.is_shown).sum(2)
