"""The batched search, with clusters opened by Triton's kernel: no padding, and no planning on the host."""

from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from distgrow.distributed.transfer import upload
from distgrow.embedding.queries import Queries
from distgrow.embedding.topk_batched import BatchedTopK, Candidates, Exclusions, Pairs, nan_to_inf_

if TYPE_CHECKING:
    from distgrow.embedding.triton_backend import TritonEmbedding

_BEYOND_ALL_KEYS = 2**62


class TritonTopK(BatchedTopK):
    """The search of a table with the Triton backend, whose clusters each lie whole in one shard."""

    def _candidates(
        self, users: Queries, pairs: Pairs, best_scores: Tensor, exclusions: Exclusions
    ) -> Candidates:
        """All rows that reach their user's k-th score."""
        scores, offsets, first_rows = self._open(users, pairs)
        pair_of_score = torch.repeat_interleave(offsets.diff(), output_size=len(scores))
        kth_scores = best_scores[:, -1][pairs.user]
        good = torch.nonzero(nan_to_inf_(scores) >= kth_scores[pair_of_score])[:, 0]
        pair = pair_of_score[good]
        user = pairs.user[pair]
        shard_row = good + (first_rows - offsets[:-1])[pair]
        row = shard_row + self.table.row_start

        keys = (user << 32) | row
        # With one more key at the end, every search finds an index that exists.
        seen = upload(np.append(exclusions.seen, _BEYOND_ALL_KEYS), self.table.device)
        is_seen = seen[torch.searchsorted(seen, keys)] == keys
        is_left_out = exclusions.barred[shard_row] | is_seen
        return Candidates(user, row, scores[good].masked_fill_(is_left_out, -torch.inf))

    def _row_scores(
        self, users: Queries, user: np.ndarray, cluster: np.ndarray, row: np.ndarray, bound: Tensor
    ) -> Tensor:
        device = self.table.device
        scores, offsets, _ = self._open(users, Pairs(upload(user, device), upload(cluster, device), bound))
        column = row - self.table.tree.start[cluster]
        return scores[offsets[:-1] + upload(column, device)]

    def _open(self, users: Queries, pairs: Pairs) -> tuple[Tensor, Tensor, Tensor]:
        """bound + log P(row | cluster, user) for all rows of each pair, end to end.

        Also returns the pairs' offsets among those scores [pairs + 1], and their first rows in the shard.
        """
        table = cast("TritonEmbedding", self.table)
        return table.log_softmaxes(users.queries[:, -1], pairs.user, pairs.cluster, pairs.bound)
