"""How near the Triton kernels come to what a GPU's memory and matrix units allow."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.timing import matmul_flops
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.kernels import AdagradArgs
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.retrieval.run import Run


def _seconds(call: Callable[[], Any]) -> float:
    """By the device's own clock. The cache is emptied before each call."""
    from triton.testing import do_bench

    return do_bench(call, warmup=5, rep=40, return_mode="median") / 1000


def kernel_shares(run: Run, comm: Communicator) -> dict[str, float]:
    """On one batch of a run. The floor reads a touched row once for each kernel, and writes it once."""
    from distgrow.embedding.kernels import with_triton

    device, memory = comm.device, torch.empty(1 << 28, device=comm.device)
    flops, bandwidth = matmul_flops(device, torch.bfloat16, 8192), 2 * memory.nbytes / _seconds(memory.clone)
    network = RetrievalModel(run.settings.updated({"train.kernels": "triton"}), run.tree, comm)
    table, dim = network.table, network.table.dim
    table.shard.weight.normal_(std=0.2)
    groups = table.place(run.batches().batch(0).target).groups.ravel()
    queries, skip = torch.randn(len(groups), dim, device=device).bfloat16(), np.full(len(groups), -1)
    request = table.shard, queries, torch.from_numpy(skip).to(device), table.plan(groups)
    lse, mean = with_triton.score(*request)
    slots, rule = (
        torch.full_like(table.shard.accumulator, -1).int(),
        with_triton.rule_of(AdagradArgs(0.01, 1, 1, 1), device),
    )
    rest = lse, torch.ones_like(lse), slots, mean, rule
    scoring = _seconds(lambda: with_triton.score(*request))
    descending = _seconds(lambda: with_triton.fused_backward_update(*request, *rest))
    blocks = table.blocks(groups)
    moved = 3 * 4 * dim * int(blocks.size.sum()) + 2 * queries.nbytes + mean.nbytes
    floor = max(moved / bandwidth, 6 * dim * int(blocks.size @ blocks.count) / flops)
    return {
        "bytes_per_second": bandwidth,
        "flops": flops,
        "floor_seconds": floor,
        "score_seconds": scoring,
        "descend_seconds": descending,
        "share": floor / (scoring + descending),
    }
