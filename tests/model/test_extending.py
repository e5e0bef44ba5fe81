"""A new event feature and a new head, as docs/extending.md writes them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from distgrow.data.batches import Batch, Batches
from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.model import heads, retrieval_model
from distgrow.training.step import TrainStep
from tests import tiny
from tests.model.pages import class_from


def typed(histories):
    """Each event's type follows from its item, so a type that slipped to another event would show."""
    return replace(histories, features={"type": histories.item.astype(np.int64) % 4})


@pytest.fixture
def typed_inputs(monkeypatch):
    monkeypatch.setattr(retrieval_model, "Inputs", class_from("typed_inputs.py", "TypedInputs"))


def test_features_stay_with_their_events_through_slicing_and_batching():
    histories = typed(tiny.histories(30))[np.arange(29, 5, -2)][1:]
    events, _ = histories.latest_events(4)
    assert (histories.features_at(events)["type"] == histories.latest(4)[0] % 4).all()
    batches = Batches(histories, length=6, size=30, seed=0)
    for step in range(2 * batches.steps_per_epoch):
        batch = batches.batch(step, worker=1, workers=2)
        assert (batch.features["type"] == batch.item % 4).all()


def test_a_batch_survives_being_taken_apart_into_named_arrays():
    histories = tiny.histories()
    features = {"weight": np.random.default_rng(0).random((len(histories.item), 3))}  # a column's name too
    batch = Batches(replace(histories, features=features), length=6, size=30, seed=0).batch(1)
    assert batch.features["weight"].shape == (*batch.item.shape, 3)
    np.testing.assert_equal(vars(Batch.of_arrays(batch.arrays(), batch.targets, batch.step)), vars(batch))


def test_a_feature_needs_a_value_for_every_event():
    with pytest.raises(ValueError, match="'type' has 2 values for 3 events"):
        Histories.packed(np.arange(3), np.array([3]), {"type": np.arange(2)})


@pytest.mark.usefixtures("typed_inputs")
def test_a_feature_is_learned_alike_in_a_plain_step_and_in_one_for_a_cuda_graph():
    batches = Batches(typed(tiny.histories()), length=6, size=30, seed=0)

    def learned(kernels):
        device = torch.device("cuda" if kernels == "triton" and torch.cuda.is_available() else "cpu")
        network = tiny.network("nested", {"train.kernels": kernels}, Communicator(device))
        assert network.is_capturable == (kernels == "triton")
        before = tiny.weights(network)["inputs.event_type.weight"]
        train_step = TrainStep(network, deepspeed=False)
        for step in range(3):
            train_step.step(batches.batch(step), 1.0)
        return tiny.weights(network)["inputs.event_type.weight"] - before

    change = learned("torch")
    assert change.abs().mean() > 1e-3
    torch.testing.assert_close(learned("triton"), change, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("typed_inputs")
@torch.no_grad()
def test_at_inference_a_feature_affects_its_own_history_only():
    network = tiny.network("nested", {})
    histories = typed(tiny.histories())
    types = histories.features["type"].copy()
    types[histories.stop[3] - 1] ^= 1
    changed = network.encode(replace(histories, features={"type": types}))
    assert (changed != network.encode(histories)).any(1).nonzero().ravel().tolist() == [3]


@pytest.mark.parametrize("partition", ["rank 1", "nested"])
def test_a_new_head_gives_two_workers_the_loss_and_table_gradient_of_one(partition, monkeypatch):
    plain_loss = tiny.network(partition, {}).forward_pass(tiny.batches().batch(0)).loss
    monkeypatch.setitem(heads.HEADS, "consistent", class_from("z_loss_head.py", "ZLossHead"))

    def outcome(network):
        comm = network.comm
        loss, handle = network.forward_pass(tiny.batches().batch(0, comm.rank, comm.world_size))
        loss.backward()
        gradient, _ = tiny.table_gradients(network, handle)
        return comm.all_reduce(loss.detach()), comm.all_reduce(gradient)

    changes = {"train.kernels": "torch"}
    alone = outcome(tiny.network(partition, changes))
    workers = [tiny.network(partition, changes, comm) for comm in tiny.thread_communicators(2)]
    with ThreadPoolExecutor(2) as pool:
        together, _ = pool.map(outcome, workers)
    assert alone[0] > plain_loss + 0.1
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=1e-4)
