"""`--from` reads new events as its parent read the old ones, and checks that the two logs fit."""

import pandas as pd
import pytest

import distgrow
from distgrow import UserError
from distgrow.data import prepared
from distgrow.data.preparing import Executor, ReadRequest
from distgrow.data.synthetic import shop_log
from distgrow.data.updating import updated
from tests.data.logs import by_user, read

NOW = 1_700_000_000
OLD = pd.DataFrame({"user": [1, 1, 2], "item": [7, 8, 7], "ts": [NOW, NOW + 1, NOW + 2]})
NEW = pd.DataFrame({"user": [1, 2], "item": [9, 8], "ts": NOW + 86_400})
BOTH = {1: [7, 8, 9], 2: [7, 8]}
BRIEF = {"train.max_steps": 3, "model.memory": False}


def update(old, log, **options):
    return updated(old, ReadRequest(log, **options), Executor())


def dated(log, zone=None):
    times = pd.to_datetime(log.ts, unit="s")
    return log.assign(ts=times.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else times)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (OLD, NEW.assign(ts=NEW.ts * 1000), "the run are in seconds, .* the new log are in milliseconds"),
        (OLD.assign(ts=OLD.ts * 1000), NEW, "the run are in milliseconds, .* the new log are in seconds"),
        (OLD.assign(ts=20231114), NEW, "different units"),
        (dated(OLD), NEW, "different units"),
        (OLD, NEW.assign(item=["009", "008"]), "'008' for '8'.* leading zeros"),
        (OLD.assign(user=["01", "01", "02"]), NEW, "'1' for '01'"),
        (OLD.assign(item=["ab", "cd", "ab"]), NEW.assign(item=["AB", "CD"]), "letter case"),
        (OLD, NEW.assign(item=["a9", "b8"]), "none is in both"),
    ],
)
def test_logs_that_do_not_fit_are_refused_with_the_cause(old, new, message):
    with pytest.raises(UserError, match=message):
        update(read(old), new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (dated(OLD, "UTC"), dated(NEW, "Europe/Berlin")),
        (dated(OLD), dated(NEW, "Europe/Berlin")),
        (dated(OLD), NEW.assign(ts=dated(NEW).ts.dt.date)),
        (dated(OLD, "Europe/Berlin"), NEW.assign(ts="2023-11-16")),
        (OLD, NEW.assign(ts=NEW.ts + 0.5)),
        (OLD, NEW.astype(str)),
    ],
)
def test_logs_that_only_differ_in_form_are_joined(old, new):
    assert by_user(update(read(old), new)) == BOTH


def test_one_event_in_two_zones_counts_once():
    assert update(read(dated(OLD, "UTC")), dated(pd.concat([OLD, NEW]), "Asia/Tokyo")).new.sum() == len(NEW)


def test_ids_that_turn_to_text_are_announced(caplog):
    data = update(read(OLD), NEW.assign(user=["1", "guest"]))
    assert data.user_ids.to_pylist() == ["1", "2", "guest"]
    assert "user ids were integers, but 'guest' is none" in caplog.text


def test_columns_and_filters_are_inherited_down_the_generations(tmp_path):
    def shop(log):
        views = log.assign(item=99, kind="view", stars=5)
        disliked = log.assign(item=98, kind="buy", stars=1)
        whole = pd.concat([log.assign(kind="buy", stars=5), views, disliked])
        return whole.rename(columns={"item": "style"}).assign(item_id=0)

    options = {"item_column": "style", "event_column": "kind", "event_types": "buy,gift", "min_rating": 4}
    first = shop(OLD).replace({"kind": {"buy": "gift"}})[:1]
    read(pd.concat([first, shop(OLD)[1:]]), **options).save(tmp_path / "data")
    second = update(prepared.load(tmp_path / "data"), shop(NEW[:1]))
    assert by_user(update(second, shop(NEW[1:]))) == BOTH
    unfiltered = update(second, shop(NEW[1:]), event_types=[], min_rating=float("-inf"))
    assert by_user(unfiltered)[2] == [7, 8, 99, 98]
    with pytest.raises(UserError, match="item column is 'style'"):
        update(second, shop(NEW).drop(columns="style"))
    with pytest.raises(UserError, match="no event column"):
        update(second, shop(NEW).drop(columns="kind"))
    distgrow.prepare(NEW, tmp_path / "unfiltered")
    with pytest.raises(UserError, match="was not prepared with"):
        update(second, tmp_path / "unfiltered")


def test_positions_the_separator_and_the_order_of_dates_are_inherited(tmp_path):
    (tmp_path / "old").write_text("1^x^7^31/01/2024\n")
    (tmp_path / "new").write_text("1^x^9^02/03/2024\n1^x^8^03/02/2024\n")
    old = read(tmp_path / "old", separator="^", user_column=1, item_column=3, time_column=4)
    assert by_user(update(old, tmp_path / "new")) == {1: [7, 8, 9]}
    assert by_user(update(old, dated(NEW.assign(ts=1_800_000_000))))[1] == [7, 9]


def test_minimum_counts_and_repeats_are_those_of_the_joined_log(tmp_path):
    read(OLD, min_item_events=2, drop_repeats=True).save(tmp_path / "data")
    old = prepared.load(tmp_path / "data")
    assert by_user(old) == {1: [7], 2: [7]}
    today = pd.DataFrame({"user": [1, 2, 3, 3], "item": [7, 8, 7, 9], "ts": NOW + 9})
    second = update(old, today)
    assert by_user(second) == {1: [7, 8], 2: [7, 8], 3: [7]}
    assert by_user(update(second, NEW[:1])) == {1: [7, 8, 9], 2: [7, 8], 3: [7, 9]}


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """A run without each user's last event, and those events."""
    log = shop_log(300, 100).to_pandas()
    is_last = log.groupby("user_id").cumcount(ascending=False) == 0
    parent = tmp_path_factory.mktemp("parent") / "run"
    distgrow.train(log[~is_last], parent, BRIEF)
    return parent, log[~is_last], log[is_last]


def test_one_new_event_for_each_user_trains_and_only_new_events_are_held_out(days, tmp_path):
    parent, _, today = days
    run = distgrow.train(today, tmp_path, BRIEF, from_run=parent).run
    assert run.data.new[run.split.valid].all() and run.data.new[run.split.test].all()
    assert not set(run.split.valid) & set(run.split.test) and distgrow.evaluate(tmp_path)["events"] > 3


def test_another_parent_is_refused_and_a_moved_one_is_not(days, tmp_path):
    parent, before, today = days
    distgrow.train(today, tmp_path / "child", BRIEF, from_run=parent)
    distgrow.train(before, tmp_path / "other", BRIEF | {"train.max_steps": 4})
    with pytest.raises(UserError, match="went on from another model"):
        distgrow.train(today, tmp_path / "child", BRIEF, from_run=tmp_path / "other")
    (tmp_path / "link").symlink_to(parent)
    assert distgrow.train(today, tmp_path / "child", BRIEF, from_run=tmp_path / "link").step == 3
    with pytest.raises(UserError, match="must be a new folder"):
        distgrow.train(today, tmp_path / "link", BRIEF, from_run=parent)
