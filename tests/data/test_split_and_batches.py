"""What each split holds out, and that batches cover the rest."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgrow import UserError
from distgrow.config import Settings
from distgrow.data.arrays import containing, ranges
from distgrow.data.batches import Batches
from distgrow.data.histories import Histories
from distgrow.data.preparing import ReadRequest, prepare
from distgrow.data.split import cases, make_split
from distgrow.data.synthetic import shop_log

DATA = prepare(ReadRequest(shop_log(500, 100)))


def split_of(kind, data=DATA, **more):
    return make_split(data, Settings().updated({"data": {"split": kind, **more}}))


def trained_events(split, data=DATA):
    return ranges(data.offsets[:-1], split.training(data).lengths)


@pytest.mark.parametrize("kind", ["default", "leave-one-out", "time", "user"])
def test_no_event_is_in_two_parts(kind):
    split = split_of(kind)
    events = np.concatenate([trained_events(split), split.valid, split.test])
    assert len(np.unique(events)) == len(events)


def test_the_default_split_trains_on_nearly_everything():
    split = split_of("default")
    assert len(trained_events(split)) >= 0.95 * len(DATA.item)
    assert np.isin(split.test + 1, DATA.offsets).all() and (split.valid == split.test - 1).all()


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
    valid, valid_targets = cases(data, split.valid)
    test, test_targets = cases(data, split.test)
    assert (valid.events().tolist(), valid_targets.tolist()) == ([0, 1, 3], [2, 4])
    assert (test.events().tolist(), test_targets.tolist()) == ([0, 1, 2], [5])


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
