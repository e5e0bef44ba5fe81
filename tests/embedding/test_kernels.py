import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distgrow.data.arrays import offsets_of
from distgrow.embedding import kernels
from distgrow.embedding.blocks import Blocks
from distgrow.embedding.kernels import AdagradArgs, ScoreInputs, Shard
from tests import reference, tiny

BACKENDS = [("torch", "cpu"), ("numba", "cpu"), pytest.param("torch", "cuda", marks=pytest.mark.gpu)]


def backend(name):
    pytest.importorskip(name)
    return kernels.load(name)


def check_scoring(name, device, sizes, count, dim, seed, precision=torch.float32, tolerance=1e-4):
    rng, sizes = np.random.default_rng(seed), np.array(sizes)
    group, skip, weight, bias, queries, scale = tiny.scoring(rng, sizes, count, dim, precision)
    start, size = offsets_of(sizes)[group], sizes[group]
    expected = reference.block_softmax(weight, bias, queries, skip, start, size, scale)

    shard = Shard(weight.to(device), bias.to(device), torch.zeros(0))
    request, blocks = ScoreInputs(queries.to(device), skip), Blocks.of(start, size)
    lse, mean = backend(name).score(shard, request, blocks)
    blocks = blocks.covering(np.unique(rng.integers(0, len(weight), 3)))
    gradient = torch.zeros_like(weight)
    gradient[blocks.rows()] = backend(name).gradient(shard, request, blocks, lse, scale.to(device)).cpu()
    for found, wanted in zip((lse, mean, gradient), expected, strict=True):
        torch.testing.assert_close(found.cpu(), wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("name", "device"), BACKENDS)
@settings(max_examples=15)
@given(
    sizes=st.lists(st.sampled_from([1, 2, 7, 17, 64, 67, 131]), min_size=1, max_size=5),
    count=st.sampled_from([1, 3, 17, 53]),
    dim=st.sampled_from([2, 12, 64, 80]),
    seed=st.integers(0, 99),
)
def test_scores_and_gradients_equal_a_dense_softmax(name, device, sizes, count, dim, seed):
    check_scoring(name, device, sizes, count, dim, seed)


def test_a_block_too_large_for_one_tile_is_cut():
    check_scoring("torch", "cpu", [4099, 5], count=601, dim=8, seed=0)


@pytest.mark.parametrize(("name", "device"), BACKENDS)
def test_bf16_products_stay_close(name, device):
    check_scoring(name, device, [67, 131, 7], 53, 64, seed=0, precision=torch.bfloat16, tolerance=0.05)


@pytest.mark.parametrize(("name", "device"), BACKENDS)
def test_update_is_adagrad_by_row_and_leaves_other_rows_alone(name, device):
    torch.manual_seed(0)
    weight, accumulator, gradient, rows = (
        torch.randn(150, 12),
        torch.rand(150),
        torch.randn(71, 12),
        np.arange(71) * 2,
    )
    new_weight, new_moment = weight.clone().to(device), accumulator.clone().to(device)
    backend(name).update(new_weight, new_moment, rows, gradient.to(device), AdagradArgs(0.1, 0.9, 3.0, 0.5))
    accumulator[rows] += (3 * gradient).square().mean(1)
    weight[rows] = 0.9 * weight[rows] - 0.1 * 3 * gradient / (accumulator[rows, None] + 0.5).sqrt()
    torch.testing.assert_close((new_weight.cpu(), new_moment.cpu()), (weight, accumulator))


@pytest.mark.parametrize(("compiler", "chosen"), [("gcc", "triton"), ("nothing", "torch")])
def test_a_gpu_takes_triton_only_where_a_c_compiler_is(tmp_path, monkeypatch, compiler, chosen):
    (tmp_path / compiler).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert kernels.choose("auto", torch.device("cuda"), tiny.network("nested", {}).tree) == chosen


SCORE = """
import sys, numpy, torch
from distgrow.embedding.blocks import Blocks
from distgrow.embedding.kernels import ScoreInputs, Shard, with_numba
for dim in map(int, sys.argv[1:]):
    shard = Shard(torch.ones(1, dim), *torch.zeros(2, 1))
    request = ScoreInputs(torch.ones(1, dim), numpy.array([-1]))
    lse, _ = with_numba.score(shard, request, Blocks.of(numpy.array([0]), numpy.array([1])))
    assert lse.item() == dim, lse
"""


def test_kernels_that_were_cached_by_different_processes_keep_their_own_widths(tmp_path):
    backend("numba")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for widths in (["4"], ["8"], ["4", "8"]):
        subprocess.run([sys.executable, "-c", SCORE, *widths], env=environment, check=True)
