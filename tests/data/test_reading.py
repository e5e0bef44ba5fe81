"""Reading a log gives its events exactly, or refuses it with the cause."""

import datetime
import gzip
import io

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgrow import UserError
from distgrow.data import ids
from tests.data.logs import sequences

CLEAN = "user_id,item_id,timestamp\n1,a,30\n2,b,10\n1,c,20\n1,d,20\n"
EXPECTED = {1: ["c", "d", "a"], 2: ["b"]}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="log.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n") + ",,\n \n",
        CLEAN.rstrip(),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",c,", ",c ,"),
        pd.read_csv(io.StringIO(CLEAN)).to_json(orient="records", lines=True),
        "\ufeff" + CLEAN,
        CLEAN.replace(",", " "),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("30\n", "30\r\n"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", ",Größe\n").encode("cp1252"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("1,c", "\ufeffuser_id,item_id,timestamp\n1,c"),
        "Export of events, by user\n\n" + CLEAN,
        CLEAN.replace("user_id,item_id,timestamp", '"User ID",itemId,TIMESTAMP'),
        CLEAN.replace("\n1,", "\n1.0,").replace("\n2,", "\n2.0,"),
        CLEAN + ",e,5\nNA,e,5\n3,,5\n",
        'user_id,note,item_id,timestamp\n1,"two\nlines, one note",a,30\n2,,b,10\n1,,c,20\n1,,d,20\n',
    ],
)
def test_text_as_people_save_it_gives_the_clean_result(saved, text):
    assert sequences(saved(text)) == EXPECTED


def test_every_source_gives_the_same_data(saved, tmp_path):
    frame = pd.read_csv(saved(CLEAN))
    (tmp_path / "parts").mkdir()
    frame[:2].to_parquet(tmp_path / "parts" / "0.parquet")
    frame[2:].to_csv(tmp_path / "parts" / "1.csv")
    (tmp_path / "parts" / "_SUCCESS").touch()
    sources = [frame, frame.astype("category"), pa.table(frame), tmp_path / "parts", f"{tmp_path}/parts/?.*"]
    for log in [*sources, saved(gzip.compress(CLEAN.encode()), "log.csv.gz"), saved(CLEAN).as_uri()]:
        assert sequences(log) == EXPECTED


def test_columns_can_be_named_or_numbered(saved):
    assert sequences(saved(CLEAN.replace("user_id", "who")), user_column="who") == EXPECTED
    for text in (CLEAN, CLEAN.split("\n", 1)[1]):
        assert sequences(saved(text), user_column="1", item_column="2", time_column="3") == EXPECTED


def test_without_times_the_order_is_the_files(saved):
    assert sequences(saved("user,item\n1,b\n1,a\n")) == {1: ["b", "a"]}


@pytest.mark.parametrize(
    "names",
    [
        ["0104257", "104257"],
        ["1.0", "1"],
        ["0x1F", "31"],
        ["+1", "1", "-0", "0"],
        ["NA", "null", "US"],
        ["18446744073709551615", "18446744073709551614"],
        ["a", "A", "é"],
        ["'a'", "a", "#a", 'a"b', "a\\", "[a]"],
    ],
)
def test_ids_come_back_as_written_and_never_merge(saved, names):
    text = "user,item\n" + "".join(f"u,{name}\n" for name in names)
    assert sequences(saved(text)) == {"u": names}


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        ("1700000000000000002", "1700000000000000001"),
        ("1700000000.000000002", "1700000000.000000001"),
        ("10", "9.5"),
        ("2024-01-01 10:00:00.000000002", "2024-01-01T10:00:00.000000001"),
        ("2024-01-01T10:00:00Z", "2024-01-01T11:00:00+02:00"),
        ("2024-01-02", "2024-01-01 23:00"),
        ("2024/02/01 09:00:00", "2024/01/02 10:00:00"),
    ],
)
def test_times_sort_at_full_precision(saved, later, earlier):
    assert sequences(saved(f"user,item,time\n1,b,{later}\n1,a,{earlier}\n")) == {1: ["a", "b"]}


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), min_size=1, max_size=40))
def test_events_with_equal_times_keep_their_order(events):
    users, seconds = zip(*events, strict=True)
    times = [datetime.datetime(2024, 1, 1, second=second) for second in seconds]
    found = sequences(pa.table({"user": users, "item": range(len(events)), "time": times}))
    for user in set(users):
        rows = [row for row in range(len(events)) if users[row] == user]
        assert found.pop(user) == sorted(rows, key=times.__getitem__)
    assert not found


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("user,item,time\n", "no events"),
        ("user,item\n,a\n", "every row lacks"),
        ("user,time\n1,2\n", "no item column; its columns are 'user', 'time'"),
        ("user_id,session_id,item\n1,2,3\n", "'user_id' and 'session_id' could each be the user"),
        ("user,item,time\n1,a,01/02/2024\n", "--time-format day-first"),
        ("user,item,time\n1,a,1\n7,b,\n", "1 events have no time; the first is of user 7"),
        ("user,item,time\n1,a,1\n1,b\n", "line 3 has 2 fields and not 3: '1,b'"),
        ("user,item\n1,café\n".encode("cp1252"), "'caf\\?' is not UTF-8"),
        (b"PK\x03\x04\x14\0\x06\0", "Save it as CSV UTF-8"),
        ("user,item\n1,4.00638E+12\n", "rounded by a spreadsheet"),
        ("user,item,time\n1,a,1.7E+12\n", "rounded by a spreadsheet"),
        (b"PAR1 cut short", "Cannot read"),
    ],
)
def test_bad_logs_are_refused_with_their_cause(saved, content, message):
    with pytest.raises(UserError, match=message):
        sequences(saved(content))


def test_digits_that_were_stored_as_text_stay_text():
    assert sequences(pa.table({"user": ["1"], "item": ["2"]})) == {"1": ["2"]}


def test_floats_too_large_to_be_exact_are_refused(tmp_path):
    pq.write_table(pa.table({"user": [2.0**60], "item": [1]}), tmp_path / "log.parquet")
    with pytest.raises(UserError, match="too large to be exact"):
        sequences(tmp_path / "log.parquet")


@pytest.mark.parametrize("known", [[3, 7, 20], ["20", "3", "7"]])
@pytest.mark.parametrize("wanted", [[7, 8, 99], ["7", "07", "x"], ["7", "x", "y"] * 50])
def test_an_id_is_found_whether_it_is_text_or_a_number(known, wanted):
    found = ids.IdIndex(pa.array(known)).find(pa.array(wanted))
    assert found.tolist() == [[str(k) for k in known].index("7"), -1, -1] * (len(wanted) // 3)
