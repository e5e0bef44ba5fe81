"""Compressed and partitioned logs, dates as people write them, filters, and sizes beyond reason."""

import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from distgrow import UserError
from distgrow.config import Settings
from distgrow.data.preparing import ReadRequest, prepare
from distgrow.data.split import make_split
from tests.data.logs import sequences

FRAME = pd.DataFrame({"user": [1, 2, 1, 1], "item": ["a", "b:c", "c", "d"], "time": [30, 10, 20, 20]})
EXPECTED = {1: ["c", "d", "a"], 2: ["b:c"]}


def test_double_colons_compression_partitions_and_polars(tmp_path):
    content = FRAME.to_csv(index=False)
    (tmp_path / "a.csv.xz").write_bytes(lzma.compress(content.encode()))
    (tmp_path / "a.inter").write_text(
        content.replace(",", "\t").replace(
            "user\titem\ttime", "user_id:token\titem_id:token\ttimestamp:float"
        )
    )
    (tmp_path / "ratings.dat").write_text(content.split("\n", 1)[1].replace(",", "::"))
    FRAME.to_csv(tmp_path / "a.csv.zip")
    FRAME.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    FRAME.to_parquet(tmp_path / "by-time", partition_cols=["time"])
    FRAME.to_parquet(tmp_path / "by-user", partition_cols=["user"])
    for log in (
        *(path for path in tmp_path.iterdir() if path.suffix != ".dat"),
        pl.from_pandas(FRAME),
        pl.from_pandas(FRAME).lazy(),
    ):
        assert sequences(log) == EXPECTED, log
    assert sequences(tmp_path / "ratings.dat", user_column=1, item_column=2, time_column=3) == EXPECTED


def timed(*times):
    return pa.table({"user": [1] * len(times), "item": range(len(times)), "time": times})


@pytest.mark.parametrize(
    ("times", "form", "order"),
    [
        (["01/02/2024", "02/01/2024", "13/01/2024"], None, [1, 2, 0]),
        (["01/02/2024", "02/01/2024", "01/13/2024"], None, [0, 2, 1]),
        (["01/02/2024", "02/01/2024"], "day-first", [1, 0]),
        (["01/02/2024", "02/01/2024"], "month-first", [0, 1]),
        (
            ["12/13/10 1:05 PM", "12/13/10 12:30 AM", "12/13/10 12:10 PM", "12/13/99 8:26 AM"],
            None,
            [3, 1, 2, 0],
        ),
        (["31.1.2024 10:00:00.5", "31.1.2024 9:59:59", "31.1.2024"], None, [2, 1, 0]),
        (["06 17, 2018", "06 2, 2018"], None, [1, 0]),
        (["31-01-2024 10:00 +02:00", "31-01-2024 09:00 +00:00"], None, [0, 1]),
        (["2024/1/10 9:00", "2024/1/9 10:00"], None, [1, 0]),
        (["2024-01-02 10:00:00 UTC", "2024-01-02 09:00:00.25 UTC"], None, [1, 0]),
        (["2 Feb 2024", "3 Jan 2024"], "%d %b %Y", [1, 0]),
        (["2-Feb-24", "3-Jan-24 10:00"], None, [1, 0]),
        (["February 2, 2024", "Jan 3, 2024 6:30 PM"], None, [1, 0]),
        (["9999-12-31", "2024-01-02 10:00:00.5", "0001-01-01"], None, [2, 1, 0]),
        ([1_012_024, 2_012_023], "%d%m%Y", [1, 0]),
    ],
)
def test_dates_are_read_the_one_way_that_fits_the_whole_column(times, form, order):
    assert sequences(timed(*times), time_format=form) == {1: order}
    assert sequences([timed(*times)[n : n + 1] for n in range(len(times))], time_format=form) == {1: order}


@pytest.mark.parametrize(
    ("times", "form", "message"),
    [
        (["01/02/2024", "03/04/2024"], None, "could be day-first or month-first"),
        (["13/02/2024", "02/13/2024"], None, "Cannot read the time"),
        (["31/02/2024"], None, "Cannot read the time"),
        (["13/02/2024", "yesterday"], None, "'yesterday'"),
        (["2024, day 33"], None, "--time-format"),
        (["10:30", "11:00"], None, "times of day"),
        (["2 Feb 2024"], "DD MM", "a pattern such as"),
    ],
)
def test_dates_that_cannot_be_told_are_refused(times, form, message):
    with pytest.raises(UserError, match=message):
        sequences(timed(*times), time_format=form)


@pytest.mark.parametrize(
    "items", [[2**64 - 1, 2**64 - 2], ["2024-01-01", "2024-01-01 00:00:00"], [7, "x"], ["007", "7"]]
)
def test_json_keeps_every_id_whatever_the_other_fields_hold(tmp_path, items):
    lines = [
        json.dumps({"user": 1, "item": item, "extra": extra})
        for item, extra in zip(items, [1, {"a": []}], strict=True)
    ]
    (tmp_path / "log.json").write_text("\ufeff" + "\r\n\r\n".join(lines))
    assert sequences(tmp_path / "log.json") == {1: list(map(str, items))}


SHOP = pd.DataFrame(
    [
        (1, "a", 5, "View"),
        (1, "a", 4, "buy"),
        (1, "b", 2, "buy"),
        (1, "c", None, "cart"),
        (2, "a", 4, "buy"),
        (2, "b", 5, "view"),
        (3, "c", 5, "buy"),
        (None, "d", 5, "buy"),
    ],
    columns=["user", "item", "rating", "event_type"],
)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"min_rating": 4}, {1: ["a", "a"], 2: ["a", "b"], 3: ["c"]}),
        ({"event_types": "view, Cart"}, {1: ["a", "c"], 2: ["b"]}),
        ({"drop_repeats": True, "event_types": ["buy"]}, {1: ["a", "b"], 2: ["a"], 3: ["c"]}),
        ({"min_user_events": 2, "min_item_events": 2}, {1: ["a", "a", "b"], 2: ["a", "b"]}),
    ],
)
def test_filters(tmp_path, options, kept):
    SHOP.to_csv(tmp_path / "log.csv")
    assert sequences(SHOP, **options) == sequences(tmp_path / "log.csv", **options) == kept


def test_prepare_says_what_it_read_chose_and_dropped(command, tmp_path):
    SHOP.to_csv(tmp_path / "log.csv")
    _, out, said = command(
        "prepare", tmp_path / "log.csv", "--out", tmp_path / "data", "--min-rating=5", "--json"
    )
    counts = {"events": 7, "users": 3, "items": 3, "kept": {"events": 3, "users": 3, "items": 3}}
    assert json.loads(out).items() >= counts.items()
    for part in (
        "Columns: user 'user', item 'item', rating 'rating'",
        "file order",
        "Dropped 1 rows",
        "4 rated too low",
    ):
        assert part in said
    for flag, message in (("--event-types=purchase", "types include"), ("--min-rating=9", "leave no events")):
        assert message in command("prepare", tmp_path / "log.csv", "--out", tmp_path / "other", flag)[2]


def test_a_mostly_empty_column_is_not_chosen_in_silence(command, tmp_path):
    (tmp_path / "log.csv").write_text("user_id,item\n" + "NA,1\n" * 9 + "5,2\n")
    _, _, said = command("prepare", tmp_path / "log.csv", "--out", tmp_path / "data")
    assert "'user_id' is empty in 90% of the rows" in said


@pytest.mark.parametrize(
    ("name", "start", "size", "message"),
    [
        ("a.csv", "", 2 << 20, "first line"),
        ("a.csv", "user,item\n1,", 30 << 20, "longer than 8 MiB"),
        ("a.csv", "user,item\n1,", 70_000, "item id is longer than 65,536 bytes"),
        ("a.jsonl", '{"user": 1, "item": "', 80 << 20, "longer than 8 MiB"),
    ],
)
def test_what_is_far_too_long_is_refused(tmp_path, name, start, size, message):
    (tmp_path / name).write_text(start + "x" * size)
    with pytest.raises(UserError, match=message):
        sequences(tmp_path / name)


def test_a_zip_of_several_files_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ("ratings.csv", "movies.csv"):
            archive.writestr(name, "")
    with pytest.raises(UserError, match="holds 2 files"):
        sequences(tmp_path / "all.zip")


def test_the_held_out_events_of_huge_users_are_thinned_and_nobody_elses():
    user = np.append(np.arange(10).repeat(10**5), np.arange(10, 110).repeat(10))
    time = np.append(np.tile(np.arange(10**5), 10), np.tile(np.arange(10) * 11_111, 100))
    data = prepare(ReadRequest(pa.table({"user": user, "item": np.arange(len(user)) % 999, "time": time})))
    split = make_split(data, Settings().updated({"data.split": "time", "data.split_at": "80000"}))
    assert 6000 < (split.test < 10**6).sum() < 7000 and (split.test >= 10**6).sum() == 200
