import numpy as np
import pytest
import torch

from distgrow.data import noise
from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.topk import top_k
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.training.step import TrainStep
from tests import reference, tiny

every_partition = pytest.mark.parametrize("partition", tiny.PARTITIONS)
every_head = pytest.mark.parametrize("head", tiny.HEADS)


def check_loss_and_gradients(network):
    batch, dense = tiny.batches().batch(1), reference.Dense(network)
    parameters = list(network.parameters())
    expected = dense.loss(batch)
    learned = [dense.logits] if network.ratio and network.ratio.replacement.learned else []
    wanted = torch.autograd.grad(expected, [*parameters, dense.weight, *learned])
    loss = network(batch)
    loss.backward()
    found = [
        *(parameter.grad for parameter in parameters),
        *tiny.table_gradients(network)[: 1 + len(learned)],
    ]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(found, list(wanted), atol=1e-3, rtol=1e-3)


@every_partition
@every_head
@pytest.mark.parametrize(("kernels", "schedule"), [("auto", "geometric"), ("torch", "loglinear")])
def test_loss_and_gradients_equal_the_dense_reference(partition, head, kernels, schedule):
    changes = tiny.HEADS[head] | {"train.kernels": kernels, "fading.schedule": schedule}
    check_loss_and_gradients(tiny.network(partition, changes))


@pytest.mark.parametrize("head", ["consistent", "adaptive"])
@pytest.mark.parametrize("partition", ["rank 1", "nested"])
def test_slabs_and_stretches_of_any_size_give_the_same_gradients(partition, head):
    network = tiny.network(partition, tiny.HEADS[head])
    network.table._slab, network.table._stretch = 3, 5
    check_loss_and_gradients(network)


@every_partition
def test_the_fused_step_equals_the_plain_one(partition):
    fused, plain = (tiny.stepped(partition, {"train.kernels": name}) for name in ("auto", "torch"))
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=1e-3)


@every_partition
@every_head
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_top_k_is_that_of_scoring_every_item(partition, head, kernels):
    network, histories = (
        tiny.network(partition, tiny.HEADS[head] | {"train.kernels": kernels}),
        tiny.histories(4),
    )
    allowed = np.arange(tiny.ITEMS)[np.arange(tiny.ITEMS) % 4 > 0]
    everything = network.top_k(histories, tiny.ITEMS, False, network.tree.reaching(None))
    best = network.top_k(histories, 3, True, network.tree.reaching(allowed))
    for user in range(len(histories)):
        history = histories[user : user + 1].events()
        p = reference.Dense(network).probabilities(history.tolist())
        items, scores = (found[user] for found in everything)
        assert sorted(items) == list(range(tiny.ITEMS)) and (np.diff(scores) <= 0).all()
        np.testing.assert_allclose(np.exp(scores), p[items], atol=1e-5, rtol=1e-3)
        assert (
            best[0][user].tolist() == [item for item in items if item in allowed and item not in history][:3]
        )


@pytest.mark.parametrize("k", [5, 60])
def test_many_users_get_the_lists_that_each_gets_alone(k):
    """Most of their clusters are put off, and with k = 60 more than there is room for."""
    rng, leaves = np.random.default_rng(0), np.arange(3000) // 5
    histories = Histories.packed(rng.integers(0, 3000, 6000, np.int32), np.full(600, 10))
    tree = Tree.of(np.stack([leaves // 20, leaves], 1), np.ones(3000), False)
    network = RetrievalModel(tiny.network("nested", {}).settings, tree, Communicator())
    network.table.shard.weight.copy_(torch.from_numpy(rng.normal(0, 0.15, network.table.shard.weight.shape)))
    with torch.no_grad():
        search, allowed = network.search(histories), tree.reaching(np.arange(100, 3000))
        together = top_k(network.table, search, k, histories, allowed)
        for user in rng.integers(0, 600, (20, 1)):
            alone = top_k(network.table, search[user], k, histories[user], allowed)
            np.testing.assert_array_equal(alone, [found[user] for found in together])


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_list_is_short_when_candidates_run_out(kernels):
    network = tiny.network("nested", {"train.kernels": kernels})
    history = Histories.packed(np.array([4, 4], np.int32), np.array([2]))
    items, scores = network.top_k(history, 4, True, network.tree.reaching(np.array([4, 5, 6])))
    assert (
        sorted(items[0, :2]) == [5, 6]
        and items[0, 2:].tolist() == [-1, -1]
        and (scores[0, 2:] == -np.inf).all()
    )


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_nan_scores_rank_first_so_that_they_count_against_the_model(kernels):
    network = tiny.network("nested", {"train.kernels": kernels})
    network.top.data[0] = torch.nan
    assert (network.top_k(tiny.histories(2), 3, False, network.tree.reaching(None))[1] == np.inf).all()


@pytest.mark.parametrize("head", ["pointwise", "hybrid", "adaptive"])
def test_replacements_are_drawn_from_mu(head):
    network = tiny.network("rank 2", tiny.HEADS[head])
    replacement, rows = network.ratio.replacement, network.tree.rows_of(np.array([1]))
    drawn = replacement.draw(np.ones(40_000, np.int64), noise.uniform(np.arange(40_000), 0))
    shares = np.bincount(drawn, minlength=len(network.tree.item))[rows] / len(drawn)
    np.testing.assert_allclose(shares, replacement.logits[rows].softmax(0), atol=0.01)


@pytest.mark.parametrize("width", [1, 7, 2048, 2500])
def test_a_draw_inverts_the_running_sum_at_any_width(width):
    rng = np.random.default_rng(0)
    weights, uniform = rng.integers(0, 3, (200, width)) + np.eye(1, width), rng.random((200, 1))
    expected = (weights.cumsum(1) <= uniform * weights.sum(1, keepdims=True)).sum(1)
    assert (
        Communicator().draw(torch.tensor(weights).float(), torch.tensor(uniform))[:, 0].tolist()
        == expected.tolist()
    )


@pytest.mark.gpu
@every_partition
@every_head
def test_a_gpu_gives_the_cpus_loss_gradients_and_top_k(partition, head):
    def outcome(device):
        changes = tiny.HEADS[head] | {"train.kernels": "torch"}
        network = tiny.network(partition, changes, Communicator(torch.device(device)))
        loss = network(tiny.batches().batch(1))
        loss.backward()
        lists = network.top_k(tiny.histories(4), 3, True, network.tree.reaching(None))
        return loss.cpu(), network.top.grad.cpu(), *tiny.table_gradients(network), *lists

    torch.testing.assert_close(outcome("cuda"), outcome("cpu"), atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_a_step_never_waits_for_the_gpu(kernels):
    network = tiny.network(
        "nested", {"train.kernels": kernels, "train.precision": "bf16"}, Communicator(torch.device("cuda"))
    )
    train_step = TrainStep(network, deepspeed=False)
    for _ in range(2):  # compiling and recording do wait
        train_step.step(tiny.batches().batch(1), 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = train_step.step(tiny.batches().batch(1), 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
