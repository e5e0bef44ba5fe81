"""The reranker's network (DCDR): one encoder over one sharded table, under a denoiser and an evaluator."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import Settings
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.transfer import IndexArray, upload
from distgrow.embedding.handle import ForwardPass, Handle
from distgrow.embedding.kernels import AdagradArgs
from distgrow.embedding.placement import Placement
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.partition.tree import Tree
from distgrow.rerank.batches import ListBatch
from distgrow.rerank.denoiser import Denoiser, divergence
from distgrow.rerank.encoder import ContextualEncoder, Encoded, table_rows
from distgrow.rerank.evaluator import Evaluator
from distgrow.rerank.inputs import Padded
from distgrow.rerank.operation import operation_of
from distgrow.rerank.search import beam_search

TEMPERATURE = 0.05  # τ: the utility that one unit of log likelihood stands for


class DCDRModel(nn.Module):
    """The list reranker's network.

    Its parameters are the dense part, of which every worker has a copy. The sharded table is no parameter:
    `update_table` trains it. Methods that read the table are collectives.
    """

    def __init__(self, settings: Settings, tree: Tree, comm: Communicator) -> None:
        super().__init__()
        self.settings = settings
        self.tree = tree
        self.comm = comm
        self.operation = operation_of(settings.rerank)
        dim = settings.model.dim
        placement = Placement.of(settings.table, len(tree.item) // comm.world_size, dim, comm.device)
        self.table = ShardedEmbedding(
            tree, dim, biased_levels=0, comm=comm, kernel="torch", placement=placement
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.encoder = ContextualEncoder(settings)
            self.evaluator = Evaluator(settings)
            self.denoiser = Denoiser(settings)
        self.to(comm.device)

    @torch.no_grad()
    def initialise(self, vectors: Tensor | None = None) -> None:
        """Start the table from `Vocabulary.starting_vectors`, or from noise alone."""
        table = self.table
        if vectors is None:
            vectors = torch.zeros(len(self.tree.item), 1)
        projection = torch.empty(vectors.shape[1], table.dim)
        nn.init.orthogonal_(projection, generator=torch.Generator().manual_seed(self.settings.seed))
        own_vectors = vectors[table.row_start : table.row_end].float() @ projection
        table.initialise(self.settings.seed, [(table.row_start, own_vectors)])

    def sharded_state(self) -> dict[str, Tensor]:
        """Views of this worker's rows, to save or to load into."""
        return self.table.state()

    def update_table(self, handle: Handle, args: AdagradArgs) -> None:
        """After the backward pass, update the rows that a forward pass read."""
        self.table.step(handle, args)

    def forward_pass(self, batch: ListBatch) -> ForwardPass:
        return self(batch)

    def forward(self, batch: ListBatch) -> ForwardPass:
        """The loss, summed over this worker's lists."""
        lookup = self.table.lookup(self.table.plan_lookup(table_rows(batch.lists)))
        lists = self._encode(batch.lists, lookup.vectors, lookup.plan.places, batch.keys)
        return ForwardPass(self.list_loss(lists, batch), Handle([lookup]))

    def list_loss(self, lists: Encoded, batch: ListBatch) -> Tensor:
        """The evaluator's and the denoiser's losses on the batch's encoded lists, summed."""
        device = self.comm.device
        positive = batch.positive.to(device)
        noisy = batch.noisy.to(device)
        loss = self.evaluator.losses(lists, positive).sum(0)
        # Only feedback shapes the encoder. Denoising would teach it the logged order instead.
        lists = Encoded(lists.x.detach(), lists.item.detach(), lists.layout)
        denoised = self.denoiser(lists, noisy, positive[:, None])
        scores = self.operation.scores(lists.layout, noisy, denoised)
        loss = loss + divergence(batch.posterior.to(device), batch.forward.to(device).log() + scores)
        if self.settings.rerank.lessons:
            loss = loss + self._distillation_loss(lists, batch.visited.to(device), batch.swaps.to(device))
        return (loss * batch.weight.to(device)).sum()

    def _distillation_loss(self, lists: Encoded, visited: Tensor, swaps: Tensor) -> Tensor:
        """Teach the denoiser that, under all-positive feedback, a list is as likely as exp(utility / τ).

        The log cannot: it has hardly any such lists, and they are in the previous stage's order.
        """
        swaps = F.pad(swaps, (1, 0), value=-1)  # the first choice is to swap nothing
        with torch.no_grad():
            utility = self.evaluator.utility(lists, lists.layout.swapped(visited, swaps))[:, None]
        every_gain = F.pad(self.denoiser.gains(lists, visited), (1, 0))
        gains = every_gain.gather(2, swaps[:, None] + 1)
        return divergence((utility / TEMPERATURE).softmax(2), gains)

    def encode(self, lists: Padded) -> Encoded:
        """For inference: with no dropout, and no gradient for the table."""
        vectors, places = self.table.read(table_rows(lists))
        return self._encode(lists, vectors, places, keys=None)

    def _encode(self, lists: Padded, vectors: Tensor, places: IndexArray, keys: np.ndarray | None) -> Encoded:
        rows = vectors.index_select(0, upload(places.ravel(), vectors.device)).float()
        return self.encoder(rows.unflatten(0, places.shape), lists, keys)

    def arrange(self, lists: Encoded) -> Tensor:
        """[lists, candidates] the best arrangement that the search finds."""
        reach = self.operation.reach(lists.layout)
        return beam_search(lists, reach, self.denoiser.gains, self.evaluator.utility, self.settings.rerank)
