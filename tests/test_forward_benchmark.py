"""The forward-in-time benchmark, on small logs of its own."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from benchmarks import timing
from benchmarks.forward import ease, report, rules, tifu_knn
from benchmarks.forward.__main__ import main
from benchmarks.forward.catalog import Catalog
from benchmarks.forward.command_line import measure_distgrow, train_flags
from benchmarks.forward.grids import GRIDS
from benchmarks.forward.item_features import item_features
from benchmarks.forward.models import PEERS
from benchmarks.forward.questions import Questions
from benchmarks.forward.tasks import TASKS, Task

DAY = 86_400
SHOP = Task("events.parquet", cut="1970-01-11", span="5D", trend_window="5D", repeats=True)  # cut on day 10
# User 1 has a basket after the cut, user 2 is new after it, and user 3 comes back only after the span.
EVENTS = [
    *[(1, 10, 2), (1, 10, 7), (1, 11, 10), (1, 12, 12), (1, 13, 12), (1, 10, 14)],
    *[(2, 14, 11), (2, 11, 15)],
    *[(3, 11, 9), (3, 12, 16)],
]


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """Make the questions of a log of (user, item, day), under some changes to the shop's task."""

    def questions(events=EVENTS, cut="test", columns=None, **changes) -> Questions:
        log = pd.DataFrame(events, columns=["user_id", "item_id", "timestamp"]).assign(**columns or {})
        log["timestamp"] *= DAY
        log.to_parquet(tmp_path / "events.parquet")
        monkeypatch.setitem(TASKS, "grocery", replace(SHOP, **changes))
        return Questions("grocery", cut, tmp_path, tmp_path / "work")

    return questions


def test_a_basket_is_one_question_whose_history_is_strictly_earlier(ask):
    questions = ask()
    assert questions.answers == [{12, 13}, {10}, {11}]
    assert list(map(sorted, rules.own_items(questions))) == [[10, 10, 11], [10, 10, 11, 12, 13], [14]]
    assert questions.past["item_id"].tolist() == [10, 10, 11, 11]


def test_ordered_ties_are_a_question_each(ask):
    assert ask(ties_in_order=True).answers == [{12}, {13}, {10}, {11}]


def test_other_event_types_are_history_but_no_answers(ask):
    types = ["buy" if item == 13 else "view" for _, item, _ in EVENTS]
    questions = ask(columns={"event_type": types}, target_type="buy")
    assert questions.answers == [{13}]
    assert rules.own_items(questions) == [[10, 10, 11]]


def test_validation_sees_nothing_after_the_test_cut(ask):
    questions = ask(cut="validation")
    assert questions.answers == [{10}, {11}]
    assert len(questions.past) == 1
    for task in TASKS.values():
        assert task.period("validation")[1] == task.period("test")[0]


def test_ndcg_counts_an_item_once_against_the_whole_basket(ask):
    second = 1 / np.log2(3)
    assert ask().ndcg([[12, 12], [99, 10], []]) == pytest.approx([1 / (1 + second), second, 0])


def test_the_rules_rank_by_trend_by_frequency_and_by_recency(ask):
    questions = ask()
    assert rules.trending(questions)[0] == [11, 10]
    assert rules.own_frequent(questions)[0] == [10, 11]
    assert rules.own_latest(questions)[2] == [14, 11, 10]


def test_without_repeats_trending_leaves_out_seen_items(ask):
    assert rules.trending(ask(repeats=False)) == [[], [], [11, 10]]


def test_ease_equals_a_ridge_regression_of_each_item_on_the_others():
    interactions = np.random.default_rng(0).integers(0, 2, (30, 5)).astype(np.float32)
    others = interactions[:, 1:]
    ridge = np.linalg.solve(others.T @ others + 3 * np.eye(4), others.T @ interactions[:, 0])
    weights = ease.item_weights(sparse.csr_matrix(interactions), l2=3)
    assert weights[:, 0] == pytest.approx([0, *ridge], abs=1e-5)


def test_tifu_knn_decays_visits_within_groups_and_then_groups():
    events = pd.DataFrame({"user_id": 1, "timestamp": [1, 2, 3, 4, 4]})
    settings = {"groups": 2, "visit_decay": 0.9, "group_decay": 0.5}
    weights = tifu_knn.event_weights(events, "user_id", SHOP, settings)
    assert (4 * weights).tolist() == pytest.approx([0.45, 0.5, 0.9, 1, 1])


def test_a_user_is_not_their_own_neighbour():
    users = sparse.csr_matrix([[1.0, 0], [0, 1], [2, 0]])
    settings = {"neighbours": 1, "distance": "euclidean"}
    assert tifu_knn.nearest(users[[0, 0]], users, np.array([0, -1]), settings).tolist() == [[2], [0]]


def test_a_question_with_only_new_items_gets_the_trending_list(ask):
    questions = ask()
    catalog = Catalog(questions, np.array([10, 11, *range(20, 30)]))
    scores = torch.arange(12.0, 0, -1).repeat(3, 1)
    settings = {"keep_seen": [False, True], "candidates": None}
    (_, kept), (_, dropped) = catalog.lists(scores.__getitem__, settings)
    assert kept[0] == [11, 10, *range(20, 28)]
    assert dropped[0] == list(range(20, 30))
    assert dropped[2] == [11, 10]


def test_features_are_the_values_and_words_that_items_share(ask, tmp_path):
    table = {"item_id": [1, 2, 3], "tags": [[7, 8], [7], [7]], "title": ["Red hat", "red cap", "RED"]}
    pd.DataFrame(table).to_parquet(tmp_path / "items.parquet")
    questions = ask(item_table="items.parquet", category_columns=("tags",), text_columns=("title",))
    assert set(item_features(questions, pd.Series([1, 2, 3]), "words")["value"]) == {"7", "red"}


def test_distgrow_gets_the_flags_that_describe_the_log(ask, tmp_path):
    pd.DataFrame({"item_id": [10], "brand": ["a"]}).to_parquet(tmp_path / "items.parquet")
    questions = ask(item_table="items.parquet", target_type="a click", ties_in_order=True)
    option, table, *rest = train_flags(questions, tmp_path, ids_only=True)
    assert [option, *rest] == ["--item-table", "--target-types", "a click", "--ties", "order"]
    assert pd.read_parquet(table).columns.tolist() == ["item_id"]


@pytest.mark.parametrize("user_type", [int, str])
def test_distgrow_is_asked_each_question_as_a_new_user(ask, monkeypatch, user_type):
    def oldest_item(*arguments):
        if "recommend" in arguments:
            histories = pd.read_parquet(arguments[arguments.index("--history") + 1])
            assert not histories["user_id"].isin(questions.past["user_id"]).any()
            histories.drop_duplicates("user_id").assign(rank=1).to_parquet(arguments[-1])
        return {"seconds": 1.0, "output": json.dumps({"ndcg@10": 0.5})}

    questions = ask([(user_type(user), item, day) for user, item, day in EVENTS])
    monkeypatch.setattr(timing, "command", oldest_item)
    result = measure_distgrow("distgrow", questions)
    assert result["per_question"] == [0, 1, 0]
    assert result["evaluate_ndcg"] == 0.5


def test_the_lead_is_paired_and_over_the_best_rival():
    scores = {"distgrow": [1, 0.5], "ease": [0.75, 0.25], "hstu": [0, 0]}
    results = {f"toys/{name}": {"ndcg": np.mean(each), "per_question": each} for name, each in scores.items()}
    assert report.lead_over_best(results, "toys", PEERS) == "+0.2500 ± 0.0000 (ease)"


def test_each_peer_has_a_grid_for_each_task():
    assert all(GRIDS[peer][task] for peer in PEERS for task in TASKS)


def test_the_command_searches_scores_and_keeps_its_results(ask, monkeypatch, capsys):
    random = np.random.default_rng(0)
    users = random.integers(0, 40, 1200)
    items = users % 8 * 5 + random.integers(0, 5, len(users))  # eight tastes of five items each
    questions = ask(np.column_stack([users, items, random.integers(0, 16, len(users))]))
    for peer in ("ease", "tifu-knn"):
        monkeypatch.setitem(GRIDS[peer], "grocery", GRIDS[peer]["hotels"][:2])
    arguments = [str(questions.data), "--out", str(questions.work), "--tasks", "grocery"]
    arguments += ["--models", "trending", "ease", "tifu-knn"]
    main(arguments)
    printed = capsys.readouterr().out

    results = {path.stem: json.loads(path.read_text()) for path in questions.results.iterdir()}
    for peer in ("ease", "tifu-knn"):
        assert results[peer]["ndcg"] > 2 * results["trending"]["ndcg"]
        assert len(results[peer]["per_question"]) == len(questions)
        assert len(results[peer]["tried"]) == 1
    assert "| sasrec | not run |" in printed

    monkeypatch.setattr("benchmarks.forward.__main__.measure", None)
    main(arguments)
    assert capsys.readouterr().out == printed
