from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distgrow.data import noise
from distgrow.data.batches import Batch
from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.sampling import draw_column
from distgrow.distributed.transfer import CPU, upload_all
from distgrow.embedding.kernels import AdagradArgs
from distgrow.embedding.topk import top_k
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.training.step import TrainStep
from tests import reference, tiny

every_partition = pytest.mark.parametrize("partition", tiny.PARTITIONS)
every_head = pytest.mark.parametrize("head", tiny.HEADS)


def check_loss_and_gradients(network):
    batch = tiny.batches().batch(1)
    dense = reference.Dense(network)
    parameters = list(network.parameters())
    learns_mu = "fading" in network.sharded_state()
    sharded = [dense.weight, dense.logits] if learns_mu else [dense.weight]
    wanted_loss = dense.loss(batch)
    wanted = torch.autograd.grad(wanted_loss, parameters + sharded)

    loss, handle = network.forward_pass(batch)
    loss.backward()
    found = [parameter.grad for parameter in parameters]
    found += tiny.table_gradients(network, handle)[: len(sharded)]
    assert loss.item() == pytest.approx(wanted_loss.item(), rel=1e-4)
    torch.testing.assert_close(found, list(wanted), atol=1e-3, rtol=1e-3)


@every_partition
@every_head
@pytest.mark.parametrize(("kernels", "schedule"), [("auto", "geometric"), ("torch", "loglinear")])
def test_loss_and_gradients_equal_the_dense_reference(partition, head, kernels, schedule):
    changes = tiny.HEADS[head] | {"train.kernels": kernels, "fading.schedule": schedule}
    check_loss_and_gradients(tiny.network(partition, changes))


@pytest.mark.parametrize("head", ["consistent", "adaptive"])
@pytest.mark.parametrize("partition", ["rank 1", "nested"])
def test_blocks_and_chunks_of_any_size_give_the_same_gradients(partition, head, monkeypatch):
    network = tiny.network(partition, tiny.HEADS[head])
    monkeypatch.setattr(network.table, "_block_rows", 3)
    monkeypatch.setattr(network.table, "_chunk_rows", 5)
    check_loss_and_gradients(network)


@every_partition
def test_the_fused_step_equals_the_plain_one(partition):
    fused = tiny.stepped(partition, {"train.kernels": "auto"})
    plain = tiny.stepped(partition, {"train.kernels": "torch"})
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("head", ["consistent", "adaptive"])
@pytest.mark.parametrize("kernels", ["auto", "torch", "triton"])
def test_forward_passes_with_no_update_leave_nothing_behind(head, kernels):
    """Other batches are run before and after the one that is trained on, with and without a backward pass."""
    changes = tiny.HEADS[head] | {"train.kernels": kernels}
    device = torch.device("cuda" if kernels == "triton" and torch.cuda.is_available() else "cpu")
    batches = tiny.batches()

    def weights_after_a_step(disturb):
        network = tiny.network("nested", changes, Communicator(device))
        train_step = TrainStep(network, deepspeed=False)
        update_table = network.update_table
        if disturb:
            network.forward_pass(batches.batch(1)).loss.backward()
            network.zero_grad()

            def update_after_another_pass(handle, args):
                network.forward_pass(batches.batch(2))
                update_table(handle, args)

            network.update_table = update_after_another_pass
        train_step.step(batches.batch(0), 1.0)
        return tiny.weights(network)

    tolerance = 1e-5 if device.type == "cuda" else 0  # a GPU adds in no fixed order
    torch.testing.assert_close(
        weights_after_a_step(True), weights_after_a_step(False), atol=tolerance, rtol=0
    )


@pytest.mark.parametrize("head", ["consistent", "adaptive"])
def test_a_plan_can_be_made_before_the_earlier_steps_are_taken(head):
    network = tiny.network("nested", tiny.HEADS[head])
    batch = tiny.batches().batch(1)
    early_plan = network.embedding.plan(batch)
    loss_before = network(batch, early_plan).loss
    TrainStep(network, deepspeed=False).step(tiny.batches().batch(0), 1.0)
    assert network(batch, early_plan).loss == network.forward_pass(batch).loss != loss_before


class HostReads(TorchDispatchMode):
    """Lists the operations whose result or whose shape the host could only know by waiting for a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if waits:
            self.found.append(operation)
        return operation(*arguments, **(options or {}))


def test_a_step_that_is_planned_on_the_device_reads_no_value_on_the_host(monkeypatch):
    """As a CUDA graph demands. The kernels are not launched, since Triton's interpreter does read values."""
    with_triton = pytest.importorskip("distgrow.embedding.kernels.with_triton")
    for name in dir(with_triton):
        if name.endswith("_kernel"):
            monkeypatch.setattr(with_triton, name, MagicMock())
    network = tiny.network("nested", {"train.kernels": "triton"})
    batch = tiny.batches().batch(1)
    device_batch = Batch.of_arrays(upload_all(batch.arrays(), CPU), batch.targets, batch.step)
    args = AdagradArgs(*torch.tensor([0.1, 1.0, 1.0]), 0.1, torch.tensor(5.0))
    for name in ("numpy", "tolist", "__array__"):
        monkeypatch.setattr(torch.Tensor, name, MagicMock(side_effect=AssertionError(name)))
    with HostReads() as reads:
        loss, handle = network.forward_pass_on_device(device_batch)
        loss.backward()
        network.update_table(handle, args)
    assert network.is_capturable
    assert reads.found == []


@every_partition
@every_head
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_top_k_is_that_of_scoring_every_item(partition, head, kernels):
    network = tiny.network(partition, tiny.HEADS[head] | {"train.kernels": kernels})
    histories = tiny.histories(4)
    allowed = np.flatnonzero(np.arange(tiny.ITEMS) % 4)
    every_item, every_score = network.top_k(histories, tiny.ITEMS, False, network.tree.reaching(None))
    best_items, _ = network.top_k(histories, 3, True, network.tree.reaching(allowed))
    for user, (items, scores) in enumerate(zip(every_item, every_score, strict=True)):
        history = histories[user : user + 1].events()
        p = reference.Dense(network).probabilities(history.tolist())
        assert sorted(items) == list(range(tiny.ITEMS))
        assert (np.diff(scores) <= 0).all()
        np.testing.assert_allclose(np.exp(scores), p[items], atol=1e-5, rtol=1e-3)
        eligible = [item for item in items if item in allowed and item not in history]
        assert best_items[user].tolist() == eligible[:3]


@pytest.mark.parametrize("k", [5, 60])
def test_many_users_get_the_lists_that_each_gets_alone(k):
    """Most of their clusters are put off, and with k = 60 more than there is room for."""
    rng = np.random.default_rng(0)
    leaves = np.arange(3000) // 5
    histories = Histories.packed(rng.integers(0, 3000, 6000, np.int32), np.full(600, 10))
    tree = Tree.of(np.stack([leaves // 20, leaves], 1), np.ones(3000), False)
    network = RetrievalModel(tiny.settings({}), tree, Communicator())
    weight = network.table.shard.weight
    weight.copy_(torch.from_numpy(rng.normal(0, 0.15, weight.shape)))
    allowed = tree.reaching(np.arange(100, 3000))
    with torch.no_grad():
        search = network.search(histories)
        together = top_k(network.table, search, k, histories, allowed)
        for user in rng.integers(0, 600, (20, 1)):
            alone = top_k(network.table, search[user], k, histories[user], allowed)
            np.testing.assert_array_equal(alone, [found[user] for found in together])


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_list_is_short_when_candidates_run_out(kernels):
    network = tiny.network("nested", {"train.kernels": kernels})
    history = Histories.packed(np.array([4, 4], np.int32), np.array([2]))
    items, scores = network.top_k(history, 4, True, network.tree.reaching(np.array([4, 5, 6])))
    assert sorted(items[0, :2]) == [5, 6]
    assert items[0, 2:].tolist() == [-1, -1]
    assert (scores[0, 2:] == -np.inf).all()


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_nan_scores_rank_first_so_that_they_count_against_the_model(kernels):
    network = tiny.network("nested", {"train.kernels": kernels})
    network.top.data[0] = torch.nan
    _, scores = network.top_k(tiny.histories(2), 3, False, network.tree.reaching(None))
    assert (scores == np.inf).all()


@pytest.mark.parametrize("head", ["pointwise", "hybrid", "adaptive"])
def test_replacements_are_drawn_from_mu(head):
    network = tiny.network("rank 2", tiny.HEADS[head])
    replacement = network.head.replacement
    rows = network.tree.rows_of(np.array([1]))
    drawn = replacement.draw(np.ones(40_000, np.int64), noise.uniform(np.arange(40_000), 0))
    shares = np.bincount(drawn, minlength=len(network.tree.item))[rows] / len(drawn)
    np.testing.assert_allclose(shares, replacement.logits[rows].softmax(0), atol=0.01)


@pytest.mark.parametrize("width", [1, 7, 2048, 2500])
def test_a_draw_inverts_the_running_sum_at_any_width(width):
    rng = np.random.default_rng(0)
    weights = rng.integers(0, 3, (200, width)) + np.eye(1, width)
    uniform = rng.random((200, 1))
    wanted = (weights.cumsum(1) <= uniform * weights.sum(1, keepdims=True)).sum(1)
    found = draw_column(Communicator(), torch.tensor(weights).float(), torch.tensor(uniform))
    assert found[:, 0].tolist() == wanted.tolist()


@pytest.mark.gpu
@every_partition
@every_head
def test_a_gpu_gives_the_cpus_loss_gradients_and_top_k(partition, head):
    def outcome(device):
        changes = tiny.HEADS[head] | {"train.kernels": "torch"}
        network = tiny.network(partition, changes, Communicator(torch.device(device)))
        loss, handle = network.forward_pass(tiny.batches().batch(1))
        loss.backward()
        lists = network.top_k(tiny.histories(4), 3, True, network.tree.reaching(None))
        return loss.cpu(), network.top.grad.cpu(), *tiny.table_gradients(network, handle), *lists

    torch.testing.assert_close(outcome("cuda"), outcome("cpu"), atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_a_step_never_waits_for_the_gpu(kernels):
    changes = {"train.kernels": kernels, "train.precision": "bf16"}
    network = tiny.network("nested", changes, Communicator(torch.device("cuda")))
    train_step = TrainStep(network, deepspeed=False)
    for _ in range(2):  # compiling and recording do wait
        train_step.step(tiny.batches().batch(1), 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = train_step.step(tiny.batches().batch(1), 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
