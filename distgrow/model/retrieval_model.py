"""The recommender: P(item | user) = P(cluster | user) · P(item | cluster, user).

The cluster prior is a softmax at each level of the tree. Within the cluster, the `consistent` head is one
more softmax, which is what score entropy comes to when all ratios stem from one distribution; the `ratio`
head is the paper's.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import Settings
from distgrow.data import noise
from distgrow.data.arrays import chunk_slices
from distgrow.data.batches import Batch
from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.transfer import IndexArray, upload
from distgrow.embedding import kernels
from distgrow.embedding.kernels import AdagradArgs
from distgrow.embedding.placement import Placement
from distgrow.embedding.queries import Queries
from distgrow.embedding.sharded import INITIAL_SCALE, ShardedEmbedding
from distgrow.embedding.topk import top_k
from distgrow.errors import UserError
from distgrow.model.encoder import Encoder
from distgrow.model.ratio import RatioHead
from distgrow.partition.tree import Tree

_SHARE_STEP = 128  # targets
START_SCALE = 1.5  # the length of an item's starting vector
_ENCODED_EVENTS = 4096  # at a time, on a CPU: the activations then stay in cache


def table_for(settings: Settings, tree: Tree, biased: int, comm: Communicator) -> ShardedEmbedding:
    dim, rows = settings.model.dim, int(np.diff(tree.shard_offsets(comm.world_size)).max())
    home = Placement.of(settings.table, rows, dim, comm.device)
    kernel = kernels.choose(settings.train.kernels, home.device, tree)
    if kernel != "triton":
        return ShardedEmbedding(tree, dim, biased, comm, kernel, home)
    from distgrow.embedding.triton_backend import TritonEmbedding

    return TritonEmbedding(tree, dim, biased, comm, kernel, home)


class RetrievalModel(nn.Module):
    """Its parameters are the dense part. The table is held beside them, outside any engine."""

    top_bias: Tensor

    def __init__(self, settings: Settings, tree: Tree, comm: Communicator) -> None:
        super().__init__()
        self.settings, self.tree, self.comm = settings, tree, comm
        dim, ratio = settings.model.dim, settings.model.head == "ratio"
        self.levels = tree.depth - ratio  # of the table, that are a softmax
        self.table = table_for(settings, tree, self.levels, comm)
        if ratio and self.table.device != comm.device:
            raise UserError(
                "The ratio head needs its table on the GPU. Use more workers, or table.format=bf16."
            )
        self.register_buffer("top_bias", torch.from_numpy(np.log1p(tree.events[tree.top_groups])), False)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.top = nn.Parameter(torch.randn(tree.tops, dim) * INITIAL_SCALE)
            self.encoder = Encoder(
                settings.model, fused=comm.device.type == "cpu" and settings.train.kernels == "auto"
            )
            self.queries = nn.Linear(dim, dim * (1 + self.levels), bias=False)
            self.queries.weight.data = torch.eye(dim).repeat(1 + self.levels, 1) * min(1, 8 / dim**0.5)
            self.ratio = RatioHead(self.table, settings.fading) if ratio else None
        self.to(comm.device)

    @torch.no_grad()
    def initialise(self, vectors: Callable[[int, int], Iterable[tuple[int, Tensor]]]) -> None:
        """`vectors` gives pieces of a range of starting vectors, each with the number of its first."""
        rows, table = len(self.tree.item), self.table
        tops = torch.cat([piece for _, piece in vectors(rows, rows + self.tree.tops)]).float()
        generator = torch.Generator().manual_seed(self.settings.seed)
        turn = nn.init.orthogonal_(torch.empty(tops.shape[1], table.dim), generator=generator) * START_SCALE
        turned = (
            (first + some.start, piece[some].float() @ turn)
            for first, piece in vectors(table.row_start, table.row_end)
            for some in chunk_slices(len(piece), 1 << 15)
        )
        table.initialise(self.settings.seed, turned)
        self.top.add_((tops @ turn).to(self.comm.device))

    @property
    def is_capturable(self) -> bool:
        """Whether a step can run on the device alone. Routing and the fading's draws need the host."""
        return self.table.kernel == "triton" and self.comm.world_size == 1 and self.ratio is None

    def sharded_state(self) -> dict[str, Tensor]:
        return self.table.state() | (self.ratio.replacement.state() if self.ratio else {})

    def update_table(self, step: AdagradArgs) -> None:
        (self.ratio.replacement if self.ratio else self.table).step(step)

    def _embed(self, top: IndexArray, vectors: Tensor, places: IndexArray) -> Tensor:
        """An item's input is its own row plus those of its clusters."""
        tops = self.top * self.settings.model.cluster_input
        return self.encoder.kernels.path_sums(tops, top, vectors, places)

    def _ask(self, user: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of the top clusters, and a query for each softmax level [users, levels, dim]."""
        of_top, of_levels = self.queries.weight.tensor_split([self.table.dim])
        queries = F.linear(user, of_levels).view(len(user), self.levels, self.table.dim)
        if len(user) > len(self.top):  # turning the clusters is then cheaper than turning the users
            return F.linear(user, self.top @ of_top, self.top_bias), queries
        return F.linear(F.linear(user, of_top), self.top, self.top_bias), queries

    def forward(self, batch: Batch) -> Tensor:
        """The loss, summed over the targets whose paths this worker holds."""
        table, depth = self.table, self.tree.depth
        inputs = table.trip(batch.item.ravel())
        targets = table.trip(batch.target.ravel(), batch.weight.ravel(), batch.keys.ravel())
        items, weight, keys = targets.columns
        # A worker's share differs from step to step, and each new shape would cost the products a new plan.
        filler = -len(items) % _SHARE_STEP if self.comm.world_size > 1 else 0
        if filler:
            items, keys = (np.pad(column, (0, filler), "edge") for column in (items, keys))
            weight = np.pad(weight, (0, filler))
        count, join = len(inputs.columns[0]), torch.cat if isinstance(items, Tensor) else np.concatenate
        top, rows, groups, bias = table.place(join([inputs.columns[0], items]))
        vectors, places = table.lookup(rows)
        x = inputs.back(self._embed(top[:count], vectors, places[:count]))
        user = targets.there(
            self.encoder(x.view(*batch.user.shape, -1), batch.user, batch.keys).flatten(0, 1)
        )
        user = F.pad(user, (0, 0, 0, filler)) if filler else user
        top, rows, groups, bias, places = (each[count:] for each in (top, rows, groups, bias, places))

        device, levels, (logits, queries) = self.comm.device, self.levels, self._ask(user)
        loss = F.cross_entropy(logits, upload(top, device), reduction="none")
        if levels:
            own = self.encoder.kernels.path_logits(queries, vectors, places[:, :levels])
            loss = loss - own - upload(bias, device)
        skip = 0 * rows - 1
        if self.ratio:
            target = vectors.index_select(0, upload(places[:, -1], device))
            query, skip[:, -1], entropy = self.ratio.ask(user, rows[:, -1], target, keys, batch.step)
            queries = torch.cat([queries.float(), query[:, None]], 1)
        lse = table.log_partition(queries.flatten(0, 1), groups.ravel(), skip.ravel()).view(-1, depth)
        loss = loss + lse[:, :levels].sum(1)
        if self.ratio:
            loss = loss + entropy(lse[:, -1])
        return (loss * upload(weight, device)).sum()

    def embed(self, items: np.ndarray) -> Tensor:
        trip = self.table.trip(items)
        top, rows = self.tree.paths(trip.columns[0])
        return trip.back(self._embed(top, *self.table.lookup(rows)))

    def _encode_padded(self, histories: Histories, most: int) -> Tensor:
        items, real = histories.latest(most)
        return self.encoder(self.embed(items.ravel()).view(*items.shape, -1), real, last=True)[:, 0]

    def encode(self, histories: Histories) -> Tensor:
        """User vectors of non-empty histories. Each worker encodes a share, and all get the whole."""
        comm, most = self.comm, self.settings.model.history
        if len(histories) == 1:
            return self._encode_padded(histories, most)
        lengths = np.minimum(histories.lengths, most)
        order = np.argsort(-lengths, kind="stable")  # like lengths go together, so little is padding
        budget = _ENCODED_EVENTS * (64 if comm.device.type == "cuda" else 1)
        users, done = torch.empty(len(order), self.table.dim, device=comm.device), 0
        while done < len(order):
            each = min(max(1, budget // lengths[order[done]]), -(-(len(order) - done) // comm.world_size))
            chunk = order[done : done + each * comm.world_size]
            encoded = self._encode_padded(
                histories[np.resize(chunk, (comm.world_size, each))[comm.rank]], most
            )
            users[upload(chunk, comm.device)] = comm.all_gather(encoded).flatten(0, 1)[: len(chunk)]
            done += len(chunk)
        return users

    def search(self, histories: Histories) -> Queries:
        user = self.encode(histories)
        logits, queries = self._ask(user)
        if not self.ratio:
            return Queries(logits.log_softmax(1).to(self.table.device), queries.to(self.table.device))
        # The chain's draws follow from the request, so the same request gives the same list.
        keys = noise.mix(histories.item[histories.stop - 1] + (histories.lengths << 32), self.settings.seed)
        return Queries(logits.log_softmax(1), queries, self.ratio.grower(user, keys))

    @torch.inference_mode()
    def top_k(
        self, histories: Histories, k: int, drop_seen: bool, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest next items and their log probabilities, as `catalog.topk.top_k` gives them."""
        return top_k(self.table, self.search(histories), k, histories if drop_seen else None, allowed)
