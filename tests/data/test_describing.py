"""What a log's times mean, and baskets whose order is not the file's."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgrow.data import describing, prepared, subsets
from distgrow.data.schema import EventSchema
from tests.data.logs import by_user, read

NOW = 1_700_000_000
DAY = 86_400


def random_log():
    """Sorted by user and by `day`, which counts from the log's start."""
    rng = np.random.default_rng(0)
    log = pd.DataFrame({name: rng.integers(most, size=600) for name, most in [("user", 40), ("day", 400)]})
    return log.assign(item=np.arange(600) % 50).sort_values(["user", "day"], ignore_index=True)


LOG = random_log()
POSITION = LOG.groupby("user").cumcount()
SECONDS = NOW + LOG.day * DAY


@pytest.mark.parametrize(
    ("times", "wanted"),
    [
        pytest.param(pa.array(SECONDS), 1, id="seconds"),
        pytest.param(pa.array(SECONDS + 0.25), 1, id="floats"),
        pytest.param(pa.array(SECONDS * 1000), 1e-3, id="milliseconds"),
        pytest.param(pa.array(SECONDS * 10**6).cast(pa.timestamp("us", "Asia/Tokyo")), 1e-6, id="timestamps"),
        pytest.param(pa.array(LOG.day, pa.int32()).cast(pa.date32()), DAY, id="date32"),
        pytest.param(pa.array(LOG.day * DAY * 1000).cast(pa.date64()), 1e-3, id="date64"),
        pytest.param(pa.array(SECONDS).cast(pa.decimal128(20)), 1, id="decimals"),
        pytest.param(pa.array(SECONDS).cast(pa.timestamp("s")).cast(pa.string()), 1, id="text"),
    ],
)
def test_times_on_a_clock_give_their_true_gaps(times, wanted):
    data = read(pa.table({"user": LOG.user, "item": LOG["item"], "time": times}))
    scale = describing.seconds_per_tick(data)
    assert scale == wanted or times.type == pa.string()
    assert np.ptp(data.ticks) * scale == pytest.approx(np.ptp(LOG.day) * DAY)


@pytest.mark.parametrize(
    ("times", "wanted"),
    [
        pytest.param(LOG.day, 1, id="day numbers"),
        pytest.param(LOG.day / 7, 1, id="fractions of weeks"),
        pytest.param(LOG.day // 50, 1, id="periods in most of which most users come"),
        pytest.param(LOG.day.rank(method="first"), 1, id="rows of a file sorted by time"),
        pytest.param(LOG.index, None, id="rows of a file sorted by user"),
        pytest.param(POSITION, None, id="positions"),
        pytest.param(POSITION.astype("uint16") + 1, None, id="positions from one"),
        pytest.param(POSITION // 3, None, id="numbers of a user's orders"),
        pytest.param(POSITION.clip(upper=4), None, id="as many orders for everyone"),
        pytest.param(LOG.day - LOG.groupby("user").day.transform("min"), None, id="days since the first"),
        pytest.param(0, None, id="constant"),
    ],
)
def test_other_numbers_are_a_clock_only_if_users_can_be_compared_by_them(times, wanted):
    assert describing.seconds_per_tick(read(LOG[["user", "item"]].assign(time=times))) == wanted


def test_a_log_without_times_has_neither_a_clock_nor_ties():
    data = read(LOG[["user", "item"]])
    assert describing.seconds_per_tick(data) is None and data.tied_events == 0


def as_baskets(data):
    return describing.with_sorted_baskets(replace(data, schema=EventSchema(baskets=True)), None)


EVENT = st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 3), st.sampled_from("ab"))


@given(st.lists(EVENT, min_size=1, unique=True), st.randoms())
def test_ties_are_counted_and_their_order_in_the_file_leaves_no_trace_in_baskets(events, random):
    log = pd.DataFrame(events, columns=["user", "item", "time", "event"])
    shuffled = log.sample(frac=1, random_state=random.randrange(100))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subsets, "CHUNK_SIZE", 3)
        patch.setattr(prepared, "CHUNK_SIZE", 3)
        assert read(log).tied_events == log.duplicated(["user", "time"], keep=False).sum()
        data = as_baskets(read(shuffled))
        assert data.fingerprint == as_baskets(read(log)).fingerprint
    assert by_user(data) == log.sort_values(["time", "item"]).groupby("user").item.agg(list).to_dict()


def test_ties_keep_the_order_of_the_file_unless_they_are_baskets():
    data = read(pd.DataFrame({"user": 1, "item": [9, 7, 8], "time": 5}))
    assert by_user(describing.with_sorted_baskets(data, None)) == {1: [9, 7, 8]}


def test_a_basket_is_not_sorted_across_the_parts_of_a_given_split():
    train, valid, test = (
        pd.DataFrame({"user": 1, "item": items, "time": 5}) for items in ([9, 8], [3], [2, 1])
    )
    assert by_user(as_baskets(read(train, valid=valid, test=test))) == {1: [8, 9, 3, 1, 2]}
