"""The lists of a loaded recommender."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distgrow
from distgrow.data.synthetic import shop_log


@pytest.fixture(scope="module")
def model(trained):
    return distgrow.load(trained)


def pairs(table):
    return set(zip(table["user_id"].to_pylist(), table["item_id"].to_pylist(), strict=True))


def test_everyone_gets_k_ranked_items_that_they_have_not_seen(model, shop):
    table = model.recommend(k=5)
    assert table.column_names == ["user_id", "rank", "item_id", "score"]
    assert table["rank"].to_pylist() == [1, 2, 3, 4, 5] * 1200
    assert (np.diff(table["score"].to_numpy().reshape(-1, 5)) <= 0).all()
    assert not pairs(table) & pairs(pq.read_table(shop))  # held-out events count as seen too
    assert pairs(model.recommend(k=5, keep_seen=True)) & pairs(pq.read_table(shop))


def test_a_users_list_is_the_same_however_it_is_asked_for(model, shop):
    log = pq.read_table(shop).to_pandas()
    stranger = log[log.user_id == 7].assign(user_id="someone new")
    lists = [
        model.recommend().slice(70, 10),
        model.recommend([7]),
        model.recommend(["7"]),
        model.recommend(history=stranger),
    ]
    assert all(each["item_id"] == lists[0]["item_id"] for each in lists)
    assert lists[3]["user_id"][0].as_py() == "someone new"


def test_candidates_are_limited_before_the_list_is_cut(model):
    everything = model.recommend([3], k=1000, keep_seen=True)["item_id"].to_pylist()
    assert sorted(everything) == list(range(300))
    worst = everything[-3:]
    limited = model.recommend([3], items=[*worst, 9999], keep_seen=True)
    assert limited["item_id"].to_pylist() == worst


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"users": []}, "No user ids"),
        ({"items": []}, "No item ids"),
        ({"items": [9999]}, "None of the given items"),
        ({"users": [1], "history": pa.table({"user": [1], "item": [5]})}, "not both"),
        ({"k": 0}, "at least 1"),
    ],
)
def test_a_request_that_cannot_be_meant_is_refused(model, arguments, message):
    with pytest.raises(distgrow.UserError, match=message):
        model.recommend(**arguments)


def test_users_with_no_known_event_get_popular_items_and_a_warning(model, shop, caplog):
    favourite = np.bincount(pq.read_table(shop)["item_id"]).argmax()
    requests = {
        "1 of 1 users have no known event": {"users": [-5]},
        "1 of 1 events are of items that the model does not know": {
            "history": pa.table({"user": [1], "item": ["new"]})
        },
    }
    for warning, request in requests.items():
        table = model.recommend(**request)
        assert len(table) == 10
        assert table["item_id"][0].as_py() == favourite
        assert caplog.text.count(warning) == 1


@pytest.mark.parametrize("repeats", [True, False])
def test_seen_items_are_recommended_only_where_the_log_repeats_them(tmp_path, repeats):
    log = shop_log(300, 100).to_pandas()
    if not repeats:
        log = log.drop_duplicates(["user_id", "item_id"])
    model = distgrow.train(log, tmp_path / "run", {"train.max_steps": 10})
    assert bool(pairs(model.recommend()) & pairs(pa.table(log))) == repeats
    assert distgrow.evaluate(tmp_path / "run")["keep_seen"] == repeats
