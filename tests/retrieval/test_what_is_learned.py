"""Whole runs on generated logs, each of which rewards one thing that a log can have."""

import numpy as np
import pandas as pd
import pytest

import distgrow
from distgrow.data.schema import type_code

START = 1_700_000_000
DAY = 86_400
DAYS = 100
BRIEF = {"model.dim": 16, "model.history": 8, "train.max_steps": 20, "train.device": "cpu"}


def listed(model, k=1, **request):
    """Each user's items."""
    lists = model.recommend(k=k, **request).to_pandas()
    return lists.groupby("user_id").item_id.agg(list).to_dict()


def history(user, items, types=None, days=None):
    """By default a minute apart, on the day after the log."""
    seconds = DAYS * DAY + 60 * np.arange(len(items)) if days is None else DAY * np.array(days)
    frame = pd.DataFrame({"user": user, "item": items, "time": START + seconds})
    return frame if types is None else frame.assign(event_type=types)


# Views and purchases.


@pytest.fixture(scope="module")
def browsing(tmp_path_factory):
    """Each user meets five items, and then buys the one that they put in the cart."""
    rng = np.random.default_rng(0)
    users = 1500
    items = rng.integers(0, 600, (users, 6))
    types = np.full((users, 6), "view")
    chosen = rng.integers(0, 5, users)
    types[np.arange(users), chosen] = "cart"
    types[:, 5] = "buy"
    items[:, 5] = items[np.arange(users), chosen]
    time = START + rng.integers(0, DAYS * DAY, (users, 1)) + 60 * np.arange(6)
    columns = {"user": np.arange(users).repeat(6), "item": items, "time": time, "event_type": types}
    log = pd.DataFrame({name: column.ravel() for name, column in columns.items()})
    return distgrow.train(log, tmp_path_factory.mktemp("browsing"), BRIEF, target_types="buy")


CART_SECOND = ["view", "cart", "view", "view", "view"]


def test_the_types_of_earlier_events_tell_which_item_is_bought(browsing):
    assert distgrow.evaluate(browsing.run.path)["ndcg@10"] > 0.9
    assert listed(browsing, history=history(1, [10, 11, 12, 13, 14], CART_SECOND)) == {1: [11]}


def test_an_unknown_item_is_listed_to_the_user_who_brought_it_and_to_no_other(browsing):
    brings_it = history(1, [10, 9000, 12, 13, 14], CART_SECOND)
    other = history(2, [10, 11, 12, 13, 14], CART_SECOND)
    lists = listed(browsing, k=1000, history=pd.concat([brings_it, other]))
    assert lists[1][0] == 9000
    assert 9000 not in lists[2]


def test_unknown_items_obey_the_filters(browsing):
    events = history(1, [9001, 9000, 12, 13, 14], CART_SECOND)
    assert 9000 not in listed(browsing, k=1000, history=events, exclude=[9000])[1]
    assert 9000 not in listed(browsing, k=1000, history=events, keep_seen=False)[1]
    assert listed(browsing, k=5, history=events, items=[9001, 9002]) == {1: [9001]}
    assert listed(browsing, k=5, history=events, items=[77]) == {1: [77]}


def test_a_history_of_unknown_items_alone_gets_them_and_then_others(browsing):
    lists = browsing.recommend(k=10, history=history(1, [9004, 9000, 9001, 9002, 9003], CART_SECOND))
    assert lists["item_id"][0].as_py() == 9000
    assert len(lists) == 10
    assert not any(lists["popular"].to_pylist())


@pytest.mark.parametrize("lacking", [["time"], ["event_type"], ["time", "event_type"]])
def test_a_history_without_times_or_types_gets_a_list_that_follows_from_it(browsing, lacking):
    events = history(1, [10, 11, 12, 13, 14], CART_SECOND).drop(columns=lacking)
    lists = browsing.recommend(k=10, history=events)
    assert np.isfinite(lists["score"].to_numpy()).all()
    assert 11 in lists["item_id"].to_pylist()


def test_the_other_ids_of_a_file_do_not_change_how_a_basket_is_read(browsing):
    basket = history(1, [9, 10, 100, 900, 1000], ["view"] * 5, days=[DAYS] * 5)
    with_text_id = pd.concat([basket, history(2, ["gift"], ["view"])]).astype({"item": str})
    alone = browsing.recommend(history=basket).to_pandas()
    together = browsing.recommend(history=with_text_id).to_pandas()[: len(alone)]
    pd.testing.assert_frame_equal(together, alone, atol=1e-4)


def test_a_stored_history_that_is_given_again_gets_the_stored_users_list(browsing):
    data = browsing.run.data
    events = slice(data.offsets[3], data.offsets[4])
    names = {type_code(name): name for name in data.notes["types"]}
    given = history(
        3, data.item_ids.take(data.item[events]).to_numpy(), [names[code] for code in data.type[events]]
    )
    given["time"] = data.ticks[events]
    assert browsing.recommend(history=given) == browsing.recommend([3])


# Trends.


def test_a_trend_beats_an_old_hit(tmp_path):
    """A hit takes half of all events. The first lasts for most of the log, and then others follow it."""
    rng = np.random.default_rng(0)
    day = rng.uniform(0, DAYS, 6000)
    hit = 1000 + np.searchsorted([65, 75, 97], day)
    item = np.where(rng.random(len(day)) < 0.5, hit, rng.integers(0, 200, len(day)))
    log = pd.DataFrame({"user": rng.integers(0, 2000, len(day)), "item": item, "time": START + day * DAY})
    model = distgrow.train(log, tmp_path, BRIEF | {"data.keep_seen": False})
    newcomers = pd.concat([history(user, [user]) for user in range(20)])
    lists = listed(model, history=newcomers, items=[1000, 1003])
    assert (log.item == 1000).sum() > 10 * (log.item == 1003).sum()
    assert set(map(tuple, lists.values())) == {(1003,)}


# Repeat cycles.


def test_the_item_that_is_due_comes_before_those_that_were_bought_since(tmp_path):
    """Each user buys three items in turn, so the next is neither the latest nor the most frequent."""
    rng = np.random.default_rng(0)
    users = 300
    item = np.tile(rng.permutation(3 * users).reshape(users, 3), 4)
    day = rng.uniform(0, 20, (users, 1)) + 7 * np.arange(12)
    log = pd.DataFrame(
        {"user": np.arange(users).repeat(12), "item": item.ravel(), "time": START + day.ravel() * DAY}
    )
    model = distgrow.train(log, tmp_path, BRIEF)
    events = history(1, [5002, 5000, 5001] * 3 + [5002], days=30 + 7 * np.arange(10))
    assert listed(model, history=events) == {1: [5000]}


# The item table.


def test_an_item_without_events_is_listed_to_those_who_buy_its_category(tmp_path):
    """Items are launched all the time, and sell at once. Each user keeps to a category."""
    rng = np.random.default_rng(0)
    categories = 10
    user = rng.integers(0, 1000, 6000)
    day = rng.uniform(0, DAYS, len(user))
    generation = (day // 5).astype(int) + rng.integers(0, 3, len(user))
    log = pd.DataFrame(
        {"user": user, "item": categories * generation + user % categories, "time": START + day * DAY}
    )
    item = np.arange(log.item.max() + 1 + categories)
    table = pd.DataFrame({"item": item, "category": [f"kind{number % categories}" for number in item]})
    model = distgrow.train(log, tmp_path, BRIEF | {"data.keep_seen": False}, item_table=table)

    new_items = item[-categories:]
    lists = listed(model, k=10, users=np.unique(user)[:200])
    gets_own = [new_items[user % categories] in items for user, items in lists.items()]
    others = [
        len(set(new_items) & set(items) - {new_items[user % categories]}) for user, items in lists.items()
    ]
    assert np.mean(gets_own) > 0.8
    assert np.mean(others) < 0.5
