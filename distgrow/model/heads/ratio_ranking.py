"""Ranking a cluster's items by preference ratios: Algorithm 2, with the guidance of Equation 22."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from distgrow.config import FadingSettings
from distgrow.data import noise
from distgrow.distributed.transfer import upload
from distgrow.embedding.blocks import Tile
from distgrow.embedding.queries import OpenClusters
from distgrow.embedding.replacement import Replacement
from distgrow.fading.growing import grow, pin
from distgrow.fading.schedule import retention
from distgrow.fading.weights import negative_offset, uses_offset
from distgrow.model.heads.ratio_mlp import RatioMLP

_LARGEST_LOG_RATIO = 60.0  # guidance extrapolates, and exp must stay finite
_TIE_BREAK = 1e-12  # the chain gives many items no probability at all; their ratios order them
_LEAST_PROBABILITY = 1e-37  # its log is finite in fp32


class RatioRanking:
    """log P(row | cluster, user) for some users, as the `WithinCluster` function of their search.

    `user` is [users, dim], and `keys` [users] seeds each user's draws.
    """

    def __init__(
        self,
        mlp: RatioMLP,
        replacement: Replacement,
        settings: FadingSettings,
        user: Tensor,
        keys: np.ndarray,
    ) -> None:
        self.mlp = mlp
        self.table = replacement.table
        self.settings = settings
        self.keys = keys
        self.mu_logits = replacement.logits.to(user.device)
        times = torch.linspace(1, 0, settings.steps + 1)
        if settings.ranking == "expected":
            times -= 0.5 / settings.steps  # the middle of each step
        self.alphas, self.betas = retention(times, settings)
        # The parts of the MLP's hidden layer that are the same in every cluster.
        self.time_terms = mlp.project_time(times.to(user.device))
        self.user_terms = mlp.user_proj(user)
        self.non_preference_term = mlp.user_proj(mlp.non_preference)

    def __call__(self, tile: Tile, users: np.ndarray, clusters: np.ndarray) -> Tensor:
        opened = OpenClusters(self.table, tile, clusters)
        chains = _Chains(self, opened, users, clusters)
        if self.settings.ranking == "chain":
            weights, tie_break = chains.follow()
        else:
            weights, tie_break = chains.expected_result()
        weights /= opened.total(weights)
        return weights.add_(tie_break, alpha=_TIE_BREAK).clamp_(_LEAST_PROBABILITY, 1).log_()


class _Chains:
    """One reverse chain for each pair of a user and a cluster in a tile. Values are [blocks, queries, rows].

    `follow` and `expected_result` each return weights of the rows, and values that break their ties.
    """

    def __init__(
        self, ranking: RatioRanking, opened: OpenClusters, users: np.ndarray, clusters: np.ndarray
    ) -> None:
        self._ranking = ranking
        self._opened = opened
        self._settings = ranking.settings
        self._alphas = ranking.alphas.tolist()
        device = opened.vectors.device
        self._user_terms = ranking.user_terms[upload(users, device)]

        self._mu = opened.take(ranking.mu_logits, -torch.inf).exp()  # [blocks, 1, rows]
        self._mu /= opened.total(self._mu)
        self._mu_of_each = self._mu.expand(-1, users.shape[1], -1)

        chain_keys = noise.mix(ranking.keys[users] + clusters.astype(np.uint64), 0)[..., None]
        steps = np.arange(self._settings.steps)[:, None, None, None]
        self._uniform = upload(noise.uniform(chain_keys, steps), device)  # [steps, blocks, queries, 1]
        self._offsets = None
        if uses_offset(self._settings):
            alphas = upload(ranking.alphas.numpy(), device)[:, None, None, None]
            self._offsets = negative_offset(alphas, opened.size - 1, self._settings)

    def follow(self) -> tuple[Tensor, Tensor]:
        """Follow one random path from μ, as the paper does, and give the distribution of its last step."""
        opened = self._opened
        weights = self._mu_of_each
        for step in range(self._settings.steps):
            faded = opened.draw(weights, self._uniform[step])
            ratios = self._ratios(step, faded)
            if step == self._settings.steps - 1:
                last_ratios = ratios / opened.total(ratios)
            keep = self._alphas[step] / self._alphas[step + 1]
            weights = grow(ratios, self._mu, faded, keep, opened.add_parts)
        return weights, last_ratios

    def expected_result(self) -> tuple[Tensor, Tensor]:
        """Estimate the distribution p₀ that the chain ends in.

        Exact ratios at any time give p_t = α·p₀ + (1 − α)·μ, which can be solved for p₀. The estimates of
        all times are averaged, each weighted by how much its time is trained.
        """
        opened = self._opened
        betas = self._ranking.betas.tolist()
        summed_p = torch.zeros_like(self._mu_of_each)
        summed_mu_share = 0.0
        for step in range(self._settings.steps):
            faded = opened.draw(self._mu_of_each, self._uniform[step])
            ratios = self._ratios(step, faded)
            weight = self._alphas[step] * betas[step]
            summed_p.addcdiv_(ratios, opened.total(ratios), value=weight)
            summed_mu_share += weight * (1 - self._alphas[step])
        return (summed_p - summed_mu_share * self._mu).clamp_min_(0), summed_p

    def _ratios(self, step: int, faded: Tensor) -> Tensor:
        """exp s of every row against x_t, which is the column `faded`."""
        ranking = self._ranking
        opened = self._opened
        shared_terms = ranking.mlp.item_proj(opened.vectors_at(faded)).add_(ranking.time_terms[step])
        hidden = F.gelu(shared_terms + self._user_terms)
        if self._settings.guidance != 1:
            # Equation 22 mixes two sets of ratios. They are linear in `hidden`, so one product serves both.
            unguided = F.gelu(shared_terms + ranking.non_preference_term)
            hidden = torch.lerp(unguided, hidden, self._settings.guidance)
        log_ratios = (ranking.mlp.out_proj(hidden) @ opened.vectors.mT).add_(opened.bias)
        if self._offsets is not None:
            is_negative = faded == opened.last_column  # ⊥ is a cluster's last row
            log_ratios += opened.add_parts(torch.where(is_negative, self._offsets[step], 0))
        return pin(log_ratios.clamp_max_(_LARGEST_LOG_RATIO).exp_(), faded)
