import shutil

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow.data.histories import Histories
from distgrow.data.split import cases
from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK
from tests import reference

baselines = pytest.importorskip("distgrow.retrieval.evaluation.baselines")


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


def rank_among(scores, target, seen, slack=0.0):
    scores = np.where(np.isin(np.arange(len(scores)), seen), -np.inf, scores)
    return metrics.MISS if target in seen else min(metrics.MISS, (scores >= scores[target] - slack).sum())


@given(seed=st.integers(0, 999), drop_seen=st.booleans())
def test_baselines_equal_their_definitions(seed, drop_seen):
    rng, items = np.random.default_rng(seed), 30
    training, held = (
        Histories.packed(rng.integers(0, items, 66, np.int32), rng.permutation(12)) for _ in range(2)
    )
    targets, counts = rng.integers(0, items, 12, np.int32), np.zeros((items, items))
    for user in range(12):
        events = training[user : user + 1].events()
        for k in range(1, 6):
            np.add.at(counts, (events[:-k], events[k:]), 1 / k)
            np.add.at(counts, (events[k:], events[:-k]), 0.5 / k)
    counts /= np.maximum(counts.sum(1, keepdims=True), 1e-9)
    popular, counted = (
        metrics.ranks_in(*rank(held, metrics.MISS, drop_seen), targets)
        for rank in (
            baselines.popularity(np.bincount(training.item, minlength=items), items),
            baselines.transitions(training, items, held),
        )
    )
    for case, target in enumerate(targets):
        history = held[case : case + 1].events()
        seen = history if drop_seen else []
        assert popular[case] == rank_among(np.bincount(training.item, minlength=items), target, seen)
        scores = sum((counts[item] / 2**age for age, item in enumerate(history[::-1][:5])), np.zeros(items))
        if scores[target] == 0:
            assert counted[case] == metrics.MISS
        else:  # rounding decides near ties
            assert (scores[target] + 1e-6 < np.delete(scores, seen)).sum() < counted[case] or counted[
                case
            ] == metrics.MISS
            assert counted[case] <= rank_among(scores, target, seen, slack=1e-6)


def test_reported_metrics_are_those_of_scoring_every_item(trained):
    run = Run(trained)
    network, (histories, targets) = load_network(run, Communicator())[0], cases(run.data, run.split.test[:12])
    found = metrics.model_ranks(TopK(network), histories, targets, drop_seen=True)
    for case, target in enumerate(targets):
        history = histories[case : case + 1].events()
        assert found[case] == rank_among(
            reference.Dense(network).probabilities(history.tolist()), target, history
        )


def test_head_and_tail_make_up_the_whole_and_coverage_counts_listed_items(trained, tmp_path):
    run = Run(shutil.copytree(trained, tmp_path / "run"))
    report, (histories, targets) = distgrow.evaluate(run.path), cases(run.data, run.split.test)
    order = np.argsort(-np.bincount(run.split.training(run.data).events()), kind="stable")
    for figures in (report, report["network"], *report["baselines"].values()):
        parts = figures["head"], figures["tail"]
        assert parts[0]["events"] == np.isin(targets, order[:60]).sum()
        assert sum(part["events"] * part["mrr@20"] for part in parts) == pytest.approx(
            figures["mrr@20"] * report["events"]
        )
    lists = [order[~np.isin(order, histories[n : n + 1].events())][:10] for n in range(len(targets))]
    assert report["baselines"]["popularity"]["coverage@10"] == len(np.unique(lists)) / 300
    assert report["baselines"]["popularity"]["tail"]["hr@10"] == 0


@pytest.mark.parametrize("kind", ["timestamp[s]", "date32", "int32"])
def test_the_time_split_is_also_judged_against_what_was_popular_lately(tmp_path, kind):
    """Items 0 to 29 are read for 90 days, and from then on items 30 to 33."""
    rng, day = np.random.default_rng(0), np.arange(110, dtype=np.int32).repeat(20)
    item = np.where(day < 90, rng.integers(0, 30, len(day)), rng.integers(30, 34, len(day)))
    time = pa.array(day) if kind == "int32" else pa.array(day).cast("date32").cast(kind)
    log = pa.table({"user": rng.integers(0, 200, len(day)), "item": item, "time": time})
    distgrow.train(
        log, tmp_path / "run", {"data.split": "time", "data.keep_seen": True, "train.max_steps": 2}
    )
    simple = distgrow.evaluate(tmp_path / "run")["baselines"]
    assert simple["recent popularity"]["hr@5"] == 1 > simple["popularity"]["hr@5"]
