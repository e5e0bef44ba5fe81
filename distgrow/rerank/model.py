"""The reranker: one encoder over one sharded table, under the denoiser and the evaluator."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import Settings
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.kernels import AdagradArgs
from distgrow.embedding.placement import Placement
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.partition.tree import Tree
from distgrow.rerank.batches import ListBatch
from distgrow.rerank.denoiser import Denoiser, divergence
from distgrow.rerank.encoder import ContextualEncoder, Encoded
from distgrow.rerank.evaluator import Evaluator
from distgrow.rerank.inputs import Padded
from distgrow.rerank.operation import operation_of
from distgrow.rerank.search import beam_search

TEMPERATURE = 0.05  # τ: the utility that one unit of log likelihood stands for


class DCDRModel(nn.Module):
    """Its parameters are the dense part. The table is held beside them, outside any engine."""

    is_capturable = False

    def __init__(self, settings: Settings, tree: Tree, comm: Communicator) -> None:
        super().__init__()
        self.settings, self.tree, self.comm = settings, tree, comm
        self.operation = operation_of(settings.rerank)
        dim = settings.model.dim
        self.table = ShardedEmbedding(
            tree,
            dim,
            0,
            comm,
            "torch",
            Placement.of(settings.table, len(tree.item) // comm.world_size, dim, comm.device),
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.encoder = ContextualEncoder(settings)
            self.evaluator, self.denoiser = Evaluator(settings), Denoiser(settings)
        self.to(comm.device)

    @torch.no_grad()
    def initialise(self, vectors: Tensor | None = None) -> None:
        """Start from `Vocabulary.starting_vectors`, or from noise."""
        if vectors is None:
            vectors = torch.zeros(len(self.tree.item), 1)
        turn = torch.empty(vectors[:1].shape[1], self.table.dim)
        nn.init.orthogonal_(turn, generator=torch.Generator().manual_seed(self.settings.seed))
        self.table.initialise(
            self.settings.seed,
            [(self.table.row_start, vectors[self.table.row_start : self.table.row_end].float() @ turn)],
        )

    def sharded_state(self) -> dict[str, Tensor]:
        return self.table.state()

    def update_table(self, step: AdagradArgs) -> None:
        self.table.step(step)

    def encode(self, lists: Padded, keys: np.ndarray | None = None) -> Encoded:
        return self.encoder(self.table, lists, keys)

    def forward(self, batch: ListBatch) -> Tensor:
        """The loss, summed over this worker's lists."""
        device, lists = self.comm.device, self.encode(batch.lists, batch.keys)
        positive, noisy = batch.positive.to(device), batch.noisy.to(device)
        loss = self.evaluator.losses(lists, positive).sum(0)
        # Only feedback shapes the encoder. Denoising would teach it the logged order instead.
        lists = Encoded(lists.x.detach(), lists.item.detach(), lists.layout)
        scores = self.operation.scores(lists.layout, noisy, self.denoiser(lists, noisy, positive[:, None]))
        loss = loss + divergence(batch.posterior.to(device), batch.forward.to(device).log() + scores)
        if self.settings.rerank.lessons:
            loss = loss + self._lesson(lists, batch.visited.to(device), batch.swaps.to(device))
        return (loss * batch.weight.to(device)).sum()

    def _lesson(self, lists: Encoded, visited: Tensor, swaps: Tensor) -> Tensor:
        """Teach the denoiser that, under all-positive feedback, a list is as likely as exp(utility / τ).

        The log cannot: it has hardly any such lists, and they are in the previous stage's order.
        """
        swaps = F.pad(swaps, (1, 0), value=-1)
        with torch.no_grad():
            utility = self.evaluator.utility(lists, lists.layout.swapped(visited, swaps))[:, None]
        gains = F.pad(self.denoiser.gains(lists, visited), (1, 0)).gather(2, swaps[:, None] + 1)
        return divergence((utility / TEMPERATURE).softmax(2), gains)

    def arrange(self, lists: Encoded) -> Tensor:
        """[lists, candidates] the best arrangement that the search finds."""
        reach = self.operation.reach(lists.layout)
        return beam_search(lists, reach, self.denoiser.gains, self.evaluator.utility, self.settings.rerank)
