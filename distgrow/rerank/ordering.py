"""Reranking and validating whole sets of lists. These are collectives: each worker takes a share."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import offsets_of, ranges
from distgrow.distributed.communicator import Communicator
from distgrow.rerank import metrics
from distgrow.rerank.encoder import Encoded
from distgrow.rerank.inputs import Inputs, Padded
from distgrow.rerank.model import DCDRModel

WATCHED = "likelihood"  # the validation figure that picks a checkpoint: far less noisy than any NDCG
_START_HEADLINE = f"start_{metrics.HEADLINE}"
_STANDARD_ERRORS = 3  # by which the order must explain the feedback better, to count
_CPU_CANDIDATES = 2048  # that a worker encodes at a time
_GPU_CANDIDATES = 65536


@torch.inference_mode()
def reorder(
    network: DCDRModel, inputs: Inputs, arrange: Callable[[Encoded], Tensor] | None = None
) -> np.ndarray:
    """The new order, for `Lists.table` and the metrics. `arrange` stands in for the network's search."""
    arrange = arrange or network.arrange
    comm = network.table.comm
    shown = inputs.lists.shown
    offsets = offsets_of(shown)
    order = np.zeros(shown.sum(), np.int64)
    for numbers, padded in _local_chunks(comm, inputs):
        arrangement = arrange(network.encode(padded)).cpu().numpy()
        if len(numbers):
            rows = torch.from_numpy(np.take_along_axis(padded.source, arrangement, 1))
            shown_rows = padded.layout.visible(rows)[padded.layout.is_shown]
            order[ranges(offsets[numbers], shown[numbers])] = shown_rows.numpy()
    return comm.all_reduce(torch.from_numpy(order)).numpy()


@torch.no_grad()
def calibrate(network: DCDRModel, inputs: Inputs) -> float:
    """Keep the order's part of the evaluator only if it clearly explains this held-out feedback.

    Returns the geometric mean of the chance that the evaluator then gives to each shown item's feedback.
    """
    comm = network.table.comm
    losses = torch.zeros(2, len(inputs.lists))
    for numbers, padded in _local_chunks(comm, inputs):
        positive = padded.layout.visible(torch.from_numpy(inputs.lists.labels[padded.source]))
        chunk_losses = network.evaluator.losses(network.encode(padded), positive.to(comm.device))
        losses[:, numbers] = chunk_losses[:, : len(numbers)].cpu()
    without_order, with_order = comm.all_reduce(losses).double().numpy()

    improvement = without_order - with_order
    standard_error = improvement.std() / math.sqrt(len(improvement))
    order_matters = bool(improvement.mean() > _STANDARD_ERRORS * standard_error)
    network.evaluator.order_matters.fill_(order_matters)
    kept_losses = with_order if order_matters else without_order
    return math.exp(-kept_losses.sum() / inputs.lists.shown.sum())


def evaluate(network: DCDRModel, inputs: Inputs) -> metrics.Report:
    """The metrics of reordering the shown items. No feedback could judge a choice of the others."""

    def arrange_shown(lists: Encoded) -> Tensor:
        only_shown = replace(lists.layout, size=lists.layout.shown)
        return network.arrange(replace(lists, layout=only_shown))

    return metrics.report(inputs.lists, reorder(network, inputs, arrange_shown))


def validate(network: DCDRModel, inputs: Inputs) -> dict[str, float]:
    """Figures on held-out lists. It calibrates the network, so a checkpoint is saved after it."""
    likelihood = calibrate(network, inputs)
    report = evaluate(network, inputs)
    figures = {name: estimate["mean"] for name, estimate in report["reranked"].items()}
    figures[_START_HEADLINE] = report["start"][metrics.HEADLINE]["mean"]
    figures[WATCHED] = likelihood
    figures["order_matters"] = float(network.evaluator.order_matters)
    return figures


def beats_start(figures: dict[str, float]) -> bool:
    """Whether, by the figures of `validate`, reranking is better than keeping the starting order."""
    return figures[metrics.HEADLINE] > figures[_START_HEADLINE]


def _local_chunks(comm: Communicator, inputs: Inputs) -> Iterator[tuple[np.ndarray, Padded]]:
    """This worker's lists and their numbers, in chunks of like sizes, so that little is padding.

    Every worker gets equally many chunks. One that has no list in a chunk gets a filler, and no numbers.
    """
    size = inputs.lists.size
    largest_first = np.argsort(-size, kind="stable")
    candidates = _GPU_CANDIDATES if comm.device.type == "cuda" else _CPU_CANDIDATES
    done = 0
    while done < len(largest_first):
        lists_per_worker = max(1, candidates // size[largest_first[done]])
        chunk = largest_first[done : done + lists_per_worker * comm.world_size]
        numbers = chunk[comm.rank :: comm.world_size]
        yield numbers, inputs.padded(numbers if len(numbers) else chunk[:1])
        done += len(chunk)
