"""What each split holds out, and that batches cover the rest."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgrow import UserError
from distgrow.config import requested
from distgrow.data.arrays import containing, ranges
from distgrow.data.batches import Batches
from distgrow.data.describing import described
from distgrow.data.histories import Histories
from distgrow.data.preparing import ReadRequest, prepare
from distgrow.data.schema import EventSchema, type_code
from distgrow.data.split import make_split
from distgrow.data.synthetic import basket_log, shop_log
from distgrow.data.visits import questions_of
from distgrow.retrieval import defaults

DATA = prepare(ReadRequest(shop_log(500, 100)))


def data_and_split(kind, data=DATA, **more):
    """The data has the schema that a run would give it."""
    settings = defaults.with_ties(requested({"data": {"split": kind, **more}}), stored=None)
    data = described(data, settings.data)
    return data, make_split(data, settings)


def split_of(kind, data=DATA, **more):
    return data_and_split(kind, data, **more)[1]


def shop_with_types():
    """Baskets, in which a third of the events are purchases."""
    log = basket_log(500, 100)
    types = np.random.default_rng(0).choice(["view", "view", "buy"], len(log))
    return prepare(ReadRequest(log.append_column("event_type", [types])))


def trained_events(split, data=DATA):
    return ranges(data.offsets[:-1], split.training(data).lengths)


@pytest.mark.parametrize("kind", ["default", "leave-one-out", "time", "user"])
def test_no_event_is_in_two_parts(kind):
    split = split_of(kind)
    events = np.concatenate([trained_events(split), split.valid, split.test])
    assert len(np.unique(events)) == len(events)


@pytest.mark.parametrize("times", ["none", "positions", "passed over"])
def test_without_real_times_the_default_split_holds_out_some_users_last_two_events(times):
    log = shop_log(500, 100).sort_by([("user_id", "ascending"), ("timestamp", "ascending")])
    if times == "none":
        log = log.drop_columns("timestamp")
    if times == "positions":
        log = log.set_column(2, "timestamp", [ranges(np.zeros(500, int), np.diff(DATA.offsets))])
    split = split_of("default", prepare(ReadRequest(log)), holdout="last" if times == "passed over" else None)
    assert split.cut is None
    assert len(trained_events(split)) >= 0.95 * len(DATA.item)
    assert np.isin(split.test + 1, DATA.offsets).all() and (split.valid == split.test - 1).all()


def test_the_end_of_a_log_without_real_times_cannot_be_asked_for():
    with pytest.raises(UserError, match="needs real times"):
        split_of("default", prepare(ReadRequest(shop_log(50, 100).drop_columns("timestamp"))), holdout="end")


def test_with_real_times_the_default_split_trains_on_all_up_to_a_cut_and_on_nothing_after_it():
    data, split = data_and_split("default", prepare(ReadRequest(basket_log(500, 100))))
    is_early = data.ticks <= split.cut
    assert trained_events(split, data).tolist() == np.flatnonzero(is_early).tolist()
    assert 0.79 < is_early.mean() < 0.91

    first_visit = data.ticks[data.offsets[:-1]].repeat(np.diff(data.offsets))
    with_history = np.flatnonzero(~is_early & (data.ticks > first_visit))
    assert np.union1d(split.valid, split.test).tolist() == with_history.tolist()


def test_half_of_the_users_after_the_cut_validate_and_the_others_test():
    split = split_of("default")
    validating = set(containing(DATA.offsets, split.valid))
    testing = set(containing(DATA.offsets, split.test))
    assert not validating & testing
    assert len(validating) - len(testing) in (0, 1)


def test_where_nobody_comes_back_after_the_cut_the_default_split_holds_out_last_events():
    user = np.arange(100).repeat(5)
    time = 1_700_000_000 + 1000 * user + np.tile([0, 0, 0, 7, 20], 100)
    time[user >= 70] = 1_700_000_000 + 1000 * user[user >= 70]
    log = pa.table({"user": user, "item": np.arange(500) % 17, "time": time})
    split = split_of("default", prepare(ReadRequest(log)))
    assert split.cut is None
    assert len(split.test) > 0


@pytest.mark.parametrize(
    ("kind", "more"), [("default", {}), ("default", {"holdout": "last"}), ("time", {}), ("leave-one-out", {})]
)
def test_only_target_types_are_asked_about_and_no_part_of_their_baskets_trains(kind, more):
    data, split = data_and_split(kind, shop_with_types(), target_types="buy", ties="basket", **more)
    for events in (split.valid, split.test):
        questions = questions_of(data, events)
        assert (data.type[events] == type_code("buy")).all()
        assert (questions.histories.stop >= split.train_stop[questions.user]).all()
    assert (data.type[trained_events(split, data)] == type_code("view")).any()


def test_the_papers_splits_take_tied_events_in_the_order_of_the_file():
    log = pa.table({"user": [1] * 5, "item": [4, 3, 2, 1, 0], "time": [1_700_000_000] * 5})
    data, split = data_and_split("leave-one-out", prepare(ReadRequest(log)))
    assert split.training(data).events().tolist() == [4, 3, 2]
    assert questions_of(data, split.test).histories.events().tolist() == [4, 3, 2, 1]
    assert data.item[split.test].tolist() == [0]


def test_leave_one_out_holds_out_every_users_last_two():
    split = split_of("leave-one-out")
    assert (split.test == DATA.offsets[1:] - 1).all() and (split.valid == DATA.offsets[1:] - 2).all()


@pytest.mark.parametrize("stamps", [False, True])
def test_the_time_split_tests_everything_after_the_moment(stamps):
    log = shop_log(500, 100)
    if stamps:
        log = log.set_column(2, "timestamp", log["timestamp"].cast(pa.timestamp("s", "UTC")))
    split = split_of("time", prepare(ReadRequest(log)), split_at="2024-01-01" if stamps else "1704067200")
    assert split.test.tolist() == np.flatnonzero(DATA.events["time"].to_numpy() > 1704067200).tolist()


def test_the_user_split_keeps_held_out_users_out_of_training():
    split = split_of("user")
    held = containing(DATA.offsets, np.concatenate([split.valid, split.test]))
    assert len(split.valid) == len(split.test) == 50 and not split.training(DATA).lengths[held].any()


def test_a_given_split_predicts_each_users_last_event_of_each_file():
    def log(*events):
        return pa.table(dict(zip(["user", "item"], zip(*events, strict=True), strict=True)))

    request = ReadRequest(log((1, 0), (1, 1)), valid=log((1, 2), (2, 3), (2, 4)), test=log((1, 5)))
    data = prepare(request)
    split = split_of("given", data)
    assert split.training(data).events().tolist() == [0, 1]
    valid = questions_of(data, split.valid)
    test = questions_of(data, split.test)
    assert (valid.histories.events().tolist(), valid.answers.events().tolist()) == ([0, 1, 3], [2, 4])
    assert (test.histories.events().tolist(), test.answers.events().tolist()) == ([0, 1, 2], [5])


def test_a_log_too_small_to_split_is_refused():
    with pytest.raises(UserError, match="too small for the default split"):
        split_of("default", prepare(ReadRequest(pa.table({"user": [1, 1, 2], "item": [1, 2, 3]}))))


@given(
    lengths=st.lists(st.integers(1, 40), max_size=8).map(lambda lengths: np.array([*lengths, 2])),
    length=st.integers(1, 7),
    size=st.integers(1, 50),
    workers=st.integers(1, 4),
)
def test_every_event_but_the_first_is_a_target_once_an_epoch(lengths, length, size, workers):
    histories = Histories.packed(np.arange(lengths.sum()), lengths)
    batches = Batches(histories, length, size, seed=0)
    targets = []
    for step in range(batches.steps_per_epoch, 2 * batches.steps_per_epoch):
        shares = [batches.batch(step, worker, workers) for worker in range(workers)]
        assert all((share.target == share.item + 1).all() for share in shares)
        assert sum(np.count_nonzero(share.weight) for share in shares) == shares[0].targets
        targets += [target for share in shares for target in share.target[share.weight > 0]]
    assert sorted(targets) == sorted(set(histories.item) - set(histories.start))


def test_later_targets_weigh_more_and_the_mean_weight_is_one():
    batch = Batches(Histories.packed(np.arange(31, dtype=np.int32), np.array([31])), 40, 40, seed=0).batch(0)
    weights = batch.weight[batch.weight > 0]
    assert weights.mean() == pytest.approx(1) and weights[-1] / weights[-11] == pytest.approx(2**0.5)


def test_rare_purchases_of_viewed_items_make_a_high_repeat_rate():
    item = np.tile(np.append(np.arange(19), 3), 5)
    types = np.tile(np.append(np.full(19, 1), 2), 5).astype(np.uint32)
    histories = replace(Histories.packed(item, np.full(5, 20)), type=types)
    assert histories.repeat_rate() == 0.05
    assert replace(histories, schema=EventSchema(target_types=(2,))).repeat_rate() == 1
