"""Reranking and validating whole sets of lists. These are collectives: each worker takes a share."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import offsets_of, ranges
from distgrow.rerank import metrics
from distgrow.rerank.encoder import Encoded
from distgrow.rerank.inputs import Inputs, Padded
from distgrow.rerank.model import DCDRModel

WATCHED = "likelihood"  # the validation figure that picks a checkpoint: far less noisy than any NDCG
_EVIDENCE = 3  # standard errors
_CANDIDATES = 2048  # at a time, on a CPU


def _shares(network: DCDRModel, inputs: Inputs) -> Iterator[tuple[np.ndarray, Padded]]:
    """This worker's lists, like sizes together. A worker with none gets a filler, and an empty index."""
    comm, size, done = network.comm, inputs.lists.size, 0
    order, budget = np.argsort(-size, kind="stable"), _CANDIDATES * (32 if comm.device.type == "cuda" else 1)
    while done < len(order):
        chunk = order[done : done + max(1, budget // size[order[done]]) * comm.world_size]
        mine, done = chunk[comm.rank :: comm.world_size], done + len(chunk)
        yield mine, inputs.padded(mine if len(mine) else chunk[:1])


@torch.inference_mode()
def reorder(
    network: DCDRModel, inputs: Inputs, arrange: Callable[[Encoded], Tensor] | None = None
) -> np.ndarray:
    """The new order, for `Lists.table` and the metrics. `arrange` stands in for the network's search."""
    shown = inputs.lists.shown
    first, order = offsets_of(shown), np.zeros(shown.sum(), np.int64)
    for mine, lists in _shares(network, inputs):
        arrangement = (arrange or network.arrange)(network.encode(lists)).cpu().numpy()
        if len(mine):
            rows = lists.layout.visible(torch.from_numpy(np.take_along_axis(lists.source, arrangement, 1)))
            order[ranges(first[mine], shown[mine])] = rows[lists.layout.is_shown].numpy()
    return network.comm.all_reduce(torch.from_numpy(order)).numpy()


@torch.no_grad()
def calibrate(network: DCDRModel, inputs: Inputs) -> float:
    """Keep the order's part of the evaluator only if it clearly explains this held-out feedback.

    Returns the geometric mean of the chance that the evaluator then gives to each shown item's feedback.
    """
    losses = torch.zeros(2, len(inputs.lists))
    for mine, lists in _shares(network, inputs):
        positive = lists.layout.visible(torch.from_numpy(inputs.lists.labels[lists.source]))
        each = network.evaluator.losses(network.encode(lists), positive.to(network.comm.device))
        losses[:, mine] = each[:, : len(mine)].cpu()
    alone, in_order = network.comm.all_reduce(losses).double().numpy()
    matters = bool((alone - in_order).mean() > _EVIDENCE * (alone - in_order).std() / math.sqrt(len(alone)))
    network.evaluator.order_matters.fill_(matters)
    return math.exp(-(in_order if matters else alone).sum() / inputs.lists.shown.sum())


def evaluate(network: DCDRModel, inputs: Inputs) -> dict[str, dict[str, dict[str, float]]]:
    """`metrics.report` of reordering the shown items. No feedback could judge a choice of the others."""

    def among_shown(lists: Encoded) -> Tensor:
        return network.arrange(replace(lists, layout=replace(lists.layout, size=lists.layout.shown)))

    return metrics.report(inputs.lists, reorder(network, inputs, among_shown))


def validate(network: DCDRModel, inputs: Inputs) -> dict[str, float]:
    """Figures on held-out lists. It calibrates the network, so a checkpoint is saved after it."""
    likelihood = calibrate(network, inputs)
    report = evaluate(network, inputs)
    figures = {name: figure["mean"] for name, figure in report["reranked"].items()}
    start = report["start"][metrics.HEADLINE]["mean"]
    return figures | {
        f"start_{metrics.HEADLINE}": start,
        WATCHED: likelihood,
        "order_matters": float(network.evaluator.order_matters),
    }


def beats_start(figures: dict[str, float]) -> bool:
    """Whether, by the figures of `validate`, reranking is better than keeping the starting order."""
    return figures[metrics.HEADLINE] > figures[f"start_{metrics.HEADLINE}"]
