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

kernels = pytest.importorskip("distgrow.embedding.kernels.with_triton", exc_type=ModuleNotFoundError)
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton runs on it")
every_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def check_step(device, sizes, count, dim, seed, precision=torch.float32, tolerance=1e-4):
    rng, sizes = np.random.default_rng(seed), np.array(sizes)
    group, skip, weight, bias, queries, scale = tiny.scoring(rng, sizes, count, dim, precision)
    start, accumulator, rows = (
        offsets_of(sizes)[:-1],
        torch.rand(len(weight)),
        rng.permutation(len(weight))[:40],
    )
    direct = torch.from_numpy(rng.normal(size=(len(rows), dim))).float()
    *scores, gradient = reference.block_softmax(
        weight, bias, queries, skip, start[group], sizes[group], scale
    )
    gradient[rows] += direct
    touched = torch.from_numpy(np.repeat(np.isin(np.arange(len(sizes)), group), sizes))
    touched[rows] = True
    moments = accumulator + (3 * gradient).square().mean(1)
    stepped = 0.9 * weight - 0.1 * 3 * gradient / (moments[:, None] + 0.5).sqrt()
    wanted = [*scores, torch.where(touched[:, None], stepped, weight), moments]

    def up(*arrays):
        return [torch.as_tensor(array).to(device, copy=True) for array in arrays]

    shard, (rows, direct, scale) = Shard(*up(weight, bias, accumulator)), up(rows, direct, scale)
    request = *up(queries, skip), kernels.WorkPlan.of(*up(group, start, sizes), len(weight), int(sizes.max()))
    slots = torch.full_like(shard.accumulator, -1, dtype=torch.int32)
    slots[rows] = torch.arange(len(rows), dtype=torch.int32, device=device)
    rule = kernels.rule_of(AdagradArgs(0.1, 0.9, 3.0, 0.5), device)
    lse, mean = kernels.score(shard, *request)
    kernels.fused_backward_update(shard, *request, lse, scale, slots, direct, rule)
    kernels.update_rest(shard, rows, slots, direct, rule)
    found = [x.cpu() for x in (lse, mean, shard.weight, shard.accumulator)]
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)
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
    changes, steps = tiny.HEADS[head], 2 if device == "cpu" else 6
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
        network, histories = tiny.network(partition, {"train.kernels": name}, comm), tiny.histories(4)
        allowed, asked = network.tree.reaching(np.arange(3, tiny.ITEMS)), np.arange(-1, 19).reshape(4, 5)
        given = log_probabilities(network.table, network.search(histories), asked)
        return (
            given,
            *network.top_k(histories, 3, True, allowed),
            *network.top_k(histories, 30, False, allowed),
        )

    torch.testing.assert_close(
        lists("triton", Communicator(torch.device(device))),
        lists("torch", Communicator()),
        atol=1e-4,
        rtol=1e-4,
    )


COMPILE = """
import triton
import sys
from triton.backends.compiler import GPUTarget
from distgrow.embedding.kernels import with_triton as kernels

types = dict(weight=sys.argv[1], queries="*bf16")
types |= dict(skip="*i64", order="*i64", work="*i64", rows="*i64", slots="*i32", count="i32")
types |= dict.fromkeys(["query", "starts", "firsts"], "*i64")
sizes = dict(QUERIES=16, ROWS=32, DIM=64, PADDED=64)
for name in ("score", "descend", "update", "log_softmax"):
    kernel = getattr(kernels, f"{name}_kernel")
    signature = {n: "constexpr" if n in sizes else types.get(n, "*fp32") for n in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, {n: sizes[n] for n in sizes if n in signature})
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    print(len(compiled.asm["cubin"]) > 0, "sm_90" in compiled.asm["ptx"], "mma" in compiled.asm["ptx"])
"""


@pytest.mark.parametrize("table", ["*fp32", "*bf16"])
def test_the_kernels_compile_for_hopper_and_use_its_matrix_units(tmp_path, table):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", COMPILE, table], env=environment, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["True True True"] * 2 + ["True True False"] * 2, done.stderr
