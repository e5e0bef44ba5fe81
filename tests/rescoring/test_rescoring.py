import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

import distgrow
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.topk import log_probabilities
from distgrow.rescoring import neighbours, storage, transitions
from distgrow.rescoring.gate import Gate
from distgrow.rescoring.rescored import shortlists_of
from distgrow.rescoring.shortlist import FROM_NETWORK
from distgrow.retrieval.run import Run
from tests import tiny
from tests.rescoring import small
from tests.rescoring.small import BEYOND, ITEMS, events_of

RATIO_HEAD = {"model.head": "ratio", "fading.kind": "pairwise", "fading.steps": 2}


@pytest.mark.parametrize("partition", tiny.PARTITIONS)
@pytest.mark.parametrize("head", ["consistent", "hybrid", "expected"])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_given_items_get_the_scores_that_a_search_gives_them(partition, head, kernels):
    network = tiny.network(partition, tiny.HEADS[head] | {"train.kernels": kernels})
    histories = tiny.histories(4)
    items, scores = network.top_k(histories, tiny.ITEMS + 1, False, network.tree.reaching(None))
    with torch.no_grad():
        found = log_probabilities(network.table, network.search(histories), items[:, ::-2])
    np.testing.assert_allclose(np.exp(found), np.exp(scores[:, ::-2]), atol=1e-5, rtol=1e-3)


def full_model(changes, comm=None):
    return small.with_every_source(small.network_with_unknown_items(changes, comm))


@torch.no_grad()
def shortlists_for(model, histories):
    return shortlists_of(model.network, model.sources, histories, model.network.search(histories))


@pytest.mark.parametrize("keep_seen", [False, True])
def test_a_shortlist_has_no_item_twice_and_no_unknown_one_but_the_users_own(keep_seen):
    model = full_model({"data.keep_seen": keep_seen})
    histories = small.with_unknown_items(1, users=40)
    shortlists = shortlists_for(model, histories)
    assert shortlists.inputs.isfinite().all()
    for user, items in enumerate(shortlists.items):
        listed = items[items >= 0]
        own = set(events_of(histories, user))
        assert len(set(listed)) == len(listed)
        assert set(listed[~model.known.contain(listed)]) <= own
        assert own & set(listed) == (own if keep_seen else set())


def dense_probabilities(model, histories):
    """[users, items] the network's or the repeat model's probabilities times the factors, normalised."""
    users = np.arange(len(histories))[:, None]
    items, scores = model.network.top_k(histories, ITEMS, False, model.tree.reaching(None))
    weights = np.zeros((len(histories), ITEMS + BEYOND + 1))  # the last column takes the −1 of short lists
    weights[users, items] = np.exp(scores)
    never_listed = 1 - weights.sum(1, keepdims=True)  # the rows of the unknown items have this much

    shortlists = shortlists_for(model, histories)
    shortlisted = np.exp(shortlists.scores[:, :-1])
    is_not_own = ~histories.contain(shortlists.items)
    of_network = weights[users, shortlists.items]
    np.testing.assert_allclose(shortlisted[is_not_own], of_network[is_not_own], rtol=1e-3, atol=1e-7)
    with torch.no_grad():
        rescored = shortlisted * model.gate(shortlists.inputs).exp().numpy()

    rest_factor = np.ones((len(histories), 1))
    if model.sources.recipe.history:
        less_likely = slice(FROM_NETWORK // 2, FROM_NETWORK)
        factors = rescored[:, less_likely] / of_network[:, less_likely]
        rest_factor = factors.min(1, keepdims=True, initial=1)
        is_cold = ~np.isin(shortlists.items, np.flatnonzero(model.tree.count[model.tree.row]))
        rescored = np.where(is_cold, np.maximum(rescored, of_network * rest_factor), rescored)

    total = never_listed[:, 0] + weights.sum(1) + (rescored - of_network).sum(1)
    weights *= rest_factor
    weights[users, shortlists.items] = rescored
    return weights[:, :-1] / total[:, None]


@pytest.mark.parametrize(
    ("changes", "device"),
    [
        ({}, "cpu"),
        ({"train.kernels": "torch"}, "cpu"),
        (RATIO_HEAD, "cpu"),
        pytest.param({}, "cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("keep_seen", [False, True])
@pytest.mark.parametrize("every_source", [False, True])
def test_top_k_is_exact_under_one_distribution_whatever_k_and_the_filters(
    changes, device, keep_seen, every_source
):
    make = full_model if every_source else small.with_counts_alone
    model = make(changes | {"data.keep_seen": keep_seen}, Communicator(torch.device(device)))
    histories = (small.with_unknown_items if every_source else small.random_histories)(1, users=12)
    probabilities = dense_probabilities(model, histories)
    everything = np.arange(ITEMS + BEYOND)
    requests = [
        (ITEMS + BEYOND, False, everything),
        (3, True, everything),
        (3, False, everything),
        (40, True, everything[::2]),
        (40, False, everything[1::2]),
    ]
    for k, drop_seen, allowed in requests:
        allowed_rows = model.tree.reaching(allowed[allowed < ITEMS])
        items, scores = model.top_k(
            histories, k, drop_seen, allowed_rows, np.isin(everything[ITEMS:], allowed)
        )
        for user in range(len(histories)):
            own = events_of(histories, user)
            eligible = allowed[model.known.contain(allowed) | (np.isin(allowed, own) & keep_seen)]
            if drop_seen:
                eligible = np.setdiff1d(eligible, own)
            largest = np.sort(probabilities[user, eligible])[::-1][:k]
            listed = items[user, : len(largest)]
            found = np.exp(scores[user, : len(largest)])
            np.testing.assert_allclose(found, largest, rtol=1e-3, atol=1e-7)
            np.testing.assert_allclose(found, probabilities[user, listed], rtol=1e-3, atol=1e-7)
            assert len(np.intersect1d(listed, eligible)) == len(largest)
            assert (items[user, len(largest) :] == -1).all()


def test_a_gate_that_distrusts_cold_items_keeps_them_in_the_networks_order():
    model = full_model({"data.keep_seen": False})
    model.gate.out.data.zero_()
    model.gate.bias.data[-1] = -20
    model.gate.weight.data[-1, neighbours.EVENTS] = 30
    histories = small.timed_histories(1, users=12)
    cold = model.tree.reaching(np.flatnonzero(model.tree.count[model.tree.row] == 0))
    items, _ = model.top_k(histories, 10, True, cold)
    np.testing.assert_array_equal(items, model.network.top_k(histories, 10, True, cold)[0])


def assert_same_lists(found, expected):
    """Items with nearly equal scores may change places."""
    np.testing.assert_allclose(found[1], expected[1], atol=1e-3)
    assert np.mean(found[0] == expected[0]) > 0.95


@pytest.mark.parametrize("head", [{}, RATIO_HEAD])
@pytest.mark.parametrize("keep_seen", [False, True])
def test_a_list_does_not_depend_on_the_other_histories_of_its_batch(head, keep_seen):
    model = full_model(head | {"data.keep_seen": keep_seen})
    histories = small.with_unknown_items(1, users=9)
    request = (10, not keep_seen, model.tree.reaching(None))
    alone = [model.top_k(histories[user : user + 1].compact(), *request) for user in range(9)]
    assert_same_lists(
        model.top_k(histories, *request), [np.vstack(part) for part in zip(*alone, strict=True)]
    )


def test_a_list_does_not_depend_on_the_numbers_that_unknown_items_happen_to_get():
    model = full_model(RATIO_HEAD | {"data.keep_seen": True})
    histories = small.with_unknown_items(1, users=9)
    renumbered = np.append(np.arange(ITEMS), ITEMS + np.arange(BEYOND)[::-1]).astype(np.int32)
    request = (10, False, model.tree.reaching(None))
    items, scores = model.top_k(replace(histories, item=renumbered[histories.item]), *request)
    assert (items >= ITEMS).any()
    assert_same_lists((renumbered[items], scores), model.top_k(histories, *request))


@pytest.mark.parametrize("changes", [{"data.keep_seen": False}, RATIO_HEAD | {"data.keep_seen": True}])
def test_two_workers_give_the_lists_of_one(changes):
    histories = small.with_unknown_items(1, users=9)

    def lists(network):
        model = small.with_every_source(network)
        everything = model.tree.reaching(None)
        only_unknown_items = histories[:1]
        return [model.top_k(some, 60, True, everything) for some in (histories, only_unknown_items)]

    expected = lists(small.network_with_unknown_items(changes))
    networks = [small.network_with_unknown_items(changes, comm) for comm in tiny.thread_communicators(2)]
    with ThreadPoolExecutor(2) as pool:
        for of_worker in pool.map(lists, networks):
            for found, of_one in zip(of_worker, expected, strict=True):
                assert_same_lists(found, of_one)


def test_damaged_weights_rank_first_under_the_rescorer_too():
    model = full_model({})
    model.network.top.data[0] = torch.nan
    _, scores = model.top_k(small.timed_histories(1, users=2), 3, True, model.tree.reaching(None))
    assert (scores == np.inf).all()


def test_the_mean_of_gates_takes_raw_inputs():
    torch.manual_seed(0)
    gates = [Gate(inputs=7, units=5), Gate(inputs=7, units=5)]
    centre, spread = torch.rand(2, 7) + 0.5
    inputs = torch.randn(3, 4, 7)
    for gate in gates:
        for parameter in gate.parameters():
            parameter.data.normal_()
    expected = sum(gate((inputs - centre) / spread) for gate in gates) / 2
    for gate in gates:
        gate.take_raw_inputs(centre, spread)
    torch.testing.assert_close(Gate.mean_of(gates)(inputs), expected, atol=1e-3, rtol=1e-4)


def test_counts_made_in_many_chunks_and_passes_give_the_same_lists(trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(run / "memory")
    monkeypatch.setattr(transitions, "CHUNK_ROWS", 41)
    monkeypatch.setattr(transitions, "PASS_EVENTS", 5000)
    monkeypatch.setattr(storage, "_RESIDENT_BYTES", 0)
    found = distgrow.train(run / "data", run).recommend()
    assert len(list(run.glob("memory/rows-*"))) == 8
    assert Run(run).rescorer_report()["used"]
    assert found == distgrow.load(trained).recommend()


def walks(strides):
    """Each user walks through the items, from a random one, by random choices among `strides`."""
    rng = np.random.default_rng(0)
    first_items = rng.integers(0, 400, (3000, 1))
    item = (first_items + rng.choice(strides, (3000, 8)).cumsum(1)) % 400
    return pa.table({"user": np.arange(3000).repeat(8), "item": item.ravel(), "time": np.arange(item.size)})


def test_the_gate_learns_to_trust_counts_over_an_untrained_network_and_can_be_added_later(tmp_path):
    log = walks([7, 101])
    distgrow.train(log, tmp_path, {"train.max_steps": 1, "model.memory": False})
    without = distgrow.evaluate(tmp_path)
    assert not without["memory"]
    assert not (tmp_path / "memory").exists()

    distgrow.train(log, tmp_path, {"train.max_steps": 1, "model.memory": True})
    report = distgrow.evaluate(tmp_path)
    assert report["memory"]
    assert report["hr@5"] > 0.99
    assert report["network"]["hr@5"] == without["hr@5"] < 0.5


def test_the_gate_learns_that_users_return_to_their_own_items(tmp_path):
    rng = np.random.default_rng(0)
    favourites = rng.integers(0, 5000, (1500, 3))
    item = np.take_along_axis(favourites, rng.integers(0, 3, (1500, 20)), 1)
    log = pa.table({"user": np.arange(1500).repeat(20), "item": item.ravel()})
    distgrow.train(log, tmp_path, {"train.max_steps": 1})
    assert distgrow.evaluate(tmp_path)["hr@5"] > 0.98


def test_a_rescorer_that_validation_turned_down_is_not_used(trained, tmp_path):
    run = Run(shutil.copytree(trained, tmp_path / "run"))
    record = json.loads(run.rescorer_record.read_text())
    assert record["used"] == (record["mixture"]["ndcg@10"] > record["network"]["ndcg@10"])
    run.rescorer_record.write_text(json.dumps(record | {"used": False}))
    report = distgrow.evaluate(run.path)
    assert not report["memory"]
    assert report["mrr@20"] == report["network"]["mrr@20"]


@pytest.mark.parametrize("with_history", [0, 50])
def test_validation_events_without_a_history_are_kept_from_the_gate(tmp_path, with_history):
    users = np.append(np.arange(with_history), np.arange(5000, 5020))
    valid = pa.table({"user": users, "item": users % 400, "time": users + 10**6})
    test = valid.set_column(2, "time", [users + 2 * 10**6])
    model = distgrow.train(walks([7]), tmp_path, {"train.max_steps": 1}, valid=valid, test=test)
    assert ("mixture" in Run(tmp_path).rescorer_report()) == (with_history > 0)
    assert len(model.recommend([0])) == 10
