import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow.config import Settings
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


def log(seed, users=60):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 30, users)
    return Histories.packed((ITEMS * rng.random(lengths.sum()) ** 2).astype(np.int32), lengths)


def dense_counts(training):
    counts = np.zeros((ITEMS, ITEMS, counting.KINDS))
    for user in range(len(training)):
        events = training[user : user + 1].events()
        for k in range(1, 6):
            np.add.at(counts, (events[:-k], events[k:], int(k > 1)), 1 / k)
            np.add.at(counts, (events[k:], events[:-k], 2 + (k > 1)), 1 / k)
    return counts


def mixed(changes, comm=None):
    training, leaves = log(0), np.arange(ITEMS) % 12
    settings = defaults.resolve(Settings().updated({"model.dim": 12} | changes), training, ITEMS, None)
    tree = Tree.of(np.stack([leaves % 3, leaves], 1), np.bincount(training.item, minlength=ITEMS), False)
    network = RetrievalModel(settings, tree, comm or Communicator())
    vectors = torch.randn(200, 8, generator=torch.Generator().manual_seed(0)) / 4
    network.initialise(lambda low, high: [(low, vectors[low:high])])
    return tiny.mixture(network, training)


@given(seed=st.integers(0, 999))
def test_an_item_keeps_its_strongest_neighbours_with_their_counts(seed):
    training, wanted = log(seed), np.random.default_rng(seed).permutation(ITEMS)[:40]
    tree = Tree.of(np.zeros((ITEMS, 1), int), np.bincount(training.item, minlength=ITEMS), False)
    occurrences, counts = counting.Occurrences.of(training, tree.row, 0, ITEMS), dense_counts(training)
    sizes, entries, late = counting.strongest(occurrences, wanted, tree)
    last, real = training.latest(8)
    np.testing.assert_allclose(
        late, np.bincount(last.ravel(), (real * 0.5 ** np.arange(8)[::-1]).ravel(), ITEMS)[wanted]
    )
    for item, kept in zip(wanted, np.split(entries, offsets_of(sizes)[1:-1]), strict=True):
        strengths = counts[item] @ [1, 1, 0.5, 0.5]
        best = np.sort(strengths[strengths > 0])[::-1][: counting.NEIGHBOURS]
        np.testing.assert_allclose(np.sort(strengths[kept >> 32])[::-1], best)
        decoded = np.exp((kept[:, None] >> 8 * np.arange(4) & 255) / counting.CODE_SCALE)
        np.testing.assert_allclose(decoded, 1 + counts[item, kept >> 32], rtol=0.03)


@pytest.mark.parametrize("keep_seen", [False, True])
def test_the_shortlist_adds_the_items_that_the_counts_favour(keep_seen):
    mixture, histories, likeliest = mixed({}), log(1, 8), np.arange(8 * 32).reshape(8, 32) % ITEMS
    tree, (piece,) = mixture.tree, mixture.transitions.chunks
    items, evidence = shortlist.shortlist(mixture.transitions, histories, likeliest, keep_seen)
    for user in range(8):
        history, strength, lately = (
            histories[user : user + 1].events()[::-1],
            np.zeros(ITEMS),
            np.zeros(ITEMS),
        )
        for age, row in enumerate(tree.row[history[:10]]):
            kept = piece.entries[piece.offsets[row] : piece.offsets[row + 1]]
            counts = np.expm1((kept[:, None] >> 8 * np.arange(4) & 255) / counting.CODE_SCALE)
            strength[kept >> 32] += 5000 * 0.7**age * (counts @ [1, 1, 0.5, 0.5]) / (tree.count[row] + 2)
        np.add.at(lately, history, keep_seen * 1000 / (1 + np.arange(len(history))))
        listed = items[user] >= 0
        for column, wanted in ((shortlist.STRENGTH, strength), (shortlist.LATELY_SEEN, lately)):
            np.testing.assert_allclose(evidence[user, listed, column], wanted[items[user, listed]], rtol=1e-4)
        pull = np.delete(strength + lately, [*likeliest[user], *([] if keep_seen else history)])
        best = np.sort(pull[pull > 0])[::-1][: shortlist.FROM_COUNTS]
        np.testing.assert_allclose((strength + lately)[items[user, listed][32:]], best, rtol=1e-4)


@pytest.mark.parametrize("partition", tiny.PARTITIONS)
@pytest.mark.parametrize("head", ["consistent", "hybrid", "expected"])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_given_items_get_the_scores_that_a_search_gives_them(partition, head, kernels):
    network, histories = (
        tiny.network(partition, tiny.HEADS[head] | {"train.kernels": kernels}),
        tiny.histories(4),
    )
    items, scores = network.top_k(histories, tiny.ITEMS + 1, False, network.tree.reaching(None))
    with torch.no_grad():
        found = log_probabilities(network.table, network.search(histories), items[:, ::-2])
    np.testing.assert_allclose(np.exp(found), np.exp(scores[:, ::-2]), atol=1e-5, rtol=1e-3)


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
    mixture, histories = (
        mixed(changes | {"data.keep_seen": keep_seen}, Communicator(torch.device(device))),
        log(1, 12),
    )
    users, tree = np.arange(12)[:, None], mixture.tree
    items, scores = mixture.network.top_k(histories, ITEMS, False, tree.reaching(None))
    p = np.zeros((12, ITEMS + 1))
    p[users, items] = np.exp(scores)
    with torch.no_grad():
        listed, _, inputs = mixture.shortlists(histories, mixture.network.search(histories))
        p[users, listed] *= mixture.gate(inputs).exp().numpy()
    p = p[:, :-1] / p.sum(1, keepdims=True)
    for k, drop_seen, allowed in (
        (ITEMS, False, None),
        (3, True, None),
        (3, False, None),
        (40, True, np.arange(0, ITEMS, 2)),
    ):
        items, scores = mixture.top_k(histories, k, drop_seen, tree.reaching(allowed))
        for user in range(12):
            left = np.setdiff1d(
                np.arange(ITEMS) if allowed is None else allowed,
                histories[user : user + 1].events() if drop_seen else [],
            )
            np.testing.assert_allclose(
                np.exp(scores[user]), np.sort(p[user, left])[::-1][:k], rtol=1e-3, atol=1e-7
            )
            np.testing.assert_allclose(np.exp(scores[user]), p[user, items[user]], rtol=1e-3, atol=1e-7)
            assert len(np.intersect1d(items[user], left)) == k


def test_damaged_weights_rank_first_under_the_memory_too():
    mixture = mixed({})
    mixture.network.top.data[0] = torch.nan
    assert (mixture.top_k(log(1, 2), 3, True, mixture.tree.reaching(None))[1] == np.inf).all()


def test_the_mean_of_gates_takes_raw_inputs():
    torch.manual_seed(0)
    gates, (centre, spread), inputs = (
        [Gate(5), Gate(5)],
        torch.rand(2, INPUTS) + 0.5,
        torch.randn(3, 4, INPUTS),
    )
    for parameter in (parameter for gate in gates for parameter in gate.parameters()):
        parameter.data.normal_()
    wanted = sum(gate((inputs - centre) / spread) for gate in gates) / 2
    torch.testing.assert_close(Gate.mean_of(gates, centre, spread)(inputs), wanted, atol=1e-3, rtol=1e-4)


def test_a_memory_counted_in_many_pieces_and_passes_gives_the_same_lists(trained, tmp_path, monkeypatch):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(run / "memory")
    monkeypatch.setattr(transitions, "CHUNK_ROWS", 41)
    monkeypatch.setattr(transitions, "PASS_EVENTS", 5000)
    monkeypatch.setattr(storage, "_RESIDENT_BYTES", 0)
    found = distgrow.train(run / "data", run).recommend()
    assert len(list(run.glob("memory/rows-*"))) == 8 and Run(run).rescorer_report()["used"]
    assert found == distgrow.load(trained).recommend()


def chains(steps):
    """Each user walks through the items, from a random one, by random choices among `steps`."""
    rng = np.random.default_rng(0)
    item = (rng.integers(0, 400, (3000, 1)) + rng.choice(steps, (3000, 8)).cumsum(1)) % 400
    return pa.table({"user": np.arange(3000).repeat(8), "item": item.ravel(), "time": np.arange(item.size)})


def test_the_gate_learns_to_trust_counts_over_an_untrained_network_and_the_memory_can_be_switched(tmp_path):
    settings = {"train.max_steps": 1, "model.memory": False}
    distgrow.train(chains([7, 101]), tmp_path, settings)
    plain = distgrow.evaluate(tmp_path)
    assert not plain["memory"] and not (tmp_path / "memory").exists()
    distgrow.train(chains([7, 101]), tmp_path, settings | {"model.memory": True})
    report = distgrow.evaluate(tmp_path)
    assert report["memory"] and report["hr@5"] > 0.99 and report["network"]["hr@5"] == plain["hr@5"] < 0.5


def test_the_gate_learns_that_users_return_to_their_own_items(tmp_path):
    rng = np.random.default_rng(0)
    item = np.take_along_axis(rng.integers(0, 5000, (1500, 3)), rng.integers(0, 3, (1500, 20)), 1)
    events = pa.table({"user": np.arange(1500).repeat(20), "item": item.ravel()})
    distgrow.train(events, tmp_path, {"train.max_steps": 1})
    assert distgrow.evaluate(tmp_path)["hr@5"] > 0.98


def test_a_memory_that_validation_turned_down_is_not_used(trained, tmp_path):
    run = Run(shutil.copytree(trained, tmp_path / "run"))
    record = json.loads(run.rescorer_record.read_text())
    assert record["used"] == (record["mixture"]["ndcg@10"] > record["network"]["ndcg@10"])
    run.rescorer_record.write_text(json.dumps(record | {"used": False}))
    report = distgrow.evaluate(run.path)
    assert not report["memory"] and report["mrr@20"] == report["network"]["mrr@20"]


@pytest.mark.parametrize("with_history", [0, 50])
def test_validation_events_without_a_history_are_kept_from_the_gate(tmp_path, with_history):
    users = np.append(np.arange(with_history), np.arange(5000, 5020))
    held = pa.table({"user": users, "item": users % 400, "time": users + 10**6})
    later = held.set_column(2, "time", [users + 2 * 10**6])
    model = distgrow.train(chains([7]), tmp_path, {"train.max_steps": 1}, valid=held, test=later)
    assert ("mixture" in model.run.rescorer_report()) == bool(with_history)
    assert len(model.recommend([0])) == 10
