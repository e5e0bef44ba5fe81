import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgrow.catalog.factors import cooccurrence_factors
from distgrow.catalog.tree import Tree
from distgrow.data import prepared
from distgrow.data.histories import Histories
from distgrow.data.synthetic import AISLE, shop_log

partitioning = pytest.importorskip("distgrow.catalog.partition")


def random_catalog(items, seed=0):
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(items, 8)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), rng.zipf(1.8, items).clip(max=500) - 1


@given(items=st.integers(2, 700), share=st.floats(0, 1), negative=st.booleans(), workers=st.integers(1, 5))
def test_any_rank_gives_a_tree_in_which_every_item_has_one_path_on_one_worker(
    items, share, negative, workers
):
    rank, (vectors, counts) = max(2, round(share * items)), random_catalog(items)
    labels = partitioning.partition(vectors, counts, rank, seed=0, gpu=False)
    tree = Tree.of(labels, counts, negative)
    top, rows = tree.paths(np.arange(items))
    assert tree.rank == rank and tree.size.min() > 0
    assert (tree.item[rows[:, -1]] == np.arange(items)).all() and (tree.count[rows[:, -1]] == counts).all()
    assert len(set(zip(labels[:, -1], tree.group[rows[:, -1]], strict=True))) == rank
    assert len(set(zip(labels[:, 0], top, strict=True))) == tree.tops
    assert (~tree.reaching(None)).sum() == rank * negative
    cuts = tree.cuts(workers)
    owner = np.searchsorted(cuts, rows, side="right")
    assert cuts[0] == 0 and cuts[-1] == len(tree.item) and (owner == owner[:, :1]).all()


def test_identical_vectors_still_give_balanced_clusters():
    labels = partitioning.partition(np.ones((1000, 4), np.float32) / 2, np.zeros(1000), 10, seed=0, gpu=False)
    assert np.bincount(labels[:, 0]).min() > 0 and np.bincount(labels[:, 0]).max() <= 201


def test_workers_get_like_shares_of_rows_and_of_events():
    vectors, counts = random_catalog(20_000)
    tree = Tree.of(partitioning.partition(vectors, counts, 200, seed=0, gpu=False), counts, negative=False)
    cuts = tree.cuts(4)
    for share in (np.diff(cuts), np.add.reduceat(tree.count, cuts[:-1])):
        assert share.max() < 1.15 * share.mean()


def aisle_purity(gpu):
    data = prepared.prepare(shop_log(4000, 500), dict.fromkeys(["user", "item", "time"]))
    vectors = cooccurrence_factors(Histories(data.item, data.offsets[:-1], data.offsets[1:]), 500, 64, seed=0)
    labels = partitioning.partition(vectors, np.ones(500), 500 // AISLE, seed=0, gpu=gpu)[:, 0]
    return np.mean([np.bincount(aisle).max() / AISLE for aisle in labels.reshape(-1, AISLE)])


def test_items_that_are_bought_together_share_a_cluster():
    assert aisle_purity(gpu=False) > 0.7


@pytest.mark.gpu
def test_faiss_gpu_finds_the_same_structure():
    assert partitioning.faiss.get_num_gpus() > 0, "install faiss-gpu in place of faiss-cpu"
    assert aisle_purity(gpu=True) > 0.7
