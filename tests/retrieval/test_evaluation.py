import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow.config import requested
from distgrow.data.histories import Histories
from distgrow.data.split import cases
from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK
from tests import reference

baselines = pytest.importorskip("distgrow.retrieval.evaluation.baselines")
reports = pytest.importorskip("distgrow.retrieval.evaluation.report")


@pytest.mark.parametrize(
    ("scores", "rank"),
    [
        ([3, 2, 1], 2),
        ([2, 2, 2], 3),
        ([np.inf, 2, 1], 2),
        ([3, 2, np.nan], 3),
        ([3, np.nan, 1], 21),
        ([np.inf] * 3, 21),
    ],
)
def test_ties_and_nan_count_against_the_model(scores, rank):
    assert metrics.ranks_in(np.array([[5, 6, 7]]), np.array([scores], float), np.array([6])) == [rank]


def test_a_target_outside_the_list_is_a_miss_and_stays_in_the_mean():
    ranks = metrics.ranks_in(np.array([[5, 6, 7]] * 2), np.array([[3.0, 2, 1]] * 2), np.array([7, 9]))
    figures = metrics.means(ranks)
    assert (figures["hr@10"], figures["ndcg@10"], figures["mrr@10"]) == pytest.approx((0.5, 0.25, 1 / 6))


def test_copies_of_one_users_events_do_not_narrow_the_interval():
    ranks = np.array([1, 21] * 50)
    users = np.arange(100)
    margin = 1.96 * np.std(ranks == 1, ddof=1) / 100**0.5
    expected = pytest.approx([0.5 - margin, 0.5 + margin])
    assert metrics.intervals(ranks, users)["hr@10"] == expected
    assert metrics.intervals(ranks.repeat(5), users.repeat(5))["hr@10"] == expected


def test_an_interval_has_width_even_where_the_events_show_no_spread():
    misses = np.full(100, metrics.MISS)
    assert metrics.intervals(misses, np.arange(100))["hr@10"] == [0, 0.03]
    of_one_user = np.zeros(2, int)
    assert metrics.intervals(np.array([1, 21]), of_one_user)["hr@10"] == [0, 1]


def events_of(histories, user):
    return histories[user : user + 1].events()


def rank_among(scores, target, seen, slack=0.0):
    """The target's rank among the unseen items, behind all that come within `slack` of it."""
    if target in seen:
        return metrics.MISS
    rivals = np.delete(scores, seen)
    return min(metrics.MISS, (rivals >= scores[target] - slack).sum())


def dense_transitions(training, items):
    counts = np.zeros((items, items))
    for user in range(len(training)):
        events = events_of(training, user)
        for distance in range(1, 6):
            np.add.at(counts, (events[:-distance], events[distance:]), 1 / distance)
            np.add.at(counts, (events[distance:], events[:-distance]), 0.5 / distance)
    return counts / np.maximum(counts.sum(1, keepdims=True), 1e-9)


@given(seed=st.integers(0, 999), drop_seen=st.booleans())
def test_baselines_equal_their_definitions(seed, drop_seen):
    rng = np.random.default_rng(seed)
    items = 30
    training = Histories.packed(rng.integers(0, items, 66, np.int32), rng.permutation(12))
    asked = Histories.packed(rng.integers(0, items, 66, np.int32), rng.permutation(12))
    targets = rng.integers(0, items, 12, np.int32)
    popularity = np.bincount(training.item, minlength=items)
    matrix = dense_transitions(training, items)

    def ranks(ranking):
        return metrics.ranks_in(*ranking(asked, metrics.MISS, drop_seen), targets)

    by_popularity = ranks(baselines.popularity(popularity, items))
    by_transitions = ranks(baselines.transitions(training, items, asked))
    for user, target in enumerate(targets):
        history = events_of(asked, user)
        seen = history if drop_seen else []
        assert by_popularity[user] == rank_among(popularity, target, seen)
        scores = np.zeros(items)
        for age, item in enumerate(history[::-1][:5]):
            scores += matrix[item] / 2**age
        if scores[target] == 0:
            assert by_transitions[user] == metrics.MISS
        else:  # rounding decides near ties
            best_case = min(metrics.MISS, 1 + (np.delete(scores, seen) > scores[target] + 1e-6).sum())
            assert best_case <= by_transitions[user] <= rank_among(scores, target, seen, slack=1e-6)


def test_reported_metrics_are_those_of_scoring_every_item(trained):
    run = Run(trained)
    network, _ = load_network(run, Communicator())
    histories, targets = cases(run.data, run.split.test[:12])
    found = metrics.model_ranks(TopK(network), histories, targets, drop_seen=True)
    for user, target in enumerate(targets):
        history = events_of(histories, user)
        probabilities = np.asarray(reference.Dense(network).probabilities(history.tolist()))
        assert found[user] == rank_among(probabilities, target, history)


def test_head_and_tail_make_up_the_whole_and_coverage_counts_listed_items(trained):
    run = Run(trained)
    report = reports.evaluate(run, Communicator())
    histories, targets = cases(run.data, run.split.test)
    by_popularity = np.argsort(-np.bincount(run.split.training(run.data).events()), kind="stable")
    for figures in (report, report["network"], *report["baselines"].values()):
        assert figures["head"]["events"] == np.isin(targets, by_popularity[:60]).sum()
        total = sum(figures[part]["events"] * figures[part]["mrr@20"] for part in ("head", "tail"))
        assert total == pytest.approx(figures["mrr@20"] * report["events"])

    listed = set()
    for user in range(len(targets)):
        is_seen = np.isin(by_popularity, events_of(histories, user))
        listed.update(by_popularity[~is_seen][:10])
    assert report["baselines"]["popularity"]["coverage@10"] == len(listed) / 300
    assert report["baselines"]["popularity"]["tail"]["hr@10"] == 0


def test_only_the_papers_head_is_reported_as_prefergrow(trained):
    assert reports.evaluate(Run(trained), Communicator())["model"] == "distgrow"
    assert reports.model_name(requested({"model.head": "ratio"})) == "PreferGrow"


@pytest.mark.parametrize("kind", ["timestamp[s]", "date32", "int32"])
def test_the_time_split_is_also_judged_against_what_was_popular_lately(tmp_path, kind):
    """Items 0 to 29 are read for 90 days, and from then on items 30 to 33."""
    rng = np.random.default_rng(0)
    day = np.arange(110, dtype=np.int32).repeat(20)
    item = np.where(day < 90, rng.integers(0, 30, len(day)), rng.integers(30, 34, len(day)))
    time = pa.array(day) if kind == "int32" else pa.array(day).cast("date32").cast(kind)
    log = pa.table({"user": rng.integers(0, 200, len(day)), "item": item, "time": time})
    settings = {"data.split": "time", "data.keep_seen": True, "train.max_steps": 2, "model.memory": False}
    distgrow.train(log, tmp_path / "run", settings)
    figures = distgrow.evaluate(tmp_path / "run")["baselines"]
    assert figures["recent popularity"]["hr@5"] == 1
    assert figures["popularity"]["hr@5"] < 1
