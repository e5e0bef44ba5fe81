import numpy as np
import pyarrow as pa
import pytest
import torch

from distgrow.data.ids import UNTYPED
from distgrow.errors import UserError
from distgrow.rerank import metrics
from distgrow.rerank.lists import Lists
from distgrow.rerank.vocabulary import Vocabulary
from tests.rerank import small

GOOD = {"list": [7, 7, 3, 3], "position": [1, 2, 1, 2], "item": list("abac"), "feedback": [1, 0, 0, 1]}


def lists(history=None, positive=None, **changes):
    columns = {name: column for name, column in (GOOD | changes).items() if column is not None}
    return Lists.of(pa.table(columns), history, positive)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"position": [1, 2, 4, 4]}, "List 3 has two items at the same position"),
        ({"item": list("aabc")}, "List 7 has the same item twice"),
        ({"item": ["a", None, "b", "c"]}, "List 7 has a row with no item"),
        ({"list": [7, 7, None, 3]}, "Row 3 of the lists has no list id"),
        ({"position": [1, 2, None, None]}, "List 3 has no item with a position"),
        ({"position": ["1", "2", "1", "top"]}, "position column must hold numbers"),
        ({"position": None}, "no position column"),
        ({"item": None}, "no item column"),
        ({"feedback": None}, "no feedback column"),
        ({"feedback": [0, 0, 0, 0]}, "No shown item has positive feedback"),
        ({"feedback": [5, 1, 2, 4]}, "rerank.positive"),
        ({"feedback": [1, None, 0, 1]}, "List 7 has a shown item with blank feedback"),
        ({"score": [1, 2, 3, np.inf]}, "List 3 has a blank or infinite score"),
        ({"user": [1, 2, 3, 3]}, "List 7 has more than one user"),
        ({"list": [1] * 4, "position": range(4), "item": range(4)}, "at least two lists"),
        ({name: [] for name in GOOD}, "no lists"),
    ],
)
def test_a_mistake_gets_one_clear_message(changes, message):
    with pytest.raises(UserError, match=message):
        lists(**changes).split("random", 0)


def test_rows_in_any_order_and_as_text_give_the_starting_order():
    text = {
        "list": "b a b a b b",
        "position": "10 1 _ 0 9 _",
        "item": "1 2 9 4 5 3",
        "feedback": "True 0 1 1.0 false _",
    }
    columns = {}
    for name, cells in text.items():
        values = ["" if cell == "_" else cell for cell in cells.split()]
        columns[name] = pa.array(values).cast(UNTYPED)
    found = Lists.of(pa.table(columns))
    assert found.table(found.shown_rows).to_pydict() == {
        "list_id": list("bbaa"),
        "position": [1, 2, 1, 2],
        "item": [5, 1, 4, 2],
    }
    assert found.item.ids.take(found.item.code).to_pylist() == [5, 1, 3, 9, 4, 2]
    assert found.labels.tolist() == [False, True, False, False, True, False]


def test_graded_feedback_is_positive_from_a_threshold():
    assert lists(feedback=[5, 1, 3, 4], positive=4).labels.tolist() == [True, False, False, True]


def test_the_last_lists_are_those_of_the_latest_time_or_else_the_files_last():
    assert lists().split("last", 0)[1].id.to_pylist() == [3]
    assert lists(time=[9, 9, 8, 8]).split("last", 0)[1].id.to_pylist() == [7]


def test_a_random_split_follows_the_seed_and_shares_no_list():
    whole = small.lists(small.rows([(2, 2)] * 40))

    def split_ids(seed):
        return [part.id.to_pylist() for part in whole.split("random", seed)]

    training, held_out = split_ids(0)
    assert sorted(training + held_out) == list(range(40))
    assert split_ids(0) == [training, held_out]
    assert split_ids(1) != [training, held_out]


def earlier(found, most, candidates):
    """Each list's history as a string of its items, newest first. `candidates` are such strings too."""
    names = found.earlier.ids.to_pylist()
    numbers = np.array([list(map(names.index, items)) for items in candidates])
    histories = found.earlier.latest(most, numbers)
    return ["".join(names[item] for item in history[history >= 0]) for history in histories]


def test_a_history_without_times_loses_the_lists_own_items_however_many():
    found = lists(small.log(user=[1] * 12, item=list("wxyaaaaaabbc")), user=[1, 1, 2, 2])
    assert earlier(found, 3, ["ab", "ac"]) == ["cyx", ""]


def test_a_history_with_times_ends_strictly_before_its_list():
    log = small.log(user=[0, 1, 1, 1, 1], item=list("cxabc"), time=[1, 1, 2, 5, 6])
    assert earlier(lists(log, user=[1] * 4, time=[5.0, 5, 1, 1]), 3, ["ac", "ab"]) == ["", "ax"]
    with pytest.raises(UserError, match="Cannot compare"):
        lists(log, user=[1] * 4, time=["2024-01-01"] * 4)
    with pytest.raises(UserError, match="no user column"):
        lists(log)


def test_a_stored_vocabulary_gives_each_role_its_own_rows_and_its_own_unknown():
    vocabulary = Vocabulary.stored(Vocabulary.of(lists(user=[5, 5, None, None])).table())
    assert vocabulary.rows("item", pa.array(["c", "z", "a"])).tolist() == [5, 0, 3, 0]
    assert vocabulary.rows("user", pa.array(["5", "a"])).tolist() == [6, 1, 1]
    assert vocabulary.rows("query", pa.array([5])).tolist() == [2, 2]
    assert vocabulary.tree(2).row.tolist() == list(range(7))
    start = vocabulary.starting_vectors(pa.array(["b", "z"]), torch.tensor([[3.0], [1.0]]))
    assert start[:, 0].tolist() == [0, 0, 0, 0, 1, 0, 0]


def test_metrics_equal_their_definitions_and_leave_out_lists_with_no_positive():
    found = small.lists()
    rng = np.random.default_rng(0)
    orders = []
    ndcg = []
    average_precision = []
    for start, size, shown in zip(found.start, found.size, found.shown, strict=True):
        order = start + rng.permutation(size)[:shown]
        orders.append(order)
        positives = found.labels[start : start + size].sum()
        if not positives:
            continue
        hits = np.flatnonzero(found.labels[order])
        dcg = np.sum(1 / np.log2(hits[hits < 3] + 2))
        ideal_dcg = np.sum(1 / np.log2(np.arange(min(3, positives)) + 2))
        ndcg.append(dcg / ideal_dcg)
        precisions = np.arange(1, len(hits) + 1) / (hits + 1)
        average_precision.append(precisions.sum() / positives)

    gains = metrics.gains(found, np.concatenate(orders))
    assert 0 < len(ndcg) < len(found)
    assert gains["ndcg@3"] == pytest.approx(ndcg)
    assert gains["map"] == pytest.approx(average_precision)


def test_copies_of_a_users_lists_do_not_narrow_an_interval():
    values = np.random.default_rng(0).random(50)
    once = metrics.estimate(values, np.arange(50))
    assert once["high"] - once["mean"] == pytest.approx(1.96 * values.std(ddof=1) / 50**0.5)
    assert metrics.estimate(np.tile(values, 4), np.tile(np.arange(50), 4)) == pytest.approx(once)
