"""Give a trained network its transition memory.

The gate learns from validation events. A training target is itself in the counts, and the network has
learned it too, so on those the gate would come to trust both too much.
"""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.data.histories import Histories
from distgrow.data.split import cases
from distgrow.distributed.communicator import Communicator
from distgrow.host_memory import release_memory, reuse_memory
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.rescoring.gate import FOLDS, HIDDEN, Gate, with_rest
from distgrow.rescoring.rescored import RescoredModel
from distgrow.rescoring.transitions import Transitions
from distgrow.retrieval import rescorer_files
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import chunks
from distgrow.storage import locks, tensors
from distgrow.training.checkpoint import delivered_steps
from distgrow.training.optimizer import DenseOptimizer

GATE_EVENTS = 24_000  # the most that the gate learns from
_CHUNK_LENGTH = 2048  # chunks as for lists this long keep the evidence small
STEPS, BATCH, LR = 300, 256, 0.01
PENALTY = 5.0  # on the squared weights, against the loss summed over events


def lacks_rescorer(run: Run) -> bool:
    """Whether the delivered checkpoint has yet to get the memory that the settings ask for."""
    return run.settings.model.memory and not (
        tensors.is_whole(run.memory, run.rescorer_record.name)
        and run.rescorer_report()["step"] == delivered_steps(run)[0]
    )


def add_rescorer(run: Run, comm: Communicator) -> None:
    """Every worker calls this. Counting comes first, since it takes about the table's room."""
    began = time.perf_counter()
    run.release_pages()
    release_memory()
    counted = rescorer_files.count(run, comm)
    run.release_pages()
    release_memory()
    network, step = load_network(run, comm)
    held_out = cases(run.data, run.validation_order()[:GATE_EVENTS])
    mixture, record = fit_rescorer(
        network, rescorer_files.transitions(run, counted, network.table), *held_out
    )

    def commit() -> None:
        locks.check(run.path, run.token)
        rescorer_files.commit(run, mixture.gate, record | counted | {"step": step})
        run.event_log.add("memory", step=step, **record, seconds=time.perf_counter() - began)

    comm.run_on_rank0(commit)
    reuse_memory()


def fit_rescorer(
    network: RetrievalModel, transitions: Transitions, histories: Histories, targets: np.ndarray
) -> tuple[RescoredModel, dict[str, Any]]:
    """The first worker gets the fitted gate, and validation metrics with and without it."""
    plain, known = RescoredModel(network, transitions, Gate()), histories.lengths > 0
    if not known.any():  # an empty history gets popular items, with or without the memory
        return plain, {"used": False}
    histories, targets = histories[known], targets[known]
    parts = []
    with torch.no_grad():
        for some in (histories[chunk] for chunk in chunks(histories, _CHUNK_LENGTH)):
            part = plain.shortlists(some, network.search(some))
            parts += [part] * (network.comm.rank == 0)
    if network.comm.rank:
        return plain, {}
    items, scores, inputs = (torch.from_numpy(np.concatenate(column)) for column in zip(*parts, strict=True))
    del parts
    gate, factors = _cross_fitted(inputs, scores, items == torch.from_numpy(targets)[:, None])
    figures = {
        name: metrics.means(np.minimum(metrics.ranks_in(items.numpy(), x.numpy(), targets), metrics.MISS))
        for name, x in (("mixture", scores + factors), ("network", scores))
    }
    used = figures["mixture"]["ndcg@10"] > figures["network"]["ndcg@10"]
    return RescoredModel(network, transitions, gate), figures | {"used": used}


def _cross_fitted(inputs: Tensor, scores: Tensor, hit: Tensor) -> tuple[Gate, Tensor]:
    """The mean of a gate for each fold, and each event's factors from a gate that has not seen it."""
    sample = inputs[:2000][scores[:2000].isfinite()]
    centre, spread = sample.mean(0).nan_to_num(), sample.std(0, correction=0).nan_to_num().clamp_min(0.05)
    inputs.sub_(centre).div_(spread)
    outcome = torch.cat([hit, ~hit.any(1, keepdim=True)], 1).int().argmax(1)
    fold, factors, gates = torch.arange(len(hit)) % FOLDS, torch.zeros_like(scores), []
    for number in range(FOLDS):
        gates.append(_fitted(inputs, scores, outcome, torch.nonzero(fold != number)[:, 0], number))
        with torch.no_grad():
            factors[number::FOLDS] = gates[-1](inputs[number::FOLDS])
    return Gate.mean_of(gates, centre, spread), factors


def _fitted(inputs: Tensor, scores: Tensor, outcome: Tensor, events: Tensor, seed: int) -> Gate:
    gate, generator = Gate(HIDDEN, seed), torch.Generator().manual_seed(seed)
    optimizer = DenseOptimizer(gate)
    for step in range(STEPS if len(events) else 0):
        batch = events[torch.randperm(len(events), generator=generator)[:BATCH]]
        weights = with_rest(scores[batch], gate(inputs.index_select(0, batch)))
        penalty = PENALTY / len(events) * (gate.weight.square().sum() + gate.out.square().sum())
        (torch.nn.functional.cross_entropy(weights, outcome[batch]) + penalty).backward()
        optimizer.step(LR * min(1, 2 * (1 - step / STEPS)))
    return gate
