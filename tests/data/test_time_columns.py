"""Days and times in columns of their own, and times in different units."""

import datetime

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distgrow import UserError
from distgrow.data import times
from tests.data.logs import read, sequences

MOMENTS = pd.Series(pd.to_datetime(["2024-01-14 09:05", "2024-01-13 23:00", "2024-01-13 08:30"]))
DAYS = MOMENTS.dt.strftime("%Y-%m-%d")
CLOCK = MOMENTS.dt.strftime("%H:%M:%S")
MILLISECONDS = MOMENTS.astype("datetime64[ms]").astype("int64")
IN_ORDER = {1: [2, 1, 0]}
BY_DAY = {1: [1, 2, 0]}


def frame(**columns):
    return pd.DataFrame({"user": 1, "item": range(3), **columns})


@pytest.mark.parametrize(
    "columns",
    [
        {"date": DAYS, "time": CLOCK},
        {"Date": MOMENTS.dt.strftime("%d/%m/%Y"), "Time": MOMENTS.dt.strftime("%I:%M %p")},
        {"date": MOMENTS.dt.date, "time": MOMENTS.dt.time},
        {"order_day": DAYS, "time": CLOCK},
        {"date": DAYS, "time_of_day": CLOCK},
        {"date": DAYS, "clicked_at": MOMENTS, "signup_time": pd.Timestamp("2020-01-01 10:00")},
        {
            "date": MOMENTS.dt.strftime("%Y%m%d").astype(int),
            "hourmin": [900, 2300, 800],
            "time_ms": MILLISECONDS - 8 * 3_600_000,
            "play_time_ms": [1, 2, 3],
        },
        {"date": DAYS, "time": [900, 500, 100]},
    ],
    ids=",".join,
)
def test_a_day_and_a_finer_column_give_the_whole_time(tmp_path, columns):
    frame(**columns).to_csv(tmp_path / "log.csv", index=False)
    assert sequences(frame(**columns)) == sequences(tmp_path / "log.csv") == IN_ORDER


@pytest.mark.parametrize("name", ["timeframe", "time", "hour"])
def test_a_number_that_may_order_a_day_is_asked_about(name):
    log = frame(eventdate=DAYS, **{name: [9, 23, 8]})
    with pytest.raises(UserError, match=f"'eventdate' has only days, and '{name}'"):
        read(log)
    assert sequences(log, time_column=f"eventdate,{name}") == IN_ORDER
    assert sequences(log, time_column="eventdate") == BY_DAY


def test_durations_and_other_dates_leave_a_day_column_alone():
    log = frame(date=DAYS, time_spent=[3, 2, 1], watch_time="00:10", birth_date="1990-01-01", ship_date=DAYS)
    assert sequences(log) == BY_DAY


def test_a_time_of_day_alone_orders_nothing_unasked():
    for clock in (CLOCK, MOMENTS.dt.time):
        with pytest.raises(UserError, match="times of day"):
            read(frame(time=clock))


@pytest.mark.parametrize(("factor", "unit"), [(10**3, "milliseconds"), (10**9, "nanoseconds")])
def test_files_or_rows_in_different_units_are_refused(factor, unit):
    seconds = pd.DataFrame({"user": 1, "item": range(1000), "ts": range(1_700_000_000, 1_700_001_000)})
    finer = seconds.assign(ts=seconds.ts * factor)
    for log in ([seconds, finer[:2]], pd.concat([seconds, finer[:50]])):
        with pytest.raises(UserError, match=f"partly in seconds and partly in {unit}"):
            read(log)
    assert len(read(pd.concat([seconds, finer[:1]])).item) == 1001  # one wrong clock


FORMS = {
    "%Y-%m-%d %H:%M:%S": None,
    "%Y/%m/%d %H:%M:%S": None,
    "%d.%m.%Y %H:%M:%S": "day-first",
    "%-m/%-d/%Y %-I:%M:%S %p": "month-first",
    "%-d %b %Y %H:%M:%S": None,
    "%B %-d, %Y %I:%M:%S %p": None,
}


@settings(max_examples=150)
@given(
    st.lists(st.datetimes(datetime.datetime(1000, 1, 1)), min_size=1, max_size=4),
    st.sampled_from(list(FORMS)),
)
def test_a_written_time_is_read_as_itself(moments, form):
    moments = [moment.replace(microsecond=0) for moment in moments]
    text = pa.chunked_array([[moment.strftime(form) for moment in moments]])
    assert times.parse(text, FORMS[form]).cast(pa.timestamp("us")).to_pylist() == moments


# Numbers joined as dates and times join them. `from_regex` would take several times as long to draw these.
NUMBER = st.text("0123456789", min_size=1, max_size=4)
JOINED_NUMBER = st.builds(str.__add__, st.sampled_from("-/.: T,+"), NUMBER)
WORD = st.sampled_from([*"APMZE", " Feb", " UTC"])
TIME_LIKE = st.builds(str.__add__, NUMBER, st.lists(JOINED_NUMBER | WORD, max_size=6).map("".join))


@settings(max_examples=300)
@given(st.lists(TIME_LIKE, min_size=1, max_size=2))
def test_any_text_is_a_time_or_is_refused(texts):
    try:
        found = times.parse(pa.chunked_array([texts]))
    except UserError as error:
        assert "time" in str(error) or "date" in str(error)
    else:
        assert len(found) == len(texts) and found.null_count == 0
