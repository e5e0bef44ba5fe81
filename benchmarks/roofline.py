"""How near the Triton kernels come to what a GPU's memory and matrix units allow."""

from collections.abc import Callable

import torch

from benchmarks.timing import matmul_flops
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.kernels import AdagradArgs
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.retrieval.run import Run


def _seconds(call: Callable[[], object]) -> float:
    """By the device's own clock. The cache is emptied before each call."""
    from triton.testing import do_bench

    return do_bench(call, warmup=5, rep=40, return_mode="median") / 1000


def kernel_shares(run: Run, comm: Communicator) -> dict[str, float]:
    """On one batch of a run. The floor reads a touched row once for each kernel, and writes it once."""
    from distgrow.embedding.kernels import with_triton

    device = comm.device
    flops = matmul_flops(device, torch.bfloat16, 8192)
    memory = torch.empty(1 << 28, device=device)
    bandwidth = 2 * memory.nbytes / _seconds(memory.clone)

    table = RetrievalModel(run.settings.updated({"train.kernels": "triton"}), run.tree, comm).table
    table.shard.weight.normal_(std=0.2)
    _, path_rows = run.tree.paths(run.batches().batch(0).target)
    groups = run.tree.group[path_rows].ravel()
    queries = torch.randn(len(groups), table.dim, device=device).bfloat16()
    no_skip = torch.full((len(groups),), -1, device=device)
    scored = table.shard, queries, no_skip, table.work_plan(groups)
    lse, mean = with_triton.score(*scored)
    score_seconds = _seconds(lambda: with_triton.score(*scored))

    grad_lse = torch.ones_like(lse)
    no_slots = torch.full_like(table.shard.accumulator, -1, dtype=torch.int32)
    adagrad = with_triton.pack_adagrad(AdagradArgs(lr=0.01, decay=1, grad_scale=1, floor=1), device)
    update_seconds = _seconds(
        lambda: with_triton.fused_backward_update(*scored, lse, grad_lse, no_slots, mean, adagrad)
    )

    blocks = table.blocks(groups)
    row_bytes = 4 * table.dim * int(blocks.size.sum())
    moved_bytes = 3 * row_bytes + 2 * queries.nbytes + mean.nbytes
    needed_flops = 6 * table.dim * int(blocks.size @ blocks.count)
    floor_seconds = max(moved_bytes / bandwidth, needed_flops / flops)
    return {
        "bytes_per_second": bandwidth,
        "flops": flops,
        "floor_seconds": floor_seconds,
        "score_seconds": score_seconds,
        "descend_seconds": update_seconds,
        "share": floor_seconds / (score_seconds + update_seconds),
    }
