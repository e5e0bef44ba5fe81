"""The strong baseline: distgrow's encoder and packed batches under a sampled softmax, in plain PyTorch.

Negatives are shared by the batch and log-Q corrected, matrix products run in bf16 where that is fast, and
the table takes sparse row-wise Adagrad steps. On a GPU its step is a CUDA graph, as ours is.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.config import ModelSettings
from distgrow.data.batches import Batches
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


class SampledSoftmax(nn.Module):
    def __init__(
        self, training: Histories, items: int, settings: dict[str, Any], device: torch.device
    ) -> None:
        super().__init__()
        reuse_memory()
        torch.manual_seed(0)
        self.settings, self.device, self.steps = settings, device, 0
        shape = {key: settings[key] for key in ("dim", "layers", "history", "convolution", "dropout")}
        self.encoder, dim = Encoder(ModelSettings(**shape)).to(device), settings["dim"]
        self.query = nn.Linear(dim, dim, bias=False, device=device)
        nn.init.eye_(self.query.weight)
        self.table, self.moment = (
            0.05 * torch.randn(items, dim, device=device),
            torch.zeros(items, device=device),
        )
        self.batches = Batches(training, settings["history"], settings["batch"], seed=0)
        counts = np.bincount(training.events(), minlength=items) + 1.0
        chance = counts ** settings["popularity"] / (counts ** settings["popularity"]).sum()
        self.bias = upload(np.float32(settings["prior"] * np.log(counts)), device)
        self.corrected = self.bias - upload(np.float32(np.log(chance * settings["negatives"])), device)
        self.cumulative = upload(np.cumsum(chance)[:-1], device)
        self.slots, self.lr = (
            torch.zeros(items, dtype=torch.int64, device=device),
            torch.zeros((), device=device),
        )
        self.optimizer = torch.optim.AdamW(
            self.parameters(), self.lr, betas=(0.9, 0.98), fused=True, capturable=device.type == "cuda"
        )
        self.replay = CudaGraphRunner(self._step, device)

    def step(self, progress: float) -> int:
        """One step, `progress` of the way through training. Returns its number of targets."""
        batch = self.batches.batch(self.steps)
        self.steps += 1
        rate = np.array([min(1, self.steps / 20, (1 - progress) / 0.6)], np.float32)
        self.replay(rate, batch.pairs, batch.user, batch.weight > 0, batch.keys)
        return batch.targets

    def _distinct(self, named: Tensor) -> tuple[Tensor, Tensor, Tensor | slice]:
        """Rows to fetch, each name's place among them, and where each row's whole gradient gathers."""
        if self.device.type == "cpu":
            rows, places = map(torch.from_numpy, np.unique(named.numpy(), return_inverse=True))
            return rows, places, slice(None)
        self.slots[named] = torch.arange(len(named), device=self.device)  # a graph needs fixed shapes
        return named, (places := self.slots[named]), places

    def _step(self, rate: Tensor, pairs: Tensor, user: Tensor, real: Tensor, keys: Tensor) -> Tensor:
        device, settings = self.device, self.settings
        uniform = torch.rand(settings["negatives"], dtype=torch.float64, device=device)
        named = torch.cat([pairs.ravel(), torch.searchsorted(self.cumulative, uniform)])
        (rows, places, gathered), sizes = self._distinct(named), [real.numel(), real.numel(), len(uniform)]
        vectors = self.table[rows].requires_grad_()
        inputs, targets, others = vectors.index_select(0, places).split(sizes)
        _, of_targets, of_others = self.corrected[named].split(sizes)
        with torch.autocast(
            device.type, torch.bfloat16, enabled=precision_of("auto", device) == torch.bfloat16
        ):
            queries = self.query(self.encoder(inputs.view(*real.shape, -1), user, keys)).flatten(0, 1)
            logits = F.linear(queries, others, of_others)
        # By way of the fused softmax, which is several times faster than `logsumexp`.
        lse = _LogSumExp.apply(logits)
        loss = (F.softplus(lse - (queries * targets).sum(1) - of_targets) * real.ravel()).sum()
        loss.backward()
        self.lr.copy_(rate[0] * settings["lr"])
        self.optimizer.step()
        self.optimizer.zero_grad()
        keep = torch.exp(-rate * settings["decay"] / self.batches.steps_per_epoch)
        step = AdagradArgs(rate * settings["table_lr"], keep=keep, unit=1.0, floor=0.1)
        with_torch.update(self.table, self.moment, rows, vectors.grad[gathered], step)
        return loss.detach()

    @torch.inference_mode()
    def top(self, histories: Histories, k: int) -> np.ndarray:
        """Unseen items [histories, k], from a pass over the whole table."""
        lists, users = [], 16 if self.device.type == "cpu" else 1024
        for first in range(0, len(histories), users):
            chunk = histories[first : first + users]
            items, real = chunk.latest(self.settings["history"])
            user = self.query(self.encoder(self.table[upload(items, self.device)], real, last=True)[:, 0])
            scores = torch.addmm(self.bias, user, self.table.T)
            scores[np.repeat(np.arange(len(chunk)), chunk.lengths), chunk.events()] = -torch.inf
            lists.append(scores.topk(k).indices.cpu().numpy())
        return np.concatenate(lists)


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        p = logits.softmax(1)
        ctx.save_for_backward(p)
        return logits.amax(1).float() - p.amax(1).float().log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (p,) = ctx.saved_tensors
        return p.mul_(gradient[:, None].to(p.dtype))
