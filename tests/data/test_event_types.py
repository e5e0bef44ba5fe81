"""Event types stay with their events, and the flags about types and ties reach a run's settings."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow import UserError
from distgrow.api.data import run_settings
from distgrow.data import prepared, sources
from distgrow.data.joining import joined
from distgrow.data.preparing import Executor, ReadRequest, precedent_of, prepare
from distgrow.data.schema import NO_TYPE, type_code
from distgrow.data.synthetic import shop_log
from distgrow.data.updating import updated
from tests.data.logs import by_user, read

VIEW, BUY, CART = map(type_code, ("view", "buy", "cart"))
LOG = pd.DataFrame(
    {"user": [2, 1, 1, 1], "item": [7, 8, 8, 7], "ts": [5, 3, 3, 1], "event": ["", "View", " buy", "view"]}
)
BRIEF = {"train.max_steps": 2, "model.memory": False}


def test_types_follow_their_events_and_their_names_are_sorted():
    data = read(LOG)
    assert data.type.dtype == np.uint32 and data.type.tolist() == [VIEW, VIEW, BUY, NO_TYPE]
    assert data.notes["types"] == read(LOG[::-1]).notes["types"] == ["buy", "view"]


def test_a_file_without_types_beside_one_with_them_has_blanks():
    assert read([LOG[:1].drop(columns="event"), LOG[1:]]).type.tolist() == read(LOG).type.tolist()


def test_a_column_of_many_values_holds_types_only_if_the_user_says_so(monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_ROWS", 40)
    log = pd.DataFrame({"user": 1, "item": range(120), "ts": range(120), "type": range(120)})
    data = read(log)
    assert data.fingerprint == read(log.drop(columns="type")).fingerprint
    assert data.notes["types"] == [] and "event" not in data.notes["columns"]
    assert updated(data, ReadRequest(log[:2].assign(ts=200)), Executor()).type is None

    asked = read(log, event_column="type")
    assert len(set(asked.type)) == 120
    assert prepare(ReadRequest(log, precedent=precedent_of(asked))).type is not None


def test_a_later_log_has_its_types_where_the_first_had_them():
    log = LOG.rename(columns={"event": "what"})
    precedent = precedent_of(read(log, event_column="what"))
    later = prepare(ReadRequest(log.assign(action="other"), precedent=precedent))
    assert later.type.tolist() == read(LOG).type.tolist()


def test_prepared_data_is_filtered_by_type_as_its_log_is(tmp_path):
    read(LOG).save(tmp_path / "data")
    data = read(tmp_path / "data", event_types="View")
    assert data.fingerprint == read(LOG, event_types="view").fingerprint
    assert by_user(data) == {1: [7, 8]} and data.notes["types"] == ["view"]
    with pytest.raises(UserError, match=r"No event has the type 'cart'.* 'buy', 'view'"):
        read(tmp_path / "data", event_types="cart")


def test_rare_events_come_back_with_their_types():
    old = read(LOG.assign(event=["cart", "view", "buy", "view"]), min_user_events=2)
    both = updated(old, ReadRequest(LOG[:1].assign(ts=9, event="buy")), Executor())
    assert both.type.tolist() == [VIEW, VIEW, BUY, CART, BUY]


def test_an_old_log_without_types_is_not_doubled_by_a_copy_with_them():
    old = read(LOG.drop(columns="event"))
    both = updated(old, ReadRequest(LOG), Executor())
    assert both.type.tolist() == [NO_TYPE, NO_TYPE, BUY, NO_TYPE]
    assert both.new.tolist() == [False, False, True, False]
    with pytest.raises(UserError, match="no event that the run does not have"):
        updated(both, ReadRequest(LOG), Executor())


EVENTS = st.lists(
    st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 2), st.sampled_from(["a", "b", "c", ""])),
    min_size=1,
    unique=True,
)


@given(EVENTS, EVENTS)
def test_each_old_event_cancels_a_new_one_of_its_type_or_else_one_where_either_has_none(old, new):
    only_old = [event for event in old if event not in new]
    only_new = [event for event in new if event not in old]
    wanted = Counter(event[:3] for event in only_new)
    for key in wanted:
        old_types, new_types = (
            [event[3] for event in side if event[:3] == key] for side in (only_old, only_new)
        )
        wanted[key] -= bool(old_types) and "" in old_types + new_types

    logs = [read(pd.DataFrame(side, columns=LOG.columns), event_column="event") for side in (old, new)]
    both = joined(*logs, Executor())
    users = np.repeat(both.user_ids, np.diff(both.offsets))
    events = np.column_stack([users, both.item_ids.take(both.item), both.ticks])
    assert Counter(map(tuple, events[both.new].tolist())) == +wanted
    assert np.count_nonzero(~both.new) == len(old)


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        (LOG, {"ties": "file"}, "--ties must be basket or order"),
        (LOG, {"target_types": "buy,cart"}, "No event has the type 'cart'"),
        (LOG, {"target_types": "buy", "event_types": "view"}, "No event has the type 'buy'"),
        (LOG.drop(columns="event"), {"target_types": "buy"}, "no event column.*--event-column"),
        (LOG.assign(action="buy"), {"target_types": "buy"}, "'event' and 'action' could each be"),
    ],
)
def test_flags_that_do_not_fit_the_log_are_refused(log, options, message):
    with pytest.raises(UserError, match=message):
        read(log, **options)


def test_target_types_have_one_spelling():
    wanted = {"data.target_types": "buy,view"}
    assert run_settings(ReadRequest(LOG, target_types=["View", "buy", "view"]), {}) == wanted
    assert run_settings(ReadRequest(LOG), {"data.target_types": "VIEW, buy"}) == wanted
    assert run_settings(ReadRequest(LOG, target_types=""), wanted) == {"data.target_types": None}


def test_prepare_notes_the_flags_and_counts_the_ties(tmp_path):
    summary = distgrow.prepare(LOG, tmp_path / "data", ties="order", target_types="View,buy")
    assert summary["tied_events"] == 2 and summary["types"] == ["buy", "view"]
    notes = prepared.load(tmp_path / "data").notes
    assert (notes["ties"], notes["target_types"]) == ("order", "buy,view")
    with pytest.raises(UserError, match="holds other prepared data"):
        distgrow.prepare(LOG, tmp_path / "data", ties="basket", target_types="View,buy")


def test_a_run_takes_the_noted_flags_unless_it_is_given_its_own(tmp_path):
    log = shop_log(80, 40, 10).to_pandas()
    log["event"] = np.random.default_rng(0).choice(["view", "buy"], len(log))
    distgrow.prepare(log, tmp_path / "data", ties="order", target_types="view")
    settings = distgrow.train(tmp_path / "data", tmp_path / "run", BRIEF, target_types="Buy").run.settings
    assert (settings.data.ties, settings.data.target_types) == ("order", "buy")
    with pytest.raises(UserError, match=r"data.ties is order"):
        distgrow.train(log, tmp_path / "next", from_run=tmp_path / "run", ties="basket")
