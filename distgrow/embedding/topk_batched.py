"""`TopKBackend` in tensor operations, for many users at once: any head, any device, any partition.

"Cluster" here means a group of the tree's last level, whose rows are items. A cluster's "bound" for a user is
log P(cluster | user), and to "open" a cluster is to score its rows for that user.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import chunk_slices, owners, ranges
from distgrow.distributed.transfer import upload
from distgrow.embedding.blocks import Tile, tiles
from distgrow.embedding.queries import Queries
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.jit.constants import MASKED

_MAX_SCORED_ROWS = 1 << 28  # at a time
_MAX_BOUNDS = 1 << 25  # the most that are held at a time, for all users together


@dataclass(frozen=True)
class Pairs:
    """Pairs of a user and a cluster that is to be opened for them. Each field is [pairs]."""

    user: Tensor
    cluster: Tensor
    bound: Tensor

    def __len__(self) -> int:
        return len(self.user)

    def __getitem__(self, which: slice) -> "Pairs":
        return Pairs(self.user[which], self.cluster[which], self.bound[which])


@dataclass(frozen=True)
class Candidates:
    """Scored rows that may enter their users' lists. Each field is [candidates]."""

    user: Tensor
    row: Tensor  # in the whole table
    score: Tensor  # −inf for a row that is left out


@dataclass(frozen=True)
class Exclusions:
    """The rows that must stay out of the lists."""

    seen: np.ndarray  # sorted keys `user << 32 | row`, with rows of the whole table
    barred: Tensor  # [shard's rows] for every user


def select_best(scores: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """[users, n] → [users, k]: the best scores and their rows, equal scores by rising row."""
    rows, by_row = rows.sort(1)
    scores, by_score = scores.gather(1, by_row).sort(dim=1, descending=True, stable=True)
    return scores[:, :k], rows.gather(1, by_score[:, :k])


def nan_to_inf_(scores: Tensor) -> Tensor:
    """In place. NaN then ranks first, and so counts against the model."""
    return scores.nan_to_num_(nan=torch.inf, posinf=torch.inf, neginf=-torch.inf)


class BatchedTopK(ABC):
    """A best-first search in rounds, each of which opens as many clusters as all rounds before it.

    A subclass says how clusters are opened.
    """

    def __init__(self, table: ShardedEmbedding) -> None:
        self.table = table

    @abstractmethod
    def _candidates(
        self, users: Queries, pairs: Pairs, best_scores: Tensor, exclusions: Exclusions
    ) -> Candidates:
        """Open the pairs' clusters. Returns at least the rows that belong in the lists [users, k] so far."""

    @abstractmethod
    def _row_scores(
        self, users: Queries, user: np.ndarray, cluster: np.ndarray, row: np.ndarray, bound: Tensor
    ) -> Tensor:
        """bound + log P(row | cluster, user), or −inf for a row of another shard. All are [n]."""

    def top_k(self, users: Queries, k: int, seen: np.ndarray, allowed: np.ndarray) -> tuple[Tensor, Tensor]:
        """See `TopKBackend.top_k`."""
        table = self.table
        # An empty shard still has one row, for padding to point at.
        allowed_here = np.resize(allowed[table.row_start : table.row_end], len(table.shard.bias))
        barred = upload(~allowed_here, table.device)
        all_scores = []
        all_rows = []
        for chunk, chunk_users in self._user_chunks(users):
            exclusions = Exclusions(seen - (chunk.start << 32), barred)  # a chunk numbers its users from 0
            scores, rows = self._search(chunk_users, k, allowed, exclusions)
            all_scores.append(scores)
            all_rows.append(rows)
        return torch.cat(all_scores), torch.cat(all_rows)

    def log_probabilities(self, users: Queries, items: np.ndarray) -> np.ndarray:
        """See `TopKBackend.log_probabilities`."""
        chunks = self._user_chunks(users)
        return np.concatenate([self._score_items(chunk_users, items[chunk]) for chunk, chunk_users in chunks])

    def _user_chunks(self, users: Queries) -> Iterator[tuple[slice, Queries]]:
        """Every user gets a bound for every cluster of the shard, so only so many users fit at a time."""
        table = self.table
        max_users = None
        if table.tree.clusters > 1:
            first_group, end_group = np.searchsorted(table.tree.start, [table.row_start, table.row_end])
            max_users = max(1, _MAX_BOUNDS // int(end_group - first_group + 1))
        for chunk in chunk_slices(len(users.top), max_users):
            yield chunk, users[np.arange(chunk.start, chunk.stop)]

    def _cluster_bounds(self, users: Queries, allowed: np.ndarray | None) -> tuple[np.ndarray, Tensor]:
        """This shard's clusters, and their bounds [users, clusters]. With nothing `allowed`, one has −inf."""
        table = self.table
        tree = table.tree
        groups = tree.top_groups
        if tree.clusters > 1:  # or else every shard holds a part of the only cluster
            group_starts = tree.start[groups]
            groups = groups[(group_starts >= table.row_start) & (group_starts < table.row_end)]
        bounds = users.top[:, upload(tree.top[groups], table.device)]
        for level in range(tree.depth - 1):
            # A softmax over the rows of each group gives the bounds of the groups below those rows.
            rows = tree.rows_of(groups)
            shard_rows = upload(rows - table.row_start, table.device)
            group_of_row = upload(owners(tree.size[groups]), table.device).long()
            weight = table.shard.weight[shard_rows].float()
            logits = torch.addmm(table.shard.bias[shard_rows], users.queries[:, level], weight.T)
            max_logits = torch.full_like(bounds, MASKED)
            max_logits.scatter_reduce_(1, group_of_row.expand_as(logits), logits, "amax")
            logits -= max_logits[:, group_of_row]
            sum_exp = torch.zeros_like(bounds).index_add_(1, group_of_row, logits.exp())
            bounds = logits.add_((bounds - sum_exp.log())[:, group_of_row])
            if allowed is not None:
                bounds.masked_fill_(upload(~allowed[rows], table.device), -torch.inf)
            groups = tree.below[rows]
        return groups, nan_to_inf_(bounds)

    def _search(
        self, users: Queries, k: int, allowed: np.ndarray, exclusions: Exclusions
    ) -> tuple[Tensor, Tensor]:
        device = self.table.device
        best_scores = torch.full((len(users.top), k), -torch.inf, device=device)
        best_rows = torch.zeros_like(best_scores, dtype=torch.int64)
        groups, bounds = self._cluster_bounds(users, allowed)
        clusters = upload(groups, device)
        max_pairs = _MAX_SCORED_ROWS // self.table.tree.widest + 1
        active = torch.arange(len(users.top), device=device)  # the users whose search goes on
        opened = 0
        while opened < len(clusters) and len(active):
            # The first round opens over k, since the ratio head's chain settles on one item of each cluster.
            round_size = k + 2 if opened == 0 else opened
            round_size = min(round_size, len(clusters) - opened)
            round_bounds, columns = bounds.topk(round_size, dim=1)  # [active, round_size]
            bounds.scatter_(1, columns, -torch.inf)
            is_promising = (round_bounds >= best_scores[active, -1:]) & (round_bounds > -torch.inf)
            where = is_promising.nonzero(as_tuple=True)
            pairs = Pairs(user=active[where[0]], cluster=clusters[columns[where]], bound=round_bounds[where])
            for chunk in chunk_slices(len(pairs), max_pairs):
                candidates = self._candidates(users, pairs[chunk], best_scores, exclusions)
                _merge_into(best_scores, best_rows, candidates)
            # If this round's worst cluster was not worth opening, no later one is.
            goes_on = is_promising[:, -1]
            active = active[goes_on]
            bounds = bounds[goes_on]
            opened += round_size
        return best_scores, best_rows

    def _score_items(self, users: Queries, items: np.ndarray) -> np.ndarray:
        tree = self.table.tree
        device = self.table.device
        clusters, bounds = self._cluster_bounds(users, allowed=None)
        column_of_cluster = np.full(len(tree.size), -1)  # in `bounds`
        column_of_cluster[clusters] = np.arange(len(clusters))
        cluster_is_here = column_of_cluster[tree.group[tree.row[items]]] >= 0
        wanted = np.flatnonzero((items >= 0) & cluster_is_here)  # flat indices into `items`

        user = wanted // items.shape[1]
        row = tree.row[items.flat[wanted]]
        cluster = tree.group[row].astype(np.int64)
        bound = bounds[upload(user, device), upload(column_of_cluster[cluster], device)]
        scores = torch.full((items.size,), -torch.inf, device=device)
        scores[upload(wanted, device)] = self._row_scores(users, user, cluster, row, bound)
        return scores.view(items.shape).cpu().numpy()


def _merge_into(best_scores: Tensor, best_rows: Tensor, candidates: Candidates) -> None:
    """Merge candidates into their users' lists [users, k], in place."""
    k = best_scores.shape[1]
    is_good = (candidates.score >= best_scores[candidates.user, -1]) & (candidates.score > -torch.inf)

    # Sort the good ones by user, then by falling score, then by row: stable sorts, the last key first.
    order = torch.nonzero(is_good)[:, 0]
    order = order[candidates.row[order].argsort()]
    order = order[candidates.score[order].argsort(descending=True, stable=True)]
    user, by_user = candidates.user[order].sort(stable=True)

    # Each user's first k make a second list.
    position = torch.arange(len(user), device=user.device) - torch.searchsorted(user, user)
    kept = torch.nonzero(position < k)[:, 0]
    entries = (user[kept], position[kept])
    sources = order[by_user[kept]]
    new_scores = torch.full_like(best_scores, -torch.inf)
    new_rows = torch.zeros_like(best_rows)
    new_scores[entries] = candidates.score[sources]
    new_rows[entries] = candidates.row[sources]

    scores, rows = select_best(
        torch.cat([best_scores, new_scores], 1), torch.cat([best_rows, new_rows], 1), k
    )
    best_scores.copy_(scores)
    best_rows.copy_(rows)


class TiledTopK(BatchedTopK):
    """The batched search in torch alone. It opens clusters by matrix products over padded tiles."""

    def _candidates(
        self, users: Queries, pairs: Pairs, best_scores: Tensor, exclusions: Exclusions
    ) -> Candidates:
        """The k best rows of each pair."""
        k = best_scores.shape[1]
        user = pairs.user.cpu().numpy()
        scores = torch.full((len(pairs), k), -torch.inf, device=self.table.device)
        rows = torch.zeros_like(scores, dtype=torch.int64)
        for tile, tile_scores in self._open(users, user, pairs.cluster.cpu().numpy()):
            pair_ids = tile.upload(tile.queries)  # [blocks, queries]
            first_rows = tile.blocks.start[:, None] + self.table.row_start  # [blocks, 1]
            nan_to_inf_(tile_scores.add_(pairs.bound[pair_ids][..., None]))
            tile_scores.masked_fill_(tile.take_scalars(exclusions.barred, padding=True), -torch.inf)
            _mask_seen(tile_scores, tile, (user[tile.queries] << 32) | first_rows, exclusions.seen)

            kept = min(k, tile_scores.shape[2])
            top_scores, columns = tile_scores.topk(kept, dim=2)
            top_rows = columns + tile.upload(first_rows)[..., None]
            real_pairs = tile.unpad(pair_ids, tile.real_queries)
            scores[real_pairs, :kept] = tile.unpad(top_scores, tile.real_queries)
            rows[real_pairs, :kept] = tile.unpad(top_rows, tile.real_queries)
        return Candidates(pairs.user.repeat_interleave(k), rows.flatten(), scores.flatten())

    def _row_scores(
        self, users: Queries, user: np.ndarray, cluster: np.ndarray, row: np.ndarray, bound: Tensor
    ) -> Tensor:
        table = self.table
        scores = torch.full((len(row),), -torch.inf, device=table.device)
        is_here = (row >= table.row_start) & (row < table.row_end)
        column = row - np.maximum(table.tree.start[cluster], table.row_start)  # in the row's block
        # A cluster is opened once for a user, however many of its rows are wanted.
        pair_keys, pair_of_row = np.unique((user << 32) | cluster, return_inverse=True)
        for tile, tile_scores in self._open(users, pair_keys >> 32, pair_keys & 0xFFFFFFFF):
            query_of_pair = np.full(len(pair_keys), -1)  # a flat index into [blocks, queries]
            query_of_pair[tile.queries[tile.real_queries]] = np.flatnonzero(tile.real_queries)
            query = query_of_pair[pair_of_row]
            in_tile = np.flatnonzero((query >= 0) & is_here)
            found = tile_scores.flatten(0, 1)[tile.upload(query[in_tile]), tile.upload(column[in_tile])]
            positions = tile.upload(in_tile)
            scores[positions] = found + bound[positions]
        return scores

    def _open(self, users: Queries, user: np.ndarray, cluster: np.ndarray) -> Iterator[tuple[Tile, Tensor]]:
        """Tiles with their log P(row | cluster, user) [blocks, queries, rows]. Each pair is a query."""
        table = self.table
        min_rows = 1
        if table.shard_group.world_size > 1:  # there is one cluster, and the workers' tiles must match
            min_rows = int(table.tree.size[0])
        for tile in tiles(table.blocks(cluster), table.device, table.dim, min_rows):
            tile_user = user[tile.queries]
            if users.within is None:
                yield tile, self._log_softmax(tile, users.queries[:, -1][tile.upload(tile_user)])
            else:
                yield tile, users.within(tile, tile_user, cluster[tile.queries])

    def _log_softmax(self, tile: Tile, queries: Tensor) -> Tensor:
        """[blocks, queries, dim] → [blocks, queries, rows], normalised over every worker's rows."""
        shard = self.table.shard
        bias = tile.take_scalars(shard.bias, MASKED)
        logits = torch.baddbmm(bias, queries, tile.take(shard.weight).float().mT)
        lse_of_workers = self.table.shard_group.all_gather(logits.logsumexp(2, keepdim=True))
        return logits.sub_(lse_of_workers.logsumexp(0))


def _mask_seen(scores: Tensor, tile: Tile, first_keys: np.ndarray, seen: np.ndarray) -> None:
    """Set seen rows' scores [blocks, queries, rows] to −inf.

    `first_keys` [blocks, queries] has the key, as in `seen`, of each query's user and its block's first row.
    """
    end_keys = first_keys + tile.blocks.size[:, None]
    seen_start = np.searchsorted(seen, first_keys.ravel())
    seen_count = np.searchsorted(seen, end_keys.ravel()) - seen_start
    query = owners(seen_count).astype(np.int64)
    column = seen[ranges(seen_start, seen_count)] - first_keys.ravel()[query]
    scores.view(-1).index_fill_(0, tile.upload(query * scores.shape[2] + column), -torch.inf)
