"""The paper's head, `model.head=ratio`."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distgrow.config import Settings
from distgrow.data import noise
from distgrow.data.histories import Histories
from distgrow.distributed.transfer import upload
from distgrow.embedding.handle import Handle
from distgrow.embedding.items import Targets
from distgrow.embedding.kernels import AdagradArgs
from distgrow.embedding.queries import Queries
from distgrow.embedding.replacement import Replacement
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.errors import UserError
from distgrow.fading.draws import draw_fading
from distgrow.fading.entropy import score_entropy
from distgrow.fading.schedule import retention
from distgrow.fading.weights import fading_weights, negative_offset, uses_offset
from distgrow.model.heads.base import Head
from distgrow.model.heads.ratio_mlp import RatioMLP
from distgrow.model.heads.ratio_ranking import RatioRanking
from distgrow.model.ops import Ops
from distgrow.partition.tree import Tree

# Salts, which give each of a target's draws a random number of its own.
_TIME, _KEPT, _REPLACEMENT, _ANONYMOUS = range(4)


class Fading(NamedTuple):
    """Algorithm 1's draws for some targets. Each array is [targets]."""

    t: np.ndarray
    faded_rows: np.ndarray  # x_t
    is_anonymous: np.ndarray  # whether φ stands in for the user
    importance: np.ndarray  # the draw's weight in the loss


class RatioHead(Head):
    """PreferGrow within a cluster: preference ratios, trained by score entropy. Clusters are a softmax."""

    def __init__(self, settings: Settings, table: ShardedEmbedding, ops: Ops) -> None:
        super().__init__(settings, table, ops)
        if table.is_offloaded:
            raise UserError(
                "The ratio head needs its table on the GPU. Use more workers, or table.format=bf16."
            )
        self.settings = settings.fading  # those that only affect ranking may be replaced after training
        self.seed = settings.seed
        self.mlp = RatioMLP(table.dim)
        initial_mu = partial(fading_weights, settings=self.settings)
        self.replacement = Replacement(table, initial_mu, learned=self.settings.kind == "adaptive")

    @staticmethod
    def softmax_levels(tree: Tree) -> int:
        return tree.depth - 1

    def sharded_state(self) -> dict[str, Tensor]:
        return self.replacement.state()

    def update_table(self, handle: Handle, args: AdagradArgs) -> None:
        self.replacement.step(handle, args)

    def fade(self, rows: np.ndarray, keys: np.ndarray, step: int) -> Fading:
        """Draw a time for each target's row, and what the row has faded to by then."""
        t, is_kept, importance = draw_fading(
            noise.uniform(keys, _TIME), noise.uniform(keys, _KEPT), step, self.settings
        )
        replacements = self.replacement.draw(self.table.tree.group[rows], noise.uniform(keys, _REPLACEMENT))
        is_anonymous = noise.uniform(keys, _ANONYMOUS) < self.settings.non_preference
        return Fading(t, np.where(is_kept, rows, replacements), is_anonymous, importance)

    def forward(self, user: Tensor, top_vectors: Tensor, targets: Targets) -> Tensor:
        host = targets.plan.host
        assert host is not None, "the draws need a plan that was made on the host"
        device = user.device
        fading = self.fade(host.rows, host.keys, host.step)
        t = upload(fading.t, device)
        alpha, beta = retention(t, self.settings)

        faded = targets.lookup(fading.faded_rows)
        is_anonymous = upload(fading.is_anonymous, device)[:, None]
        query = self.mlp(faded, t, torch.where(is_anonymous, self.mlp.non_preference, user))
        top_logits, cluster_queries = self.project_queries(user, top_vectors)
        # The ratio of x_t to itself is one by definition, so the sums leave its row out.
        queries = torch.cat([cluster_queries.float(), query[:, None]], 1)
        lse = targets.log_partition(queries, skip=fading.faded_rows)

        mu = self.replacement.summarise(host.rows, fading.faded_rows, targets.handle)
        offset = self._offset(alpha, fading.faded_rows)
        is_kept = upload(host.rows == fading.faded_rows, device)
        target_ratio = (query * targets.item_vectors()).sum(1) + offset
        mean_of_others = mu.mean - mu.mu_faded[:, None] * faded
        entropy = score_entropy(
            alpha=alpha,
            kept=is_kept,
            mu_target=mu.mu_target,
            mu_faded=mu.mu_faded,
            target_ratio=target_ratio.masked_fill(is_kept, 0),
            total=(lse[:, -1] + offset).exp() + 1,
            mean_ratio=(query * mean_of_others).sum(1) + offset * (1 - mu.mu_faded),
            mu_log_mu=mu.mu_log_mu,
        )
        cluster_loss = self.softmax_loss(top_logits, cluster_queries, lse, targets)
        return cluster_loss + upload(fading.importance, device) * beta * entropy

    def _offset(self, alpha: Tensor, faded_rows: np.ndarray) -> Tensor:
        """[targets] what is added to every log ratio: their known scale where x_t is ⊥, and else zero."""
        if not uses_offset(self.settings):
            return torch.zeros_like(alpha)
        tree = self.table.tree
        cluster_items = upload(tree.size[tree.group[faded_rows]] - 1, alpha.device)
        is_negative = upload(tree.item[faded_rows] < 0, alpha.device)
        return torch.where(is_negative, negative_offset(alpha, cluster_items, self.settings), 0)

    def search(self, user: Tensor, top_vectors: Tensor, histories: Histories) -> Queries:
        top_logits, cluster_queries = self.project_queries(user, top_vectors)
        # The chain's draws follow from the request, so the same request gives the same list.
        last_item = histories.item[histories.stop - 1]
        last_item = np.minimum(last_item, len(self.table.tree.row))  # unknown items' numbers are arbitrary
        keys = noise.mix(last_item + (histories.lengths << 32), self.seed)
        within = RatioRanking(self.mlp, self.replacement, self.settings, user, keys)
        return Queries(top_logits.log_softmax(1), cluster_queries, within)
