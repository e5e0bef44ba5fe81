"""How RecTools' networks are trained here: their losses at a lower cost, and a budget of CPU time."""

import time
from collections.abc import Callable
from typing import Any

import pytorch_lightning as lightning
import torch
import torch.nn.functional as F
from rectools.models.rank import Distance

from benchmarks.peers.protocol import Settings
from benchmarks.peers.rectools_models import FusedAdamModule

CHECKS = 4  # validations in a trial, at equal steps of its budget


def as_scored(network: torch.nn.Module, vectors: torch.Tensor) -> torch.Tensor:
    """The vectors whose dot product is the network's score."""
    return F.normalize(vectors) if network.similarity_module.distance == Distance.COSINE else vectors


class SoftmaxModule(FusedAdamModule):
    """A softmax over all items, or over the target and uniform `negatives` that a batch shares.

    RecTools' own losses also score the padding, and gather separate negatives for each position.
    """

    def __init__(self, *args: Any, negatives: int | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.negatives = negatives

    def training_step(self, batch: dict[str, torch.Tensor], index: int) -> torch.Tensor:
        network = self.torch_model
        real = batch["y"] != 0
        targets = batch["y"][real]
        table = network.item_model.get_all_embeddings()
        queries = as_scored(network, network.encode_sessions(batch, table)[real]) / self.logits_t
        if self.negatives is None:
            logits = queries.bfloat16() @ as_scored(network, table).bfloat16().T
            losses = F.cross_entropy(logits, targets, reduction="none").float()
        else:
            drawn = torch.randint(1, len(table), (self.negatives,))
            vectors = as_scored(network, F.embedding(torch.cat([targets, drawn]), table))
            positives, negatives = vectors.split([len(targets), self.negatives])
            logits = queries.bfloat16() @ negatives.bfloat16().T
            losses = F.softplus(logits.logsumexp(1).float() - (queries * positives).sum(1))
        weights = batch["yw"][real]
        return (losses * weights).sum() / weights.sum()


class Budget(lightning.Callback):
    """A callback that ends training after `epochs` or, where that is not set, after `seconds` of CPU time.

    It calls `check` with the epochs so far: at the end, and under `seconds` also on the way, off the clock.
    """

    def __init__(self, settings: Settings, check: Callable[[float], None]) -> None:
        self._settings = settings
        self._check = check
        self._checks = 0
        self._since = 0.0

    def __deepcopy__(self, memo: dict) -> "Budget":
        # RecTools copies its trainer before fitting, and `check` must still reach the model.
        return self

    def on_train_start(self, trainer: lightning.Trainer, module: SoftmaxModule) -> None:
        self._since = time.process_time()

    def on_train_batch_end(self, trainer: lightning.Trainer, module: SoftmaxModule, *_: Any) -> None:
        epochs = trainer.global_step / trainer.num_training_batches
        if "epochs" in self._settings:
            if epochs >= self._settings["epochs"]:
                self._check(epochs)
                trainer.should_stop = True
        elif time.process_time() - self._since >= self._settings["seconds"] / CHECKS:
            self._check(epochs)
            module.train()  # A check leaves dropout off.
            self._checks += 1
            self._since = time.process_time()
            trainer.should_stop = self._checks == CHECKS
