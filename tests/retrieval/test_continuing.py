"""`train --from`, and items that only have a description."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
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


@given(old=EVENTS, more=EVENTS, again=st.booleans())
def test_a_join_has_every_event_once_whether_or_not_the_new_log_repeats_the_old(old, more, again):
    more = [
        (user + 1, item + 1, time + 2)
        for user, item, time in more
        if (user + 1, item + 1, time + 2) not in old
    ] + [(9, 9, 9)]
    found = joined(
        prepare(ReadRequest(table(old))), prepare(ReadRequest(table(old * again + more))), Executor()
    )
    wanted = prepare(ReadRequest(table(old + more)))
    assert (found.users, found.items, found.events.drop_columns("new")) == (
        wanted.users,
        wanted.items,
        wanted.events,
    )
    assert found.new.sum() == len(set(more))


@given(
    name=st.sampled_from(list(tiny.PARTITIONS)),
    negative=st.booleans(),
    extra=st.integers(0, 9),
    seed=st.integers(0, 99),
)
def test_a_grown_tree_is_the_tree_of_the_grown_clusters(name, negative, extra, seed):
    rng, labels = np.random.default_rng(seed), tiny.PARTITIONS[name]
    old, like = (
        Tree.of(labels, np.ones(tiny.ITEMS), negative),
        np.append(np.arange(tiny.ITEMS), rng.integers(0, tiny.ITEMS, extra)),
    )
    counts = rng.integers(0, 9, len(like))
    tree, source = growth.grown(old, np.arange(tiny.ITEMS), old.group[old.row][like], counts)
    torch.testing.assert_close(tree.arrays(), Tree.of(labels[like], counts, negative).arrays())
    assert (tree.item[source >= 0] == old.item).all() and (
        source[source >= 0] == np.arange(len(old.item))
    ).all()


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    """A run that has met neither the last events nor an eighth of the products, and those events."""
    late = pc.or_(
        pc.greater(LOG["timestamp"], 1_704_300_000), pc.equal(pc.bit_wise_and(LOG["item_id"], 7), 3)
    )
    path = tmp_path_factory.mktemp("yesterday") / "run"
    distgrow.train(LOG.filter(pc.invert(late)), path, {"train.epochs": 4, "data.keep_seen": True}, workers=1)
    return path, LOG.filter(pc.greater(LOG["timestamp"], 1_704_300_000))


def test_a_run_goes_on_with_new_events_and_items_and_its_parent_is_untouched(yesterday, tmp_path):
    parent, today = yesterday
    before = {path: path.read_bytes() for path in parent.rglob("*") if path.is_file()}
    model = distgrow.train(today, tmp_path / "run", from_run=parent)
    assert before == {path: path.read_bytes() for path in parent.rglob("*") if path.is_file()}
    run, old = model.run, Run(parent)
    assert run.data.new[run.split.test].all() and run.data.new[run.split.valid].all()
    assert len(run.data.item) == len(old.data.item) + len(today) and run.settings.model == old.settings.model

    item = run.data.item_ids.to_numpy()
    fresh, cluster = item & 7 == 3, run.tree.group[run.tree.row]
    at_home = [
        cluster[n] in cluster[~fresh & (item // AISLE == item[n] // AISLE)] for n in np.flatnonzero(fresh)
    ]
    assert len(at_home) > 40 and np.mean(at_home) > 0.8
    assert (model.recommend()["item_id"].to_numpy() & 7 == 3).mean() > 0.02
    scratch = {"train.max_steps": 8, "data.keep_seen": True, "model.memory": False}
    distgrow.train(today, tmp_path / "brief", scratch, from_run=parent)
    distgrow.train(today, tmp_path / "scratch", scratch)
    assert (
        distgrow.evaluate(tmp_path / "brief")["ndcg@10"]
        > 1.2 * distgrow.evaluate(tmp_path / "scratch")["ndcg@10"]
    )
    assert distgrow.train(today, tmp_path / "run", from_run=parent).step == model.step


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


def descriptions(items):
    rng = np.random.default_rng(0)
    return rng.normal(size=(items // AISLE, 16)).repeat(AISLE, 0) + rng.normal(0, 0.6, (items, 16)) + 3


def test_items_without_events_are_recommended_to_those_who_would_choose_them(tmp_path):
    cold = np.arange(400)[3::8]
    is_cold = pc.is_in(LOG["item_id"], pa.array(cold))
    vectors = pa.table({"item_id": np.arange(400), "embedding": list(descriptions(400))})
    model = distgrow.train(
        LOG.filter(pc.invert(is_cold)), tmp_path, {"train.epochs": 4}, item_vectors=vectors
    )
    chosen = LOG.filter(is_cold).to_pandas().groupby("user_id").item_id.last()
    lists = model.recommend(chosen.index.to_numpy(), 5, items=cold).to_pandas()
    hits = (lists.item_id.to_numpy() == chosen[lists.user_id].to_numpy()).sum() / len(chosen)
    assert hits > 4 * 5 / len(cold) and model.recommend(k=20)["item_id"].to_pandas().isin(cold).any()


def test_vectors_are_read_from_lists_or_columns_and_bad_ones_are_refused(tmp_path):
    log, frame = (
        table([(1, 5, 0), (1, 7, 1)]),
        pa.table({"item": [9, 5], "x": [0.0, 3], "y": [2.0, 4]}).to_pandas(),
    )
    frame.to_csv(tmp_path / "vectors.csv")
    for given_vectors in (
        frame,
        tmp_path / "vectors.csv",
        pa.table({"item": [9, 5], "title": ["a", "b"], "v": [[0, 2], [3, 4]]}),
    ):
        data = prepare(ReadRequest(log, item_vectors=given_vectors))
        assert (
            data.item_ids.to_pylist() == [5, 7, 9]
            and data.item.tolist() == [0, 1]
            and data.summary()["items"] == 2
        )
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
