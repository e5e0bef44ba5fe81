"""The strong baseline: distgrow's encoder and packed batches under a sampled softmax, in plain PyTorch.

Negatives are shared by the batch and log-Q corrected, matrix products run in bf16 where that is fast, and
the table takes sparse row-wise Adagrad steps.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distgrow.catalog.kernels import RowStep, with_torch
from distgrow.catalog.team import upload
from distgrow.config import ModelSettings
from distgrow.data.batches import Batches
from distgrow.data.histories import Histories
from distgrow.model.encoder import Encoder
from distgrow.training.step import precision_of, reuse_memory

DEFAULTS = {
    "negatives": 1024,
    "popularity": 0.75,  # negatives are drawn in proportion to this power of their counts
    "prior": 1.0,  # logits start at this multiple of the log counts
    "batch": 8192,
    "lr": 4e-3,
    "table_lr": 0.2,
    "dropout": 0.0,
    "layers": 2,
    "decay": 0.4,  # of a touched row, over an epoch
}
HISTORY, DIM = 50, 64


class SampledSoftmax(nn.Module):
    def __init__(
        self, training: Histories, items: int, settings: dict[str, Any], device: torch.device
    ) -> None:
        super().__init__()
        reuse_memory()
        torch.manual_seed(0)
        self.settings, self.device, self.steps = settings, device, 0
        self.encoder = Encoder(
            ModelSettings(dim=DIM, layers=settings["layers"], history=HISTORY, dropout=settings["dropout"])
        ).to(device)
        self.query = nn.Linear(DIM, DIM, bias=False, device=device)
        nn.init.eye_(self.query.weight)
        self.table, self.moment = (
            0.05 * torch.randn(items, DIM, device=device),
            torch.zeros(items, device=device),
        )
        self.optimizer = torch.optim.AdamW(self.parameters(), betas=(0.9, 0.98), fused=True)
        self.batches = Batches(training, HISTORY, settings["batch"], seed=0)
        counts = np.bincount(training.events(), minlength=items) + 1.0
        chance = counts ** settings["popularity"] / (counts ** settings["popularity"]).sum()
        self.bias = upload(np.float32(settings["prior"] * np.log(counts)), device)
        self.corrected = self.bias - upload(np.float32(np.log(chance * settings["negatives"])), device)
        self.cumulative, self.rng = np.cumsum(chance)[:-1], np.random.default_rng(0)

    def step(self, progress: float) -> int:
        """One step, `progress` of the way through training. Returns its number of targets."""
        batch, device = self.batches.batch(self.steps), self.device
        negatives = np.searchsorted(self.cumulative, self.rng.random(self.settings["negatives"]))
        named = np.concatenate([batch.item.ravel(), batch.target.ravel(), negatives])
        rows, places = np.unique(named, return_inverse=True)
        vectors, sizes = (
            self.table[upload(rows, device)].requires_grad_(),
            [batch.item.size] * 2 + [len(negatives)],
        )
        inputs, targets, others = vectors.index_select(0, upload(places, device)).split(sizes)
        _, target_ids, other_ids = upload(named, device).split(sizes)
        with torch.autocast(
            device.type, torch.bfloat16, enabled=precision_of("auto", device) == torch.bfloat16
        ):
            user = self.query(
                self.encoder(inputs.view(*batch.item.shape, -1), batch.user, batch.keys)
            ).flatten(0, 1)
            logits = F.linear(user, others, self.corrected[other_ids])
        # By way of the fused softmax, which is several times faster than `logsumexp`.
        lse = _LogSumExp.apply(logits)
        own = (user * targets).sum(1) + self.corrected[target_ids]
        (F.softplus(lse - own) * upload(batch.real.ravel(), device)).sum().backward()
        self.steps += 1
        rate = min(1, self.steps / 20, (1 - progress) / 0.6)
        self.optimizer.param_groups[0]["lr"] = rate * self.settings["lr"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        keep = math.exp(-rate * self.settings["decay"] / self.batches.steps_per_epoch)
        step = RowStep(rate * self.settings["table_lr"], keep=keep, unit=1.0, floor=0.1)
        with_torch.update(self.table, self.moment, rows, vectors.grad, step)
        return batch.targets

    @torch.inference_mode()
    def top(self, histories: Histories, k: int) -> np.ndarray:
        """Unseen items [histories, k], from a pass over the whole table."""
        lists = []
        for first in range(0, len(histories), 16):
            chunk = histories[first : first + 16]
            items, real = chunk.latest(HISTORY)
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
