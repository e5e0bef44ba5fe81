"""`train --from`, and items that have a vector but no event."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow.data.joining import joined
from distgrow.data.preparing import Executor, ReadRequest, prepare
from distgrow.data.synthetic import AISLE, shop_log
from distgrow.partition import growth
from distgrow.partition.tree import Tree
from distgrow.retrieval.run import Run
from tests import tiny

LOG = shop_log(2500, 400)
EVENTS = st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=12)


def table(events):
    return pa.table(list(zip(*events, strict=True)), ["user", "item", "time"])


def prepared(events):
    return prepare(ReadRequest(table(events)))


@given(old=EVENTS, others=EVENTS, repeats_old=st.booleans())
def test_a_join_has_every_event_once_whether_or_not_the_new_log_repeats_the_old(old, others, repeats_old):
    shifted = [(user + 1, item + 1, time + 2) for user, item, time in others]
    new = [event for event in shifted if event not in old] + [(9, 9, 9)]
    new_log = old + new if repeats_old else new
    found = joined(prepared(old), prepared(new_log), Executor())
    expected = prepared(old + new)
    assert found.users == expected.users
    assert found.items == expected.items
    assert found.events.drop_columns("new") == expected.events
    assert found.new.sum() == len(set(new))


@given(
    name=st.sampled_from(list(tiny.PARTITIONS)),
    negative=st.booleans(),
    extra=st.integers(0, 9),
    seed=st.integers(0, 99),
)
def test_a_grown_tree_is_the_tree_of_the_grown_clusters(name, negative, extra, seed):
    rng = np.random.default_rng(seed)
    labels = tiny.PARTITIONS[name]
    old = Tree.of(labels, np.ones(tiny.ITEMS), negative)
    old_items = np.arange(tiny.ITEMS)
    cluster_mate = np.append(old_items, rng.integers(0, tiny.ITEMS, extra))  # of each item, old or new
    counts = rng.integers(0, 9, len(cluster_mate))
    tree, source_rows = growth.extend_tree(old, old_items, old.group[old.row][cluster_mate], counts)
    torch.testing.assert_close(tree.arrays(), Tree.of(labels[cluster_mate], counts, negative).arrays())
    is_old = source_rows >= 0
    assert (tree.item[is_old] == old.item).all()
    assert (source_rows[is_old] == np.arange(len(old.item))).all()


def is_new_item(item_ids):
    return item_ids % 8 == 3


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    """A run that has met neither the last events nor an eighth of the products, and those events."""
    is_today = LOG["timestamp"].to_numpy() > 1_704_300_000
    is_known = ~is_today & ~is_new_item(LOG["item_id"].to_numpy())
    path = tmp_path_factory.mktemp("yesterday") / "run"
    distgrow.train(LOG.filter(is_known), path, {"train.epochs": 4, "data.keep_seen": True}, workers=1)
    return path, LOG.filter(is_today)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_goes_on_with_new_events_and_items_and_its_parent_is_untouched(yesterday, tmp_path):
    parent, today = yesterday
    before = contents(parent)
    model = distgrow.train(today, tmp_path / "run", from_run=parent)
    assert contents(parent) == before
    run = Run(tmp_path / "run")
    assert run.data.new[run.split.test].all()
    assert run.data.new[run.split.valid].all()
    assert len(run.data.item) == len(Run(parent).data.item) + len(today)
    assert run.settings.model == Run(parent).settings.model

    item_ids = run.data.item_ids.to_numpy()
    is_new = is_new_item(item_ids)
    aisle = item_ids // AISLE
    cluster = run.tree.group[run.tree.row]
    joins_its_aisle = []
    for item in np.flatnonzero(is_new):
        clusters_of_aisle = cluster[~is_new & (aisle == aisle[item])]
        joins_its_aisle.append(cluster[item] in clusters_of_aisle)
    assert len(joins_its_aisle) > 40
    assert np.mean(joins_its_aisle) > 0.8
    assert is_new_item(model.recommend()["item_id"].to_numpy()).mean() > 0.02
    assert distgrow.train(today, tmp_path / "run", from_run=parent).step == model.step


def test_a_few_steps_from_the_parent_beat_as_many_from_scratch(yesterday, tmp_path):
    parent, today = yesterday
    settings = {"train.max_steps": 8, "data.keep_seen": True, "model.memory": False}
    distgrow.train(today, tmp_path / "continued", settings, from_run=parent)
    distgrow.train(today, tmp_path / "scratch", settings)
    continued = distgrow.evaluate(tmp_path / "continued")
    from_scratch = distgrow.evaluate(tmp_path / "scratch")
    assert continued["ndcg@10"] > 1.2 * from_scratch["ndcg@10"]


def test_going_on_refuses_what_it_cannot_do(yesterday, tmp_path):
    parent, today = yesterday
    for log, out, settings, message in (
        (today, parent, {}, "must be a new folder"),
        (today, tmp_path / "run", {"model.dim": 32}, "model.dim is 64 in"),
        (parent / "data", tmp_path / "run", {}, "no event that the run does not have"),
        (today.drop_columns("timestamp"), tmp_path / "run", {}, "only one has a time column"),
    ):
        with pytest.raises(distgrow.UserError, match=message):
            distgrow.train(log, out, settings, from_run=parent)
    assert not list(tmp_path.iterdir())


def item_vectors(items):
    """Each item's is near that of its aisle."""
    rng = np.random.default_rng(0)
    of_aisle = rng.normal(size=(items // AISLE, 16)).repeat(AISLE, 0)
    return of_aisle + rng.normal(0, 0.6, (items, 16)) + 3


def test_items_without_events_are_recommended_to_those_who_would_choose_them(tmp_path):
    cold = np.arange(400)[3::8]
    is_cold = np.isin(LOG["item_id"].to_numpy(), cold)
    vectors = pa.table({"item_id": np.arange(400), "embedding": list(item_vectors(400))})
    # Other items are launched near the log's end, so that the gate sees items without events sell.
    times = LOG["timestamp"].to_numpy()
    is_before_launch = (LOG["item_id"].to_numpy() % 8 == 6) & (times < np.quantile(times, 0.95))
    log = LOG.filter(~is_cold & ~is_before_launch)
    model = distgrow.train(log, tmp_path, {"train.epochs": 4}, item_vectors=vectors)

    chosen = LOG.filter(is_cold).to_pandas().groupby("user_id").item_id.last()
    lists = model.recommend(chosen.index.to_numpy(), 5, items=cold).to_pandas()
    hit_rate = (lists.item_id.to_numpy() == chosen[lists.user_id].to_numpy()).sum() / len(chosen)
    by_chance = 5 / len(cold)
    assert hit_rate > 4 * by_chance
    assert model.recommend(k=20)["item_id"].to_pandas().isin(cold).any()


def test_vectors_are_read_from_lists_or_columns_and_bad_ones_are_refused(tmp_path):
    log = table([(1, 5, 0), (1, 7, 1)])
    frame = pa.table({"item": [9, 5], "x": [0.0, 3], "y": [2.0, 4]}).to_pandas()
    frame.to_csv(tmp_path / "vectors.csv")
    as_lists = pa.table({"item": [9, 5], "title": ["a", "b"], "v": [[0, 2], [3, 4]]})
    for vectors in (frame, tmp_path / "vectors.csv", as_lists):
        data = prepare(ReadRequest(log, item_vectors=vectors))
        assert data.item_ids.to_pylist() == [5, 7, 9]
        assert data.item.tolist() == [0, 1]
        assert data.summary()["items"] == 2
        np.testing.assert_allclose(data.vectors, [[0.6, 0.8], [0, 0], [0, 1]], atol=1e-3)
    for bad, message in (
        (frame.assign(item=5), "more than one vector"),
        (frame.assign(x=np.nan), "NaN"),
        (frame.assign(x="word"), "'x' column must hold numbers"),
        (frame.assign(item=["a", "b"]), "None of the items"),
        (pa.table({"item": [5, 7], "v": [[1], [1, 2]]}), "one length"),
    ):
        with pytest.raises(distgrow.UserError, match=message):
            prepare(ReadRequest(log, item_vectors=bad))
