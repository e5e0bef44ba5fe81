"""The strong baseline: distgrow's encoder and packed batches under a sampled softmax, in plain PyTorch.

Negatives are shared by the batch and log-Q corrected, matrix products run in bf16 where that is fast, and
the table takes sparse row-wise Adagrad steps. On a GPU its step is a CUDA graph, as distgrow's is.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import ModelSettings
from distgrow.data.arrays import chunk_slices, owners
from distgrow.data.batches import Batch, Batches
from distgrow.data.histories import Histories
from distgrow.distributed.transfer import upload
from distgrow.embedding.kernels import AdagradArgs, with_torch
from distgrow.host_memory import reuse_memory
from distgrow.model.encoder import Encoder
from distgrow.training.cuda_graph import CudaGraphRunner
from distgrow.training.step import precision_of

DEFAULTS = {
    "negatives": 1024,
    "popularity": 0.75,  # negatives are drawn in proportion to this power of their counts
    "prior": 1.0,  # logits start at this multiple of the log counts
    "batch": 8192,
    "lr": 4e-3,
    "table_lr": 0.2,
    "dropout": 0.0,
    "dim": 64,
    "layers": 2,
    "history": 50,
    "convolution": 0,
    "decay": 0.4,  # of a touched row, over an epoch
}


_ENCODER_SETTINGS = ("dim", "layers", "history", "convolution", "dropout")


class SampledSoftmax(nn.Module):
    """The baseline, with its batches and its optimizers. `settings` has the keys of `DEFAULTS`."""

    def __init__(
        self, training: Histories, items: int, settings: dict[str, Any], device: torch.device
    ) -> None:
        super().__init__()
        reuse_memory()
        torch.manual_seed(0)
        self.settings = settings
        self.device = device
        self.steps = 0
        self.batches = Batches(training, settings["history"], settings["batch"], seed=0)
        self.is_bf16 = precision_of("auto", device) == torch.bfloat16

        dim = settings["dim"]
        self.encoder = Encoder(ModelSettings(**{key: settings[key] for key in _ENCODER_SETTINGS})).to(device)
        self.query = nn.Linear(dim, dim, bias=False, device=device)
        nn.init.eye_(self.query.weight)
        self.table = 0.05 * torch.randn(items, dim, device=device)
        self.accumulator = torch.zeros(items, device=device)
        self.slots = torch.zeros(items, dtype=torch.int64, device=device)

        counts = np.bincount(training.events(), minlength=items) + 1.0
        chance = counts ** settings["popularity"]
        chance /= chance.sum()
        self.cumulative_chance = upload(np.cumsum(chance)[:-1], device)
        self.bias = upload(np.float32(settings["prior"] * np.log(counts)), device)
        self.corrected_bias = self.bias - upload(np.float32(np.log(chance * settings["negatives"])), device)

        self.lr = torch.zeros((), device=device)
        self.optimizer = torch.optim.AdamW(
            self.parameters(), self.lr, betas=(0.9, 0.98), fused=True, capturable=device.type == "cuda"
        )
        self.graph = CudaGraphRunner(self._step, device)

    def step(self, progress: float) -> int:
        """One step, `progress` of the way through training. Returns its number of targets."""
        batch = self.batches.batch(self.steps)
        self.steps += 1
        rate = min(1, self.steps / 20, (1 - progress) / 0.6)
        self.graph(batch.arrays() | {"rate": np.array([rate], np.float32)})
        return batch.targets

    def _distinct(self, items: Tensor) -> tuple[Tensor, Tensor, Tensor | slice]:
        """Rows to fetch, each item's place among them, and where each row's whole gradient gathers."""
        if self.device.type == "cpu":
            rows, places = np.unique(items.numpy(), return_inverse=True)
            return torch.from_numpy(rows), torch.from_numpy(places), slice(None)
        # A graph needs fixed shapes, so every mention is fetched, and one mention of each row is used.
        self.slots[items] = torch.arange(len(items), device=self.device)
        places = self.slots[items]
        return items, places, places

    def _step(self, arrays: dict[str, Tensor]) -> Tensor:
        batch = Batch.of_arrays(arrays, targets=0, step=0)
        uniform = torch.rand(self.settings["negatives"], dtype=torch.float64, device=self.device)
        negatives = torch.searchsorted(self.cumulative_chance, uniform)
        items = torch.cat([batch.pairs.ravel(), negatives])
        rows, places, whole_gradient = self._distinct(items)
        vectors = self.table[rows].requires_grad_()
        loss = self._loss(batch, vectors.index_select(0, places), self.corrected_bias[items])
        loss.backward()
        self._update(arrays["rate"], rows, vectors.grad[whole_gradient])
        return loss.detach()

    def _loss(self, batch: Batch[Tensor], vectors: Tensor, biases: Tensor) -> Tensor:
        """`vectors` and `biases` are of the inputs, then the targets, then the negatives."""
        positions = batch.item.numel()
        inputs, targets, negatives = vectors.split([positions, positions, self.settings["negatives"]])
        _, target_biases, negative_biases = biases.split([positions, positions, self.settings["negatives"]])
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.is_bf16):
            user = self.encoder(inputs.view(*batch.item.shape, -1), batch.segments, batch.keys)
            queries = self.query(user).flatten(0, 1)
            logits = F.linear(queries, negatives, negative_biases)
        losses = F.softplus(_LogSumExp.apply(logits) - (queries * targets).sum(1) - target_biases)
        return torch.where(batch.weight.ravel() > 0, losses, 0).sum()

    def _update(self, rate: Tensor, rows: Tensor, gradient: Tensor) -> None:
        settings = self.settings
        self.lr.copy_(rate[0] * settings["lr"])
        self.optimizer.step()
        self.optimizer.zero_grad()
        decay = torch.exp(-rate * settings["decay"] / self.batches.steps_per_epoch)
        args = AdagradArgs(lr=rate * settings["table_lr"], decay=decay, grad_scale=1.0, floor=0.1)
        with_torch.update(self.table, self.accumulator, rows, gradient, args)

    @torch.inference_mode()
    def top(self, histories: Histories, k: int) -> np.ndarray:
        """Unseen items [histories, k], from a pass over the whole table."""
        chunk_users = 16 if self.device.type == "cpu" else 1024
        lists = []
        for users in chunk_slices(len(histories), chunk_users):
            chunk = histories[users]
            items, is_real = chunk.latest(self.settings["history"])
            user = self.encoder(self.table[upload(items, self.device)], is_real, last=True)[:, 0]
            scores = torch.addmm(self.bias, self.query(user), self.table.T)
            scores[owners(chunk.lengths), chunk.events()] = -torch.inf
            lists.append(scores.topk(k).indices.cpu().numpy())
        return np.concatenate(lists)


class _LogSumExp(torch.autograd.Function):
    """By way of the fused softmax, which is several times faster than `logsumexp`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        p = logits.softmax(1)
        ctx.save_for_backward(p)
        return logits.amax(1).float() - p.amax(1).float().log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (p,) = ctx.saved_tensors
        return p.mul_(gradient[:, None].to(p.dtype))
