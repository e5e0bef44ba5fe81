"""The paper's head: preference ratios s[y] = e_y · MLP(e_{x_t}, t, u) within a cluster (Equation 12)."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import FadingSettings
from distgrow.data import noise
from distgrow.distributed.transfer import upload
from distgrow.embedding.blocks import Tile
from distgrow.embedding.queries import WithinCluster
from distgrow.embedding.replacement import Replacement
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.fading.draws import draw_fading
from distgrow.fading.entropy import score_entropy
from distgrow.fading.growing import grow, pin
from distgrow.fading.schedule import retention
from distgrow.fading.weights import negative_offset
from distgrow.jit.constants import MASKED

_FREQUENCIES = 8
_LARGEST_RATIO = 60.0  # guidance extrapolates, and exp must stay finite
_TIE_BREAK = 1e-12  # the chain gives many items no probability at all; their ratios order them


class RatioHead(nn.Module):
    def __init__(self, table: ShardedEmbedding, settings: FadingSettings) -> None:
        super().__init__()
        self.table, self.settings, self.replacement = table, settings, Replacement(table, settings)
        dim = table.dim
        self._offset = settings.offset and settings.has_negative
        self.non_preference = nn.Parameter(torch.zeros(dim))  # φ
        self.of_item, self.of_user = nn.Linear(dim, 2 * dim, bias=False), nn.Linear(dim, 2 * dim, bias=False)
        self.of_time, self.out = nn.Linear(2 * _FREQUENCIES, 2 * dim), nn.Linear(2 * dim, dim)

    def _at(self, t: Tensor) -> Tensor:
        angles = t[..., None] * torch.arange(1, _FREQUENCIES + 1, device=t.device) * (torch.pi / 2)
        return self.of_time(torch.cat([angles.sin(), angles.cos()], -1))

    def query(self, faded: Tensor, t: Tensor, user: Tensor) -> Tensor:
        return self.out(F.gelu(self.of_item(faded) + self._at(t) + self.of_user(user))).float()

    def fade(self, rows: np.ndarray, keys: np.ndarray, step: int) -> tuple[np.ndarray, ...]:
        """Algorithm 1's draws for each target: t, the row x_t, and whether φ stands in for the user.

        The last array is each draw's importance weight.
        """
        t, kept, weight = draw_fading(noise.uniform(keys, 0), noise.uniform(keys, 1), step, self.settings)
        drawn = self.replacement.draw(self.table.tree.group[rows], noise.uniform(keys, 2))
        return t, np.where(kept, rows, drawn), noise.uniform(keys, 3) < self.settings.non_preference, weight

    def ask(
        self, user: Tensor, rows: np.ndarray, target: Tensor, keys: np.ndarray, step: int
    ) -> tuple[Tensor, np.ndarray, Callable[[Tensor], Tensor]]:
        """Queries for the targets' clusters, the row x_t that each skips, and log-sum-exps → losses."""
        device = user.device
        times, faded_rows, anonymous, weight = self.fade(rows, keys, step)
        vectors, places = self.table.lookup(faded_rows)
        faded, t = vectors.index_select(0, upload(places, device)), upload(times, device)
        query = self.query(
            faded, t, torch.where(upload(anonymous, device)[:, None], self.non_preference, user)
        )
        summary = self.replacement.summarise(self.table.tree.group[rows], rows, faded_rows)
        mu_target, mu_faded = summary.mu.unbind(1)
        kept, (alpha, beta) = upload(rows == faded_rows, device), retention(t, self.settings)
        offset, tree = torch.zeros_like(t), self.table.tree
        if self._offset:
            items = upload(tree.size[tree.group[rows]] - 1, device)
            offset = negative_offset(alpha, items, self.settings) * upload(tree.item[faded_rows] < 0, device)

        def loss(lse: Tensor) -> Tensor:
            return (
                upload(weight, device)
                * beta
                * score_entropy(
                    alpha=alpha,
                    kept=kept,
                    mu_target=mu_target,
                    mu_faded=mu_faded,
                    target_ratio=((query * target).sum(1) + offset) * ~kept,
                    total=(lse + offset).exp() + 1,
                    mean_ratio=(query * (summary.mean - mu_faded[:, None] * faded)).sum(1)
                    + offset * (1 - mu_faded),
                    mu_log_mu=summary.mu_log_mu,
                )
            )

        return query, faded_rows, loss

    def grower(self, user: Tensor, keys: np.ndarray) -> WithinCluster:
        """Scores within a cluster: the last step of one chain (Algorithm 2), or the chain's expected result.

        Exact ratios at any t give that result, so each time's estimate is weighted by how much it trains.
        """
        table, shard_group, settings = self.table, self.table.shard_group, self.settings
        personal, impersonal = self.of_user(user), self.of_user(self.non_preference)
        times = torch.linspace(1, 0, settings.steps + 1)
        if settings.ranking == "expected":
            times -= 0.5 / settings.steps
        alphas, betas = (values.tolist() for values in retention(times, settings))
        moments, logits = self._at(times.to(user.device)), self.replacement.logits.to(user.device)

        def within(tile: Tile, users: np.ndarray, clusters: np.ndarray) -> Tensor:
            rows, padding = tile.take(table.shard.weight).float(), tile.take_scalars(table.shard.bias, MASKED)
            mu = tile.take_scalars(logits, -torch.inf).exp()
            mu /= shard_group.all_reduce(mu.sum(2, keepdim=True))
            chains = noise.mix(keys[users] + clusters.astype(np.uint64), 0)[..., None]
            own, weights = personal[tile.up(users)], mu.expand(-1, users.shape[1], -1)
            order, faded_mass = torch.zeros_like(weights), 0.0
            # ⊥ is a cluster's last row, which at rank 1 only the last worker holds.
            negative = tile.up(
                (table.tree.start[clusters + 1] - 1 - table.row_start - tile.blocks.start[:, None])[..., None]
            )
            items = tile.up(table.tree.size[clusters][..., None] - 1)
            uniform = tile.up(noise.uniform(chains, np.arange(settings.steps)[:, None, None, None]))
            if self._offset:
                offsets = negative_offset(
                    tile.up(np.array(alphas, np.float32))[:, None, None, None], items, settings
                )
            for step in range(settings.steps):
                here = shard_group.draw(weights, uniform[step])
                faded = shard_group.all_reduce(
                    rows.gather(1, here.clamp_min(0).expand(-1, -1, table.dim)) * (here >= 0)
                )
                state = self.of_item(faded).add_(moments[step])
                hidden = F.gelu(state + own)
                if settings.guidance != 1:  # Equation 22; s is linear in `hidden`, so one pass serves both
                    hidden = torch.lerp(F.gelu(state + impersonal), hidden, settings.guidance)
                ratios = (self.out(hidden) @ rows.mT).add_(padding)
                if self._offset:
                    ratios += shard_group.all_reduce(offsets[step] * (here == negative))
                ratios = pin(ratios.clamp_max_(_LARGEST_RATIO).exp_(), here)
                if settings.ranking == "expected" or step == settings.steps - 1:
                    weight = alphas[step] * betas[step] if settings.ranking == "expected" else 1
                    order.addcdiv_(ratios, shard_group.all_reduce(ratios.sum(2, keepdim=True)), value=weight)
                    faded_mass += weight * (1 - alphas[step])
                if settings.ranking == "chain":
                    weights = grow(ratios, mu, here, alphas[step] / alphas[step + 1], shard_group.all_reduce)
            if settings.ranking == "expected":  # p_t = α·p₀ + (1 − α)·μ, solved for p₀
                weights = (order - faded_mass * mu).clamp_min_(0)
            weights /= shard_group.all_reduce(weights.sum(2, keepdim=True))
            return weights.add_(order, alpha=_TIE_BREAK).clamp_(1e-37, 1).log_()

        return within
