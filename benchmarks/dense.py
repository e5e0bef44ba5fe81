"""The paper's method written plainly, with batch × catalog tensors: the stand-in for its authors' code.

It is hybrid fading at rank 1. Unlike the paper it has distgrow's encoder, trains every position, and encodes
a history once for the whole chain, so a comparison with it shows the gain from scoring alone.
"""

import torch
from torch import Tensor, nn

from distgrow.config import FadingSettings, ModelSettings
from distgrow.data.batches import Batch
from distgrow.data.histories import Histories
from distgrow.fading.schedule import retention
from distgrow.model.encoder import Encoder


def score_entropy(log_ratios: Tensor, mu: Tensor, alpha: Tensor, target: Tensor, faded: Tensor) -> Tensor:
    """Equations 3, 4 and 10, per unit of β. Shapes: [batch, rows], [rows], and then [batch, 1]."""
    p = ((1 - alpha) * mu).scatter_add(1, target, alpha)
    ratio = p / p.gather(1, faded)
    terms = log_ratios.exp() - ratio * log_ratios + ratio * (ratio.log() - 1)
    return mu[faded[:, 0]] * terms.scatter(1, faded, 0).sum(1)


def reverse_step(log_ratios: Tensor, mu: Tensor, keep: Tensor, faded: Tensor) -> Tensor:
    """Equation 19."""
    ratios = log_ratios.scatter(1, faded, 0).exp()
    earlier = (ratios / keep + (1 - 1 / keep) * mu * ratios.sum(1, keepdim=True)).clamp_min(0)
    forward = ((1 - keep) * mu[faded]).expand_as(earlier).scatter_add(1, faded, keep.expand(faded.shape))
    weights = earlier * forward
    return weights / weights.sum(1, keepdim=True)


class DensePreferGrow(nn.Module):
    """The model with its optimizer. The table's last row is ⊥."""

    def __init__(self, items: int, dim: int = 64, history: int = 50) -> None:
        super().__init__()
        self.settings = FadingSettings()
        self.history = history
        self.table = nn.Parameter(0.05 * torch.randn(items + 1, dim))
        self.non_preference = nn.Parameter(torch.zeros(dim))
        self.encoder = Encoder(ModelSettings(dim=dim, layers=1, history=history, dropout=0.0))
        self.mlp = nn.Sequential(nn.Linear(2 * dim + 1, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))
        share = self.settings.item_share
        mu = torch.cat([torch.full((items,), share / items), torch.tensor([1 - share])])
        self.register_buffer("mu", mu)
        self.optimizer = torch.optim.Adam(self.parameters(), fused=True)

    def _log_ratios(self, faded: Tensor, t: Tensor, user: Tensor) -> Tensor:
        """[batch, rows]."""
        query = self.mlp(torch.cat([self.table[faded[:, 0]], t.expand(len(user), 1), user], 1))
        return query @ self.table.T

    def _draw(self, count: int) -> Tensor:
        return torch.multinomial(self.mu, count, replacement=True)[:, None]

    def step(self, batch: Batch) -> None:
        device = self.table.device
        x = self.table[torch.from_numpy(batch.item).to(device)]
        user = self.encoder(x, batch.segments).flatten(0, 1)
        target = torch.from_numpy(batch.target).long().view(-1, 1).to(device)
        t, for_keeping, for_anonymity = torch.rand(3, len(user), 1, device=device)
        alpha, beta = retention(t, self.settings)
        faded = torch.where(for_keeping < alpha, target, self._draw(len(user)))
        user = torch.where(for_anonymity < self.settings.non_preference, self.non_preference, user)
        loss = score_entropy(self._log_ratios(faded, t, user), self.mu, alpha, target, faded)
        (beta[:, 0] * loss).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.inference_mode()
    def top(self, histories: Histories, k: int) -> Tensor:
        """Items [histories, k], from the last step of one reverse chain."""
        device = self.table.device
        items, is_real = histories.latest(self.history)
        user = self.encoder(self.table[torch.from_numpy(items).to(device)], is_real, last=True)[:, 0]
        times = torch.linspace(1, 0, self.settings.steps + 1, device=device)
        alphas, _ = retention(times, self.settings)
        faded = self._draw(len(user))
        for step, t in enumerate(times[:-1]):
            keep = alphas[step] / alphas[step + 1]
            p = reverse_step(self._log_ratios(faded, t, user), self.mu, keep, faded)
            faded = torch.multinomial(p, 1)
        return p[:, :-1].topk(k).indices
