import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow.data.histories import Histories
from distgrow.data.split import cases
from distgrow.evaluation import metrics
from distgrow.run.folder import Run
from tests import reference

baselines = pytest.importorskip("distgrow.evaluation.baselines")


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
    ranks, users = np.array([1, 21] * 50), np.arange(100)
    assert metrics.intervals(ranks, users)["hr@10"] == pytest.approx([0.402, 0.598])
    assert metrics.intervals(ranks.repeat(5), users.repeat(5))["hr@10"] == pytest.approx([0.402, 0.598])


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
    popular = baselines.popularity_ranks(training, items, held, targets, drop_seen)
    counted = baselines.transition_ranks(training, items, held, targets, drop_seen)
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
    run, dense = Run(trained), reference.Dense(distgrow.load(trained)._network)
    histories, targets = cases(run.data, run.split.test[:12])
    found = metrics.model_ranks(distgrow.load(trained)._ranker, histories, targets, drop_seen=True)
    for case, target in enumerate(targets):
        history = histories[case : case + 1].events()
        assert found[case] == rank_among(dense.probabilities(history.tolist()), target, history)
