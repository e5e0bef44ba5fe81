"""Tables in bf16, in host memory and on disk."""

from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import distgrow
from distgrow.distributed.communicator import Communicator
from distgrow.embedding import kernels, topk_batched
from distgrow.embedding.kernels import AdagradArgs
from distgrow.retrieval.top_k import TopK
from tests import tiny


@pytest.mark.parametrize("name", ["torch", "numba"])
def test_steps_too_small_for_bf16_add_up_on_average(name):
    """Each step is a fortieth of the gap between bf16 numbers."""
    weight = torch.ones(50, 12, dtype=torch.bfloat16)
    accumulator = torch.zeros(50)
    for rounding_seed in np.random.default_rng(0).integers(0, 2**16, 400):
        # So high a floor makes every step lr/√floor = 1e-4.
        args = AdagradArgs(lr=100.0, decay=1.0, grad_scale=1.0, floor=1e12, rounding_seed=rounding_seed)
        kernels.load(name).update(weight, accumulator, np.arange(49), torch.ones(49, 12), args)
    assert weight[:49].float().mean() == pytest.approx(1 - 400e-4, abs=2e-3)
    assert (weight[49] == 1).all()


@pytest.mark.parametrize("name", ["torch", "numba"])
def test_rounding_keeps_nan(name):
    weight = torch.ones(1, 12, dtype=torch.bfloat16)
    args = AdagradArgs(lr=0.1, decay=1.0, grad_scale=1.0, floor=1.0, rounding_seed=0xFFFF)
    kernels.load(name).update(weight, torch.zeros(1), np.arange(1), torch.full((1, 12), torch.nan), args)
    assert weight.isnan().all()


@pytest.mark.parametrize("head", ["consistent", "adaptive"])
@pytest.mark.parametrize("name", ["auto", "triton"])
def test_every_kernel_rounds_a_bf16_table_alike_and_stays_near_fp32(name, head):
    changes = tiny.HEADS[head] | {"table.format": "bf16", "train.kernels": "torch"}
    device = torch.device("cuda" if name == "triton" and torch.cuda.is_available() else "cpu")
    losses, found = tiny.stepped("nested", changes | {"train.kernels": name}, Communicator(device))
    assert found["weight"].dtype == torch.bfloat16
    _, with_torch = tiny.stepped("nested", changes)
    assert (found["weight"] == with_torch["weight"]).float().mean() > 0.97
    fp32_losses, _ = tiny.stepped("nested", changes | {"table.format": "fp32"})
    assert losses == pytest.approx(fp32_losses, rel=0.01)


@pytest.mark.parametrize("head", ["consistent", "expected"])
def test_a_bf16_table_ranks_as_its_numbers_do_in_fp32_however_few_users_go_at_a_time(head, monkeypatch):
    half = tiny.network("nested", tiny.HEADS[head] | {"table.format": "bf16"})
    whole = tiny.network("nested", tiny.HEADS[head] | {"train.kernels": "torch"})
    whole.table.shard.weight.copy_(half.table.shard.weight)
    found = TopK(half).rank(tiny.histories(), 5, True)
    monkeypatch.setattr(topk_batched, "_MAX_BOUNDS", 20)
    torch.testing.assert_close(found, TopK(whole).rank(tiny.histories(), 5, True), atol=1e-3, rtol=0)


def test_a_bf16_table_learns_as_well_as_an_fp32_one(shop, trained, tmp_path):
    distgrow.train(shop, tmp_path, {"train.epochs": 8, "data.keep_seen": False, "table.format": "bf16"})
    half = distgrow.evaluate(tmp_path)["network"]["ndcg@10"]
    whole = distgrow.evaluate(trained)["network"]["ndcg@10"]
    assert half == pytest.approx(whole, rel=0.05)


def test_a_table_on_disk_is_a_file_and_takes_the_same_steps():
    on_disk = {"table.place": "disk"}
    network = tiny.network("nested", on_disk)
    address = network.table.shard.weight.data_ptr()
    maps = psutil.Process().memory_maps(grouped=False)
    (path,) = (each.path for each in maps if int(each.addr.split("-")[0], 16) == address)
    assert Path(path).is_absolute()
    torch.testing.assert_close(tiny.stepped("nested", on_disk), tiny.stepped("nested", {}), atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["host", "disk"])
def test_a_gpu_trains_and_ranks_with_its_table_off_the_device(place):
    gpu = Communicator(torch.device("cuda", 0))
    changes = {"table.place": place}

    def lists(comm):
        return TopK(tiny.network("nested", changes, comm)).rank(tiny.histories(), 5, True)

    stepped = tiny.stepped("nested", changes, gpu)
    torch.testing.assert_close(stepped, tiny.stepped("nested", {}), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(lists(gpu), lists(Communicator()), atol=1e-3, rtol=0)
