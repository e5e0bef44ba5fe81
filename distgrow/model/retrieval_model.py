"""The recommender's network: P(item | user) = P(cluster | user) · P(item | cluster, user)."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from distgrow.config import Settings
from distgrow.data import event_codes
from distgrow.data.arrays import chunk_slices
from distgrow.data.batches import Batch
from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.transfer import upload, upload_all
from distgrow.embedding.handle import ForwardPass, Handle
from distgrow.embedding.items import ItemEmbedding
from distgrow.embedding.kernels import AdagradArgs
from distgrow.embedding.plan import StepPlan
from distgrow.embedding.queries import Queries
from distgrow.embedding.sharded import INITIAL_SCALE, ShardedEmbedding
from distgrow.embedding.topk import top_k
from distgrow.model.custom_encoder import BUILT_IN, CustomEncoder
from distgrow.model.encoder import Encoder
from distgrow.model.heads import HEADS
from distgrow.model.inputs import Inputs
from distgrow.model.known_items import KnownItems
from distgrow.model.ops import Ops, fused_ops, plain_ops
from distgrow.partition.tree import Tree

START_SCALE = 1.5  # the length of an item's starting vector
_PROJECTED_ROWS = 1 << 15  # at a time

# From a range of rows to their starting vectors: chunks, each with the number of its first row.
StartingVectors = Callable[[int, int], Iterable[tuple[int, Tensor]]]


class RetrievalModel(nn.Module):
    """The next-item network: an item embedding, an input layer, an encoder and a head.

    Its parameters are the dense part, of which every worker has a copy. The sharded table is no parameter:
    `update_table` trains it. Methods that read the table are collectives.
    """

    def __init__(
        self, settings: Settings, tree: Tree, comm: Communicator, known: KnownItems | None = None
    ) -> None:
        super().__init__()
        self.settings = settings
        self.tree = tree
        self.known = known or KnownItems(tree)
        self.device = comm.device
        head_class = HEADS[settings.model.head]
        self.embedding = ItemEmbedding(settings, tree, head_class.softmax_levels(tree), comm)
        is_fused = self.device.type == "cpu" and settings.train.kernels == "auto"
        ops: Ops = fused_ops() if is_fused else plain_ops()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            # The top clusters' rows. Every target is scored against all of them, so they are dense.
            self.top = nn.Parameter(torch.randn(tree.tops, settings.model.dim) * INITIAL_SCALE)
            self.inputs = Inputs(settings.model, ops)
            is_built_in = settings.model.encoder == BUILT_IN
            self.encoder = Encoder(settings.model, ops) if is_built_in else CustomEncoder(settings.model)
            self.head = head_class(settings, self.table, ops)
        self.to(self.device)

    @property
    def table(self) -> ShardedEmbedding:
        return self.embedding.table

    @property
    def comm(self) -> Communicator:
        """The embedding's, for the code that trains and evaluates the model. The model never uses it."""
        return self.table.comm

    # Training.

    def forward(self, batch: Batch | Batch[Tensor], plan: StepPlan) -> ForwardPass:
        """The loss, summed over the targets that this worker scores. `plan` is the batch's own."""
        lookup = self.embedding.lookup(plan)
        x = self.inputs(lookup.inputs, self.top, upload_all(batch.features, self.device))
        user = self.encoder(x, batch.segments, batch.keys)
        losses = self.head(self.embedding.dispatch(user, plan), self.top, lookup.targets)
        return ForwardPass((losses * plan.targets.weight).sum(), lookup.handle)

    def forward_pass(self, batch: Batch) -> ForwardPass:
        """Plan a batch on the host, and run it."""
        return self(batch, self.embedding.plan(batch))

    def forward_pass_on_device(self, batch: Batch[Tensor]) -> ForwardPass:
        """Plan a batch on the device, and run it. Only if the model `is_capturable`."""
        return self(batch, self.embedding.plan_on_device(batch))

    @property
    def is_capturable(self) -> bool:
        """Whether a step can run on the device alone, as a CUDA graph must."""
        return self.embedding.can_plan_on_device and self.encoder.is_capturable and self.head.is_capturable

    def update_table(self, handle: Handle, args: AdagradArgs) -> None:
        """After the backward pass, update the rows that a forward pass read."""
        self.head.update_table(handle, args)

    def sharded_state(self) -> dict[str, Tensor]:
        """Views of all that is learned for each row of this worker's shard, to save or to load into."""
        return self.table.state() | self.head.sharded_state()

    @torch.no_grad()
    def initialise(self, vectors: StartingVectors) -> None:
        """Start from the partition's vectors, in which the top clusters follow the table's last row."""
        table = self.table
        table_rows = len(self.tree.item)
        top_vectors = torch.cat([chunk for _, chunk in vectors(table_rows, table_rows + self.tree.tops)])
        # The partition's width need not be the model's.
        projection = torch.empty(top_vectors.shape[1], table.dim)
        nn.init.orthogonal_(projection, generator=torch.Generator().manual_seed(self.settings.seed))
        projection *= START_SCALE
        table.initialise(self.settings.seed, _projected(vectors(table.row_start, table.row_end), projection))
        self.top.add_((top_vectors.float() @ projection).to(self.device))

    # Inference. Every worker gives the same histories, none of them empty, and gets the same result.

    def embed(self, items: np.ndarray) -> Tensor:
        """[..., dim] the items' input vectors."""
        return self.inputs.item_vectors(self.embedding.read(items), self.top)

    def encode(self, histories: Histories) -> Tensor:
        """[histories, dim] user vectors, from the events of known items. With none, the vector is zero."""
        most = self.settings.model.history
        known = self.known.events_of(histories)
        users = np.flatnonzero(known.lengths)
        if len(users) == len(known):
            return self.embedding.map_histories(self._encode_padded, known, most)
        vectors = torch.zeros(len(known), self.table.dim, device=self.device)
        if len(users):
            encoded = self.embedding.map_histories(self._encode_padded, known[users], most)
            vectors[upload(users, self.device)] = encoded.to(vectors.dtype)
        return vectors

    def _encode_padded(self, histories: Histories) -> Tensor:
        events, is_real = histories.latest_events(self.settings.model.history)
        features = histories.features_at(events)
        if self.settings.model.event_features:
            by_row = histories[np.arange(len(histories))[:, None]]
            features[event_codes.FEATURE] = event_codes.event_codes(by_row, events, events, events + 1)
        items = self.embedding.read(histories.item[events])
        x = self.inputs(items, self.top, upload_all(features, self.device))
        return self.encoder(x, segments=is_real, last=True)[:, 0]  # the padding is a segment of its own

    def search(self, histories: Histories) -> Queries:
        """Each history's distribution over its next item, in the form that top-k takes."""
        return self.head.search(self.encode(histories), self.top, histories)

    @torch.inference_mode()
    def top_k(
        self, histories: Histories, k: int, drop_seen: bool, allowed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest next items and their log probabilities, as `embedding.topk.top_k` gives them."""
        left_out = self.known.events_of(histories) if drop_seen else None
        return top_k(self.table, self.search(histories), k, left_out, self.known.rows_among(allowed))


def _projected(chunks: Iterable[tuple[int, Tensor]], projection: Tensor) -> Iterator[tuple[int, Tensor]]:
    for first_row, vectors in chunks:
        for part in chunk_slices(len(vectors), _PROJECTED_ROWS):
            yield first_row + part.start, vectors[part].float() @ projection
