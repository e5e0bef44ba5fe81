"""Lists and records, the types of warehouses, and table formats."""

import datetime
import decimal
import json
import sys
import uuid

import deltalake
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow import UserError
from tests.data.logs import by_user, read, sequences

SESSIONS = [
    {"session": 1, "tags": [{"type": "x"}], "events": [{"aid": 7, "ts": 20}, {"aid": 8, "ts": 10}]},
    {"session": 2, "tags": [], "events": []},
    {"session": 3, "tags": [], "events": [{"aid": 9, "ts": 5}]},
]
FLAT = pa.table({"user": [1, 1, 2, 3], "item": [7, 8, 9, 7], "ts": [2, 1, 3, 4]})


def every_form(rows, folder):
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, folder / "log.parquet")
    (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [table, table.to_pandas(), pl.from_arrow(table), folder / "log.parquet", folder / "log.jsonl"]


@pytest.mark.parametrize("column", [None, "events", "events.aid"])
def test_a_list_of_records_gives_an_event_for_each(tmp_path, column):
    for log in every_form(SESSIONS, tmp_path):
        data = read(log, item_column=column)
        assert by_user(data) == {1: [8, 7], 3: [9]} and data.notes["dropped"] == {"empty list": 1}


@given(st.lists(st.lists(st.lists(st.integers(0, 9), max_size=3, unique=True), max_size=3), max_size=4))
def test_lists_within_lists_equal_the_flat_log(tmp_path_factory, users):
    users = [[[0]], *users]
    rows = [
        {"user": {"id": user}, "visits": [{"ts": -n, "item": basket} for n, basket in enumerate(visits)]}
        for user, visits in enumerate(users)
    ]
    wanted = {user: [item for basket in visits[::-1] for item in basket] for user, visits in enumerate(users)}
    for log in every_form(rows, tmp_path_factory.mktemp("nested"))[-2:]:
        assert sequences(log) == {user: items for user, items in wanted.items() if items}


def test_lists_side_by_side_are_paired_and_must_be_equally_long(tmp_path):
    rows = [{"uid": 1, "item_id": [7, 8], "timestamp": [2, 1]}, {"uid": 2, "item_id": [9], "timestamp": [3]}]
    for log in every_form(rows, tmp_path):
        assert sequences(log) == {1: [8, 7], 2: [9]}
    with pytest.raises(UserError, match="'item_id' and 'timestamp' differ in length"):
        read(pa.Table.from_pylist([rows[0] | {"timestamp": [1]}]))


def test_json_lists_among_single_ids_are_no_ids(tmp_path):
    rows = [{"user": 1, "item": n} for n in range(2000)] + [
        {"user": 2, "item": [5, 6]},
        {"user": 3, "item": {"a": 1}},
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = read(tmp_path / "log.jsonl")
    assert by_user(data)[2] == [5, 6] and data.dropped == 1


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('user,item\n1,"[7, 8]"\n', {}, "holds lists or records"),
        ("user:token\titems:token_seq\n1\t7 8\n", {}, "holds lists or records"),
        ("user:token\titem_id_list:token_seq\titem_id:token\n1\t7 8\t9\n", {}, "history in 'item_id_list"),
        ('{"user": 1, "basket": {"a": 1}}\n', {"item_column": "basket"}, "'basket.a'"),
    ],
)
def test_a_list_or_a_record_is_never_an_id(tmp_path, text, options, message):
    (tmp_path / "log").write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "log", **options)


@pytest.mark.parametrize(
    ("values", "wanted"),
    [
        (["0", "29"], [0, 29]),
        (["1.5", "10"], ["1.5", "10"]),
        (["1e20", "-3"], ["100000000000000000000", "-3"]),
    ],
)
def test_decimals_lose_the_zeros_behind_their_point(values, wanted):
    items = pa.array(map(decimal.Decimal, values), pa.decimal128(38, 9))
    assert sequences(pa.table({"user": [1, 1], "item": items})) == {1: wanted}


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16)])
def test_uuids_come_back_as_their_text_and_can_be_asked_for(tmp_path, shop, kind):
    log = pq.read_table(shop)[:3000]
    users = [uuid.UUID(int=2**127 + user) for user in log["user_id"].to_pylist()]
    pq.write_table(
        log.set_column(0, "user_id", pa.array([user.bytes for user in users], kind)), tmp_path / "log"
    )
    model = distgrow.train(tmp_path / "log", tmp_path / "run", {"train.max_steps": 2, "model.memory": False})
    for asked in (users[5], str(users[5])):
        (row,) = model.recommend([asked], k=1).to_pylist()
        assert row["user_id"] == str(users[5]) and not row["popular"]


def test_sparks_years_1_and_9999_do_not_wrap_around(tmp_path):
    times = [datetime.datetime(year, 1, 1) for year in (9999, 2024, 1)]
    far = pa.table({"user": [1, 1, 1], "item": [0, 1, 2], "ts": times})
    near = pa.table(
        {"user": [1], "item": [3], "ts": pa.array([datetime.datetime(2025, 1, 1)], pa.timestamp("ns"))}
    )
    for name, table in (("far", far), ("near", near)):
        pq.write_table(table, tmp_path / name, use_deprecated_int96_timestamps=True)
    data = read(tmp_path)
    assert by_user(data) == {1: [2, 1, 3, 0]}
    assert [time.year for time in data.time.to_pylist()] == [1, 2024, 2025, 9999]


def test_arrow_and_feather_files(tmp_path):
    pyarrow.feather.write_feather(FLAT, tmp_path / "log.feather")
    with pa.ipc.new_stream(tmp_path / "log.arrows", FLAT.schema) as writer:
        writer.write_table(FLAT, 1)
    pl.from_arrow(FLAT).write_ipc(tmp_path / "log.arrow")
    for path in tmp_path.iterdir():
        assert sequences(path) == sequences(FLAT)


@pytest.mark.parametrize(
    "names", [("user_id", "parent_asin", "timestamp"), ("customer_id", "article_id", "t_dat")], ids=str
)
def test_the_names_of_well_known_logs_need_no_flag(names):
    assert sequences(FLAT.rename_columns(names)) == sequences(FLAT)


@pytest.fixture
def delta(tmp_path):
    deltalake.write_deltalake(tmp_path / "table", FLAT, partition_by=["item"])
    deltalake.write_deltalake(
        tmp_path / "table", pa.table({"user": [4], "item": [8], "ts": [5]}), mode="append"
    )
    deltalake.DeltaTable(tmp_path / "table").delete("ts = 4")
    return tmp_path / "table"


def test_a_delta_table_is_read_without_its_deleted_rows(delta):
    assert sequences(delta) == {1: [8, 7], 2: [9], 4: [8]}
    for part in (delta.parent, delta / "item=7", f"{delta}/*/*.parquet", list(delta.glob("*/*.parquet"))):
        with pytest.raises(UserError, match="table in the Delta format"):
            read(part)


def test_a_delta_table_gives_its_rows_in_one_order(tmp_path):
    for item in range(12):
        deltalake.write_deltalake(tmp_path, pa.table({"user": [1], "item": [item]}), mode="append")
    assert len({read(tmp_path).fingerprint for _ in range(6)}) == 1


def test_a_delta_table_names_the_extra_that_it_needs(delta, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    monkeypatch.delitem(sys.modules, "distgrow.data.formats.delta", raising=False)
    with pytest.raises(UserError, match="`delta` extra"):
        read(delta)


@pytest.mark.parametrize(
    ("name", "sign"), [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/x.commit")]
)
def test_other_table_formats_are_refused_by_name(tmp_path, name, sign):
    for path in (tmp_path / sign, tmp_path / "data" / "0.parquet"):
        path.parent.mkdir()
        pq.write_table(FLAT, path)
    for log in (tmp_path, tmp_path / "data"):
        with pytest.raises(UserError, match=name):
            read(log)


def test_one_of_two_columns_of_vectors_is_chosen_by_a_flag():
    vectors = pd.DataFrame({"item": [7], "raw": [[0.0, 2.0]], "unit": [[1.0, 0.0]]})
    with pytest.raises(UserError, match=r"'raw' and 'unit' could each be .* --vector-column"):
        read(FLAT, item_vectors=vectors)
    assert read(FLAT, item_vectors=vectors, vector_column="raw").vectors[0].tolist() == [0, 1]
