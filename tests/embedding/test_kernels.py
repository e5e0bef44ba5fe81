"""The torch and Numba kernels, against a dense softmax and a plain Adagrad."""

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
from distgrow.embedding.kernels import AdagradArgs, ScoreInputs, Shard, SparseGrad
from distgrow.partition.tree import Tree
from tests import reference, tiny

BACKENDS = [("torch", "cpu"), ("numba", "cpu"), pytest.param("torch", "cuda", marks=pytest.mark.gpu)]
ADAGRAD = AdagradArgs(lr=0.1, decay=0.9, grad_scale=3.0, floor=0.5)


def load_backend(name):
    pytest.importorskip(name)
    return kernels.load(name)


def adagrad_step(weight, accumulator, rows, gradient):
    """The weight and the accumulator after `ADAGRAD` has updated some rows."""
    weight = weight.clone()
    accumulator = accumulator.clone()
    scaled = ADAGRAD.grad_scale * gradient
    accumulator[rows] += scaled.square().mean(1)
    change = ADAGRAD.lr * scaled / (accumulator[rows, None] + ADAGRAD.floor).sqrt()
    weight[rows] = ADAGRAD.decay * weight[rows] - change
    return weight, accumulator


def check_scoring(name, device, sizes, count, dim, seed, precision=torch.float32, tolerance=1e-4):
    """With `count` queries, on groups of these sizes."""
    backend = load_backend(name)
    rng = np.random.default_rng(seed)
    sizes = np.array(sizes)
    group, skip, weight, bias, queries, grad_lse = tiny.scoring(rng, sizes, count, dim, precision)
    start = offsets_of(sizes)[group]
    expected = reference.block_softmax(weight, bias, queries, skip, start, sizes[group], grad_lse)

    shard = Shard(weight.to(device), bias.to(device), accumulator=torch.zeros(0))
    inputs = ScoreInputs(queries.to(device), skip)
    blocks = Blocks.of(start, sizes[group])
    lse, mean = backend.score(shard, inputs, blocks)
    looked_up = np.unique(rng.integers(0, len(weight), 3))
    blocks = blocks.covering(looked_up)
    gradient = torch.zeros_like(weight)
    gradient[blocks.rows()] = backend.gradient(shard, inputs, blocks, lse, grad_lse.to(device)).cpu()
    torch.testing.assert_close((lse.cpu(), mean.cpu(), gradient), expected, atol=tolerance, rtol=tolerance)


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
    weight = torch.randn(150, 12)
    accumulator = torch.rand(150)
    gradient = torch.randn(71, 12)
    rows = np.arange(71) * 2
    expected = adagrad_step(weight, accumulator, rows, gradient)

    weight = weight.to(device)
    accumulator = accumulator.to(device)
    load_backend(name).update(weight, accumulator, rows, gradient.to(device), ADAGRAD)
    torch.testing.assert_close((weight.cpu(), accumulator.cpu()), expected)


def test_the_fused_update_is_adagrad_on_the_gradients_of_both_scoring_and_look_ups():
    backend = load_backend("numba")
    torch.manual_seed(0)
    sizes = np.array([7, 17, 1])
    group, skip, weight, bias, queries, grad_lse = tiny.scoring(
        np.random.default_rng(0), sizes, 150, 12, torch.float32
    )
    # Five more rows that no query meets. One of them is looked up twice, and so is a scored row.
    weight = torch.cat([weight, torch.randn(5, 12)])
    bias = torch.cat([bias, torch.zeros(5)])
    accumulator = torch.rand(len(weight))
    looked_up = np.array([27, 3, 27, 3, 24])
    grad_lookups = torch.randn(len(looked_up), 12)
    start = offsets_of(sizes)[group]
    lse, _, gradient = reference.block_softmax(weight, bias, queries, skip, start, sizes[group], grad_lse)
    gradient.index_add_(0, torch.from_numpy(looked_up), grad_lookups)
    touched = np.append(np.arange(sizes.sum()), 27)
    expected = adagrad_step(weight, accumulator, touched, gradient[touched])

    blocks = Blocks.of(start, sizes[group]).covering(np.unique(looked_up))
    by_row = np.argsort(looked_up)
    inputs = ScoreInputs(queries, skip)
    grad = SparseGrad(inputs, blocks, lse.detach(), grad_lse, looked_up[by_row], by_row, grad_lookups)
    backend.fused_backward_update(Shard(weight, bias, accumulator), grad, ADAGRAD)
    torch.testing.assert_close((weight, accumulator), expected, atol=1e-4, rtol=1e-4)


def test_triton_is_not_loaded_as_if_it_had_the_other_backends_interface():
    with pytest.raises(ValueError, match="triton"):
        kernels.load("triton")


@pytest.mark.parametrize(("compiler", "chosen"), [("gcc", "triton"), ("nothing", "torch")])
def test_a_gpu_takes_triton_only_where_a_c_compiler_is(tmp_path, monkeypatch, compiler, chosen):
    (tmp_path / compiler).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    tree = Tree.of(np.arange(20)[:, None] % 4, np.ones(20), negative_rows=False)
    assert kernels.choose("auto", torch.device("cuda"), tree) == chosen


SCORE_EACH_WIDTH = """
import sys

import numpy as np
import torch

from distgrow.embedding.blocks import Blocks
from distgrow.embedding.kernels import ScoreInputs, Shard, with_numba

for dim in map(int, sys.argv[1:]):
    shard = Shard(torch.ones(1, dim), bias=torch.zeros(1), accumulator=torch.zeros(1))
    inputs = ScoreInputs(torch.ones(1, dim), skip=np.array([-1]))
    lse, _ = with_numba.score(shard, inputs, Blocks.of(start=np.array([0]), size=np.array([1])))
    assert lse.item() == dim, lse
"""


def test_kernels_that_were_cached_by_different_processes_keep_their_own_widths(tmp_path):
    pytest.importorskip("numba")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for widths in (["4"], ["8"], ["4", "8"]):
        subprocess.run([sys.executable, "-c", SCORE_EACH_WIDTH, *widths], env=environment, check=True)
