"""Duplicates, a bot or a wrong clock decide no default, window or figure."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow import UserError
from distgrow.config import Settings
from distgrow.data import recent
from distgrow.data.arrays import containing
from distgrow.data.split import make_split
from distgrow.data.synthetic import shop_log
from distgrow.retrieval.task import EventDataModule
from tests.data.logs import read, sequences

LOG = shop_log(200, 150, 10).to_pandas().drop_duplicates(["user_id", "item_id"], ignore_index=True)
END = int(LOG.timestamp.max())
BOT = 10**6


def rows(user, items, times):
    return pd.DataFrame({"user_id": user, "item_id": items, "timestamp": times})


def dated(log):
    return log.assign(timestamp=log.timestamp.astype("datetime64[s]"))


def held_out(log, kind):
    """The user, item and time of each validation and test event, but for the bot's."""
    data = read(log)
    split = make_split(data, Settings().updated({"data.split": kind}))
    indices = np.concatenate([split.valid, split.test])
    users = data.user_ids.take(containing(data.offsets, indices)).to_pylist()
    events = zip(users, data.item[indices], data.time.take(indices).to_pylist(), strict=True)
    return [event for event in events if event[0] != BOT]


def trending(log):
    data = read(log)
    return data.item_ids.take(np.argsort(-recent.popularity(data), kind="stable")[:10]).to_pylist()


@given(
    st.lists(st.tuples(*[st.integers(0, 2)] * 3, st.sampled_from(["view", "buy"])), min_size=1, max_size=40)
)
def test_rows_equal_in_user_item_time_and_type_count_once(events):
    log = pd.DataFrame(events, columns=["user", "item", "time", "event_type"])
    once = log.drop_duplicates().sort_values("time", kind="stable")
    assert sequences(log) == once.groupby("user")["item"].agg(list).to_dict()
    summary = read(log).summary()
    assert (summary["events"], summary["duplicates"]) == (len(log), len(log) - len(once))
    assert len(read(log.drop(columns="time")).item) == len(log)


def test_a_duplicate_that_a_filter_keeps_outlives_one_that_it_drops():
    log = pd.DataFrame({"user": 1, "item": [7, 7, 7], "time": 1, "rating": [1, 5, 4]})
    assert sequences(log, min_rating=4) == {1: [7]}


def test_a_log_of_noise_written_twice_teaches_nothing(tmp_path):
    noise = rows(np.arange(400).repeat(8), np.random.default_rng(0).integers(300, size=3200), range(3200))
    distgrow.train(pd.concat([noise, noise]), tmp_path, {"train.max_steps": 30})
    report = distgrow.evaluate(tmp_path)
    assert not report["keep_seen"] and report["hr@10"] < 0.12


@pytest.mark.parametrize("events", [150, 300_000])
def test_a_bot_decides_no_default_and_no_popular_item(events):
    dirty = pd.concat([LOG, rows(BOT, 149, END - events // 2 + np.arange(events))])
    clean, found = (EventDataModule(read(log)).resolve_settings({}, None) for log in (LOG, dirty))
    assert found.data == clean.data and found.model == clean.model and not found.data.keep_seen
    assert found.train.batch == clean.train.batch
    assert found.train.epochs == pytest.approx(clean.train.epochs, 0.15)
    assert 149 not in trending(dated(dirty))[:3] + trending(dirty)[:3]


def test_a_bot_is_a_small_part_of_what_is_learned_and_held_out():
    dirty = pd.concat([LOG, rows(BOT, 149, END - 5000 + np.arange(5000))])
    assert held_out(dirty, "default") == held_out(LOG, "default")
    data = read(dirty)
    for kind in ("default", "time", "leave-one-out"):
        split = make_split(data, Settings().updated({"data.split": kind}))
        assert split.training(data).lengths[-1] < 30 and (split.test >= data.offsets[-2]).mean() < 0.15


@pytest.mark.parametrize(
    "form", [dated, lambda log: log, lambda log: log.assign(timestamp=log.timestamp * 1000)]
)
@pytest.mark.parametrize(
    "strays",
    [
        rows(999, [3], 4_070_908_800),
        rows([4, 9, 999], 3, 4_070_908_800),
        rows(4, [3, 5, 3], END + 200 * 86_400 + np.arange(3)),
        rows(999, [3] * 20, np.arange(20)),
    ],
    ids=["a stranger in 2099", "several in 2099", "months ahead", "in 1970"],
)
def test_stray_times_move_no_window_and_no_split(form, strays):
    clean = form(LOG)
    dirty = form(pd.concat([LOG, strays]))
    assert trending(dirty) == trending(clean) and len(read(dirty).item) == len(dirty)
    for kind in ("default", "time"):
        assert held_out(dirty, kind) == held_out(clean, kind)


def test_one_user_a_little_ahead_does_not_move_the_week():
    ahead = rows(999, 3, END + 86_400 * np.arange(1, 20))
    assert len(set(trending(dated(pd.concat([LOG, ahead])))) & set(trending(dated(LOG)))) >= 7


@pytest.mark.parametrize("columns", [["user_id", "item_id", "timestamp"], ["user_id", "item_id"]], ids=len)
def test_held_out_events_that_an_earlier_file_has_are_refused(columns):
    from_end = LOG.groupby("user_id").cumcount(ascending=False)
    whole = LOG[columns]
    train = whole[from_end > 1]
    valid = whole[from_end == 1]
    test = whole[from_end == 0]

    def split(log, valid, test):
        return make_split(read(log, valid=valid, test=test), Settings().updated({"data.split": "given"}))

    assert len(split(train, valid, test).test) == 200
    for files in ((whole, valid, test), (pd.concat([train, valid]), valid, test), (train, test, test)):
        with pytest.raises(UserError, match="Held-out events are in the training"):
            split(*files)


def test_histories_in_a_column_that_is_not_read_are_refused():
    held = rows([900, 901], 3, END).assign(history="1 2")
    with pytest.raises(UserError, match="'history' is not read"):
        EventDataModule(read(LOG, valid=held[:1], test=held[1:])).resolve_settings({}, None)
