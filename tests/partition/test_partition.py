"""The tree, k-means and the balance, and `build_catalog` from a log to all of them."""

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
from distgrow.partition.tree import Tree, level_sizes

kmeans = pytest.importorskip("distgrow.partition.kmeans")
build = pytest.importorskip("distgrow.partition.build")


def skewed_log(items, events, seed=0):
    """Zipf's law, with the popular items anywhere among the ids."""
    rng = np.random.default_rng(seed)
    item_by_popularity = rng.permutation(items)
    popularity = (items ** rng.random(events)).astype(int) - 1
    return Histories.packed(item_by_popularity[popularity].astype(np.int32), np.full(events // 20, 20))


def built(training, items, changes):
    """The tree, and all initial vectors."""
    settings = Settings().updated({"model.dim": 8, "fading.kind": "hybrid"} | changes)
    saved = []

    def save_vectors(first_row, vectors):
        assert first_row == sum(map(len, saved))
        saved.append(vectors)

    tree = build.build_catalog(training, items, settings, Communicator(), save_vectors)
    return tree, torch.cat(saved)


def test_the_layout_is_that_of_the_example_in_the_trees_docstring():
    top_and_cluster = np.array([[0, 0], [1, 2], [0, 0], [0, 1]])
    tree = Tree.of(top_and_cluster, counts=np.array([1, 2, 4, 8]), negative_rows=False)
    assert tree.item.tolist() == [-1, -1, 0, 2, 3, -1, 1]
    assert tree.count.tolist() == [5, 8, 1, 4, 8, 2, 2]
    assert tree.start.tolist() == [0, 2, 4, 5, 6, 7]
    assert tree.level.tolist() == [0, 1, 1, 0, 1]
    assert tree.top.tolist() == [0, 0, 0, 1, 1]
    assert tree.parent.tolist() == [-1, 0, 1, -1, 5]


@settings(max_examples=15)
@given(
    items=st.integers(2, 700),
    share=st.floats(0, 1),
    head=st.sampled_from(["consistent", "ratio"]),
    workers=st.integers(1, 5),
)
def test_any_rank_gives_a_tree_in_which_every_item_has_one_path_on_one_worker(items, share, head, workers):
    clusters = max(2, round(share * items))
    training = skewed_log(items, 2000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "CHUNK_NUMBERS", 64 * 100)
        tree, vectors = built(training, items, {"fading.rank": clusters, "model.head": head})
    top, rows = tree.paths(np.arange(items))
    assert tree.clusters == clusters
    assert tree.size.min() > 0
    assert tree.tops == level_sizes(clusters)[0] == len(set(top))
    assert (tree.item[rows[:, -1]] == np.arange(items)).all()
    assert (tree.count[rows[:, -1]] == np.bincount(training.item, minlength=items)).all()
    negative_rows = (~tree.everything).sum()
    assert negative_rows == (clusters if head == "ratio" else 0)
    assert len(vectors) == len(tree.item) + tree.tops
    assert vectors.isfinite().all()

    offsets = tree.shard_offsets(workers)
    assert offsets[0] == 0
    assert offsets[-1] == len(tree.item)
    owner = np.searchsorted(offsets, rows, side="right")
    assert (owner == owner[:, :1]).all()


def test_depth_follows_the_catalogs_size():
    assert [len(level_sizes(items // 64)) for items in (10**4, 10**6, 10**7, 10**9)] == [1, 2, 3, 3]


def test_three_levels_are_built_a_chunk_of_items_at_a_time(monkeypatch):
    chunk_sizes = []

    class RecordingEmbedding(cooccurrence.CooccurrenceEmbedding):
        def chunks(self, *arguments):
            for chunk, items, vectors in super().chunks(*arguments):
                chunk_sizes.append(len(vectors))
                yield chunk, items, vectors

    monkeypatch.setattr(build, "CooccurrenceEmbedding", RecordingEmbedding)
    monkeypatch.setattr(build, "level_sizes", lambda clusters: [20, 90, clusters])
    monkeypatch.setattr(build, "CHUNK_NUMBERS", 64 * 500)
    tree, _ = built(skewed_log(10_000, 60_000), 10_000, {"fading.rank": 400})
    assert tree.depth == 3
    assert tree.clusters == 400
    assert sum(chunk_sizes) == 2 * 10_000  # two passes
    assert max(chunk_sizes) < 2000
    is_cluster = tree.below >= 0
    assert (tree.events[tree.below[is_cluster]] == tree.count[is_cluster]).all()


def test_identical_vectors_still_give_balanced_clusters():
    vectors = np.ones((1000, 4), np.float32) / 2
    labels = kmeans.nested_labels(vectors, np.zeros(1000), [10], seed=0, gpu=False)
    sizes = np.bincount(labels[:, 0])
    assert sizes.min() > 0
    assert sizes.max() <= 201


def test_eight_workers_get_like_shares_of_rows_and_of_events_under_zipfs_law():
    tree, _ = built(skewed_log(30_000, 200_000), 30_000, {"fading.rank": 100})
    offsets = tree.shard_offsets(8)
    rows = np.diff(offsets)
    events = np.add.reduceat(tree.count, offsets[:-1])
    assert rows.max() < 1.15 * rows.mean()
    assert events.max() < 1.15 * events.mean()


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=12))
def test_any_loads_get_an_order(loads):
    assert sorted(balanced_order(np.array(loads, float))) == list(range(len(loads)))


def aisle_purity(changes):
    """The share of an aisle's items that are in its most common cluster, on average."""
    data = prepare(ReadRequest(shop_log(4000, 500)))
    training = Histories(data.item, data.offsets[:-1], data.offsets[1:])
    tree, _ = built(training, 500, {"fading.rank": 500 // AISLE} | changes)
    clusters_by_aisle = tree.group[tree.row].reshape(-1, AISLE)
    return np.mean([np.bincount(clusters).max() / AISLE for clusters in clusters_by_aisle])


def test_items_that_are_bought_together_share_a_cluster(monkeypatch):
    assert aisle_purity({"train.device": "cpu"}) > 0.7
    assert aisle_purity({"fading.partition": "random"}) < 0.3
    monkeypatch.setattr(cooccurrence, "LEAST_WINDOWS", 3000)  # of about 10,000
    monkeypatch.setattr(build, "CHUNK_NUMBERS", 64 * 250)
    assert aisle_purity({"train.device": "cpu"}) > 0.7


@pytest.mark.gpu
def test_faiss_gpu_finds_the_same_structure(monkeypatch):
    assert kmeans.faiss.get_num_gpus() > 0, "install faiss-gpu in place of faiss-cpu"
    monkeypatch.setattr(kmeans, "_MIN_GPU_ITEMS", 0)
    assert aisle_purity({}) > 0.7
