import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distgrow.config import Settings
from distgrow.data.histories import Histories
from distgrow.data.preparing import ReadRequest, prepare
from distgrow.data.synthetic import AISLE, shop_log
from distgrow.distributed.communicator import Communicator
from distgrow.partition import cooccurrence
from distgrow.partition.balance import balanced_order
from distgrow.partition.tree import level_sizes

partitioning = pytest.importorskip("distgrow.partition.kmeans")
build = pytest.importorskip("distgrow.partition.build")


def skewed_log(items, events, seed=0):
    """Zipf's law, with the popular items anywhere among the ids."""
    rng = np.random.default_rng(seed)
    item = rng.permutation(items)[(items ** rng.random(events)).astype(int) - 1].astype(np.int32)
    return Histories.packed(item, np.full(events // 20, 20))


def built(training, items, changes):
    pieces, settings = {}, Settings().updated({"model.dim": 8, "fading.kind": "hybrid"} | changes)
    tree = build.build_catalog(training, items, settings, Communicator(), pieces.__setitem__)
    assert list(pieces) == np.cumsum([0, *map(len, pieces.values())])[:-1].tolist()
    return tree, torch.cat(list(pieces.values()))


@settings(max_examples=15)
@given(
    items=st.integers(2, 700),
    share=st.floats(0, 1),
    head=st.sampled_from(["consistent", "ratio"]),
    workers=st.integers(1, 5),
)
def test_any_rank_gives_a_tree_in_which_every_item_has_one_path_on_one_worker(items, share, head, workers):
    rank, training = max(2, round(share * items)), skewed_log(items, 2000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "LOT_NUMBERS", 64 * 100)
        tree, vectors = built(training, items, {"fading.rank": rank, "model.head": head})
    top, rows = tree.paths(np.arange(items))
    assert (
        tree.clusters == rank and tree.size.min() > 0 and tree.tops == level_sizes(rank)[0] == len(set(top))
    )
    assert (tree.item[rows[:, -1]] == np.arange(items)).all()
    assert (tree.count[rows[:, -1]] == np.bincount(training.item, minlength=items)).all()
    assert (~tree.everything).sum() == rank * (head == "ratio")
    assert len(vectors) == len(tree.item) + tree.tops and vectors.isfinite().all()
    cuts = tree.shard_offsets(workers)
    owner = np.searchsorted(cuts, rows, side="right")
    assert cuts[0] == 0 and cuts[-1] == len(tree.item) and (owner == owner[:, :1]).all()


def test_depth_follows_the_catalogs_size():
    assert [len(level_sizes(items // 64)) for items in (10**4, 10**6, 10**7, 10**9)] == [1, 2, 3, 3]


def test_three_levels_are_built_a_lot_at_a_time(monkeypatch):
    monkeypatch.setattr(build, "level_sizes", lambda rank: [20, 90, rank])
    monkeypatch.setattr(build, "LOT_NUMBERS", 64 * 500)
    held, lots = [], cooccurrence.CooccurrenceEmbedding.lots
    monkeypatch.setattr(
        cooccurrence.CooccurrenceEmbedding,
        "lots",
        lambda *given: (held.append(len(x[2])) or x for x in lots(*given)),
    )
    tree, _ = built(skewed_log(10_000, 60_000), 10_000, {"fading.rank": 400})
    assert (tree.depth, tree.clusters) == (3, 400) and sum(held) == 20_000 and max(held) < 2000
    assert (tree.events[tree.below[tree.below >= 0]] == tree.count[tree.below >= 0]).all()


def test_identical_vectors_still_give_balanced_clusters():
    labels = partitioning.partition(
        np.ones((1000, 4), np.float32) / 2, np.zeros(1000), [10], seed=0, gpu=False
    )
    assert np.bincount(labels[:, 0]).min() > 0 and np.bincount(labels[:, 0]).max() <= 201


def test_eight_workers_get_like_shares_of_rows_and_of_events_under_zipfs_law():
    tree, _ = built(skewed_log(30_000, 200_000), 30_000, {"fading.rank": 100})
    cuts = tree.shard_offsets(8)
    for share in (np.diff(cuts), np.add.reduceat(tree.count, cuts[:-1])):
        assert share.max() < 1.15 * share.mean()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=12))
def test_any_loads_get_an_order(loads):
    assert sorted(balanced_order(np.array(loads, float))) == list(range(len(loads)))


def aisle_purity(changes):
    data = prepare(ReadRequest(shop_log(4000, 500)))
    training = Histories(data.item, data.offsets[:-1], data.offsets[1:])
    tree, _ = built(training, 500, {"fading.rank": 500 // AISLE} | changes)
    return np.mean([np.bincount(aisle).max() / AISLE for aisle in tree.group[tree.row].reshape(-1, AISLE)])


def test_items_that_are_bought_together_share_a_cluster(monkeypatch):
    assert aisle_purity({"train.device": "cpu"}) > 0.7 > 0.3 > aisle_purity({"fading.partition": "random"})
    monkeypatch.setattr(cooccurrence, "LEAST_WINDOWS", 3000)  # of about 10,000
    monkeypatch.setattr(build, "LOT_NUMBERS", 64 * 250)
    assert aisle_purity({"train.device": "cpu"}) > 0.7


@pytest.mark.gpu
def test_faiss_gpu_finds_the_same_structure(monkeypatch):
    assert partitioning.faiss.get_num_gpus() > 0, "install faiss-gpu in place of faiss-cpu"
    monkeypatch.setattr(partitioning, "_GPU_ITEMS", 0)
    assert aisle_purity({}) > 0.7
