"""Triton's kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distgrow.data.arrays import offsets_of
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.kernels import AdagradArgs, Shard
from distgrow.embedding.topk import log_probabilities
from tests import reference, tiny

with_triton = pytest.importorskip("distgrow.embedding.kernels.with_triton", exc_type=ModuleNotFoundError)
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton runs on it")
every_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def check_step(device, sizes, count, dim, seed, precision=torch.float32, tolerance=1e-4):
    """One step with `count` queries on groups of these sizes, and with up to 40 looked-up rows."""
    rng = np.random.default_rng(seed)
    sizes = np.array(sizes)
    group, skip, weight, bias, queries, grad_lse = tiny.scoring(rng, sizes, count, dim, precision)
    starts = offsets_of(sizes)[:-1]
    accumulator = torch.rand(len(weight))
    looked_up = rng.permutation(len(weight))[:40]
    grad_lookups = torch.from_numpy(rng.normal(size=(len(looked_up), dim))).float()
    args = AdagradArgs(lr=0.1, decay=0.9, grad_scale=3.0, floor=0.5)

    expected_lse, expected_mean, gradient = reference.block_softmax(
        weight, bias, queries, skip, starts[group], sizes[group], grad_lse
    )
    gradient[looked_up] += grad_lookups
    gradient *= args.grad_scale
    is_scored = np.isin(np.arange(len(sizes)), group)
    is_touched = torch.from_numpy(np.repeat(is_scored, sizes))
    is_touched[looked_up] = True
    expected_accumulator = accumulator + gradient.square().mean(1)
    stepped = args.decay * weight - args.lr * gradient / (expected_accumulator[:, None] + args.floor).sqrt()
    expected_weight = torch.where(is_touched[:, None], stepped, weight)

    def upload(array):
        return torch.as_tensor(array).to(device, copy=True)

    shard = Shard(upload(weight), upload(bias), upload(accumulator))
    plan = with_triton.WorkPlan.of(
        upload(group), upload(starts), upload(sizes), len(weight), int(sizes.max())
    )
    queries = upload(queries)
    skip = upload(skip)
    looked_up = upload(looked_up)
    grad_lookups = upload(grad_lookups)
    slots = torch.full_like(shard.accumulator, -1, dtype=torch.int32)
    slots[looked_up] = torch.arange(len(looked_up), dtype=torch.int32, device=device)
    adagrad = with_triton.pack_adagrad(args, device)
    lse, mean = with_triton.score(shard, queries, skip, plan)
    with_triton.fused_backward_update(
        shard, queries, skip, plan, lse, upload(grad_lse), slots, grad_lookups, adagrad
    )
    with_triton.update_unscored(shard, looked_up, slots, grad_lookups, adagrad)

    found = [tensor.cpu() for tensor in (lse, mean, shard.weight, shard.accumulator)]
    expected = [expected_lse, expected_mean, expected_weight, expected_accumulator]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    assert (slots == -1).all()


@every_device
@settings(max_examples=15)
@given(
    sizes=st.lists(st.sampled_from([1, 2, 7, 17, 64, 67, 131]), min_size=1, max_size=5),
    count=st.sampled_from([1, 3, 17, 53]),
    dim=st.sampled_from([12, 64, 80]),
    seed=st.integers(0, 99),
)
def test_scores_and_updates_equal_a_dense_softmax_under_adagrad(device, sizes, count, dim, seed):
    check_step(device, sizes, count, dim, seed)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 256])
def test_bf16_products_stay_close_when_the_card_is_full(dim):
    sizes = np.random.default_rng(0).integers(1, 70, 200)
    check_step("cuda", sizes, 1500, dim, seed=0, precision=torch.bfloat16, tolerance=0.05)


@every_device
@pytest.mark.parametrize("head", ["consistent", "hybrid", "adaptive"])
@pytest.mark.parametrize("partition", ["rank 1", "rank 6", "nested"])
def test_steps_equal_those_of_torch_on_a_cpu(device, partition, head):
    """On a GPU, the later steps of the consistent head are replayed."""
    changes = tiny.HEADS[head]
    steps = 2 if device == "cpu" else 6
    found = tiny.stepped(
        partition, changes | {"train.kernels": "triton"}, Communicator(torch.device(device)), steps
    )
    wanted = tiny.stepped(partition, changes | {"train.kernels": "torch"}, steps=steps)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=2e-3)


@every_device
@pytest.mark.parametrize("partition", ["rank 1", "rank 6", "nested"])
def test_ranking_equals_that_of_torch_on_a_cpu(device, partition):
    @torch.no_grad()
    def lists(name, comm):
        network = tiny.network(partition, {"train.kernels": name}, comm)
        histories = tiny.histories(4)
        allowed = network.tree.reaching(np.arange(3, tiny.ITEMS))
        items = np.arange(-1, 19).reshape(4, 5)
        return {
            "given items": log_probabilities(network.table, network.search(histories), items),
            "best unseen": network.top_k(histories, 3, True, allowed),
            "more than there are": network.top_k(histories, 30, False, allowed),
        }

    torch.testing.assert_close(
        lists("triton", Communicator(torch.device(device))),
        lists("torch", Communicator()),
        atol=1e-4,
        rtol=1e-4,
    )


# A process of its own, since this one's Triton may have been imported as an interpreter.
COMPILE_FOR_HOPPER = """
import sys

import triton
from triton.backends.compiler import GPUTarget

from distgrow.embedding.kernels import with_triton

constants = {"QUERIES": 16, "ROWS": 32, "DIM": 64, "PADDED_DIM": 64}
types = {"weight": sys.argv[1], "queries": "*bf16", "slots": "*i32", "count": "i32"}
types |= dict.fromkeys(["skip", "order", "work", "lookup_rows", "query_ids", "starts", "offsets"], "*i64")
types |= dict.fromkeys(constants, "constexpr")

for kernel, multiplies_matrices in [
    (with_triton.score_kernel, True),
    (with_triton.backward_update_kernel, True),
    (with_triton.update_kernel, False),
    (with_triton.log_softmax_kernel, False),
]:
    signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
    own_constants = {name: value for name, value in constants.items() if name in signature}
    source = triton.compiler.ASTSource(kernel, signature, own_constants)
    assembly = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm
    assert len(assembly["cubin"]) > 0, kernel
    assert "sm_90" in assembly["ptx"], kernel
    assert ("mma" in assembly["ptx"]) == multiplies_matrices, kernel
"""


@pytest.mark.parametrize("weight_type", ["*fp32", "*bf16"])
def test_the_kernels_compile_for_hopper_and_use_its_matrix_units(tmp_path, weight_type):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", COMPILE_FOR_HOPPER, weight_type]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
