import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow.config import requested
from distgrow.data.arrays import offsets_of
from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.topk import log_probabilities
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.rescoring import counting, shortlist, storage, transitions
from distgrow.rescoring.gate import INPUTS, Gate
from distgrow.retrieval import defaults
from distgrow.retrieval.run import Run
from tests import tiny

ITEMS = 150  # well beyond a shortlist
KIND_WEIGHTS = [1, 1, 0.5, 0.5]  # of the four counts, in a neighbour's strength


def random_histories(seed, users=60):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 30, users)
    items = ITEMS * rng.random(lengths.sum()) ** 2
    return Histories.packed(items.astype(np.int32), lengths)


def events_of(histories, user):
    return histories[user : user + 1].events()


def dense_counts(training):
    """[item, neighbour, kind], from the definition."""
    counts = np.zeros((ITEMS, ITEMS, counting.KINDS))
    for user in range(len(training)):
        events = events_of(training, user)
        for distance in range(1, counting.REACH + 1):
            earlier = events[:-distance]
            later = events[distance:]
            after = counting.NEXT if distance == 1 else counting.SOON_AFTER
            before = counting.JUST_BEFORE if distance == 1 else counting.SHORTLY_BEFORE
            np.add.at(counts, (earlier, later, after), 1 / distance)
            np.add.at(counts, (later, earlier, before), 1 / distance)
    return counts


def decode(entries):
    """The neighbours, and their counts [neighbours, kinds]."""
    codes = (entries[:, None] >> (8 * np.arange(counting.KINDS))) & 255
    return entries >> 32, np.expm1(codes / counting.CODE_SCALE)


def rescored_model(changes, comm=None):
    """An untrained network on a nested tree, with counts and a gate that is far from its start."""
    training = random_histories(0)
    settings = defaults.resolve(requested({"model.dim": 12} | changes), training, ITEMS, None)
    cluster = np.arange(ITEMS) % 12
    tree = Tree.of(np.stack([cluster % 3, cluster], 1), np.bincount(training.item, minlength=ITEMS), False)
    network = RetrievalModel(settings, tree, comm or Communicator())
    vectors = torch.randn(200, 8, generator=torch.Generator().manual_seed(0)) / 4
    network.initialise(lambda low, high: [(low, vectors[low:high])])
    return tiny.mixture(network, training)


@given(seed=st.integers(0, 999))
def test_an_item_keeps_its_strongest_neighbours_with_their_counts(seed):
    training = random_histories(seed)
    items = np.random.default_rng(seed).permutation(ITEMS)[:40]
    tree = Tree.of(np.zeros((ITEMS, 1), int), np.bincount(training.item, minlength=ITEMS), False)
    found = counting.strongest(counting.Occurrences.of(training, tree.row, 0, ITEMS), items, tree)

    last_items, is_real = training.latest(counting.LATE_EVENTS)
    halved = is_real * 0.5 ** np.arange(counting.LATE_EVENTS)[::-1]
    np.testing.assert_allclose(found.late, np.bincount(last_items.ravel(), halved.ravel(), ITEMS)[items])

    counts = dense_counts(training)
    entries_by_item = np.split(found.entries, offsets_of(found.sizes)[1:-1])
    for item, entries in zip(items, entries_by_item, strict=True):
        neighbours, stored_counts = decode(entries)
        strengths = counts[item] @ KIND_WEIGHTS
        strongest = np.sort(strengths[strengths > 0])[-counting.NEIGHBOURS :]
        np.testing.assert_allclose(np.sort(strengths[neighbours]), strongest)
        np.testing.assert_allclose(1 + stored_counts, 1 + counts[item, neighbours], rtol=0.03)


@pytest.mark.parametrize("keep_seen", [False, True])
def test_the_shortlist_adds_the_items_that_the_counts_favour(keep_seen):
    model = rescored_model({})
    tree = model.tree
    (chunk,) = model.transitions.chunks
    histories = random_histories(1, users=8)
    likeliest = np.arange(8 * shortlist.FROM_NETWORK).reshape(8, -1) % ITEMS
    items, evidence = shortlist.shortlist(model.transitions, histories, likeliest, keep_seen)

    for user in range(8):
        newest_first = events_of(histories, user)[::-1]
        strength = np.zeros(ITEMS)
        for age, row in enumerate(tree.row[newest_first[: shortlist.SOURCE_EVENTS]]):
            neighbours, counts = decode(chunk.entries[chunk.offsets[row] : chunk.offsets[row + 1]])
            strength[neighbours] += 5000 * 0.7**age * (counts @ KIND_WEIGHTS) / (tree.count[row] + 2)
        lately_seen = np.zeros(ITEMS)
        if keep_seen:
            np.add.at(lately_seen, newest_first, 1000 / (1 + np.arange(len(newest_first))))

        is_listed = items[user] >= 0
        listed = items[user, is_listed]
        columns = evidence[user, is_listed].T
        np.testing.assert_allclose(columns[shortlist.STRENGTH], strength[listed], rtol=1e-4)
        np.testing.assert_allclose(columns[shortlist.LATELY_SEEN], lately_seen[listed], rtol=1e-4)

        scores = strength + lately_seen
        excluded = likeliest[user] if keep_seen else np.append(likeliest[user], newest_first)
        eligible = np.delete(scores, excluded)
        best = np.sort(eligible[eligible > 0])[::-1][: shortlist.FROM_COUNTS]
        np.testing.assert_allclose(scores[listed[shortlist.FROM_NETWORK :]], best, rtol=1e-4)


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


def dense_probabilities(model, histories):
    """[users, items] the network's probabilities times the gate's factors, normalised."""
    users = np.arange(len(histories))[:, None]
    items, scores = model.network.top_k(histories, ITEMS, False, model.tree.reaching(None))
    weights = np.zeros((len(histories), ITEMS + 1))  # the last column takes the −1 of short lists
    weights[users, items] = np.exp(scores)
    with torch.no_grad():
        shortlists = model.shortlists(histories, model.network.search(histories))
        weights[users, shortlists.items] *= model.gate(shortlists.inputs).exp().numpy()
    return weights[:, :-1] / weights.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("changes", "device"),
    [
        ({}, "cpu"),
        ({"train.kernels": "torch"}, "cpu"),
        ({"model.head": "ratio", "fading.kind": "pairwise", "fading.steps": 2}, "cpu"),
        pytest.param({}, "cuda", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("keep_seen", [False, True])
def test_top_k_is_exact_under_one_distribution_whatever_k_and_the_filters(changes, device, keep_seen):
    model = rescored_model(changes | {"data.keep_seen": keep_seen}, Communicator(torch.device(device)))
    histories = random_histories(1, users=12)
    probabilities = dense_probabilities(model, histories)
    requests = [(ITEMS, False, None), (3, True, None), (3, False, None), (40, True, np.arange(0, ITEMS, 2))]
    for k, drop_seen, allowed in requests:
        items, scores = model.top_k(histories, k, drop_seen, model.tree.reaching(allowed))
        for user in range(len(histories)):
            eligible = np.arange(ITEMS) if allowed is None else allowed
            if drop_seen:
                eligible = np.setdiff1d(eligible, events_of(histories, user))
            found = np.exp(scores[user])
            largest = np.sort(probabilities[user, eligible])[::-1][:k]
            np.testing.assert_allclose(found, largest, rtol=1e-3, atol=1e-7)
            np.testing.assert_allclose(found, probabilities[user, items[user]], rtol=1e-3, atol=1e-7)
            assert len(np.intersect1d(items[user], eligible)) == k


def test_damaged_weights_rank_first_under_the_rescorer_too():
    model = rescored_model({})
    model.network.top.data[0] = torch.nan
    _, scores = model.top_k(random_histories(1, users=2), 3, True, model.tree.reaching(None))
    assert (scores == np.inf).all()


def test_the_mean_of_gates_takes_raw_inputs():
    torch.manual_seed(0)
    gates = [Gate(5), Gate(5)]
    centre, spread = torch.rand(2, INPUTS) + 0.5
    inputs = torch.randn(3, 4, INPUTS)
    for gate in gates:
        for parameter in gate.parameters():
            parameter.data.normal_()
    expected = sum(gate((inputs - centre) / spread) for gate in gates) / 2
    torch.testing.assert_close(Gate.mean_of(gates, centre, spread)(inputs), expected, atol=1e-3, rtol=1e-4)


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
