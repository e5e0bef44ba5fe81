"""A log that is read in many chunks, through the disk, gives what one chunk in memory gives."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgrow import UserError
from distgrow.data import arrays, ids, prepared, sources, spill, time_selection
from distgrow.data.preparing import Executor, ReadRequest, prepare
from distgrow.data.synthetic import shop_log


def in_chunks(log, rows, executor=None):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "CHUNK_ROWS", rows)
        patch.setattr(spill, "IN_MEMORY", 100)
        patch.setattr(arrays, "CHUNK_SIZE", 3)
        data = prepare(ReadRequest(log), executor or Executor())
        assert data.fingerprint  # cached now, so that it is taken in chunks too
        return data


NAMES = st.sampled_from(
    [[1, 2, 30, -4, None], ["1", "02", "", " 3"], ["1.0", "20.0", "NA", None], [1.0, 2.5, None]]
)


@given(st.data(), NAMES, NAMES, st.integers(1, 7))
def test_chunks_change_nothing(data, users, items, rows):
    event = st.tuples(st.sampled_from(users), st.sampled_from(items), st.sampled_from("0129"))
    events = [(users[0], items[0], "5"), *data.draw(st.lists(event, max_size=30))]
    log = pa.table(list(zip(*events, strict=True)), ["user", "item", "time"])
    whole = prepare(ReadRequest(log))
    parts = in_chunks(log, rows)
    assert parts == whole and parts.fingerprint == whole.fingerprint


def test_the_result_is_the_log_sorted_by_user_and_time(tmp_path):
    log = shop_log(300, 200).take(np.random.default_rng(0).permutation(5000))
    pq.write_table(log, tmp_path / "log.parquet", row_group_size=700)
    wanted = log.sort_by([("user_id", "ascending"), ("timestamp", "ascending")])
    for executor in (Executor(), Executor(shared=tmp_path / "shared")):
        data = in_chunks(tmp_path / "log.parquet", 1000, executor)
        assert data.item_ids.take(data.item).to_pylist() == wanted["item_id"].to_pylist()
        assert np.repeat(data.user_ids, np.diff(data.offsets)).tolist() == wanted["user_id"].to_pylist()
    data.save(tmp_path / "data")
    assert prepared.load(tmp_path / "data") == data


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        (["7", "8"], [7, 8]),
        (["7", "007"], ["007", "7"]),
        (["7.0", "8.0"], [7, 8]),
        (["7.0", "7"], ["7", "7.0"]),
        (["7\n1,NA", "x"], ["7", "NA", "x"]),
        (["7", "NA"], [7]),
    ],
)
def test_the_whole_column_decides_what_its_ids_are(tmp_path, files, wanted):
    for number, items in enumerate(files):
        (tmp_path / f"{number}.csv").write_text(f"user,item\n1,{items}\n")
    assert prepare(ReadRequest(tmp_path)).item_ids.to_pylist() == wanted


def test_times_written_as_integers_in_one_chunk_and_decimals_in_another_are_one_column():
    log = pa.table({"user": [1, 1, 1], "item": [1, 2, 3], "time": ["10", "9.5", "9"]})
    assert in_chunks(log, 1).item.tolist() == [2, 1, 0]
    with pytest.raises(UserError, match="different ways"):
        in_chunks(log.set_column(2, "time", [["1", "2", "2024-01-01"]]), 1)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=600), st.floats(0, 0.999), st.integers(0, 30))
def test_selection_in_chunks_equals_sorting(values, share, most):
    values = np.array(values) ** 2 + np.arange(len(values)) % 7
    index = int(share * len(values))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time_selection, "CHUNK_SIZE", 5)
        patch.setattr(arrays, "CHUNK_SIZE", 5)
        assert time_selection.nth(pa.array(values), index).as_py() == np.sort(values)[index]
        assert arrays.largest(values, most).tolist() == np.argsort(-values, kind="stable")[:most].tolist()


def test_ids_at_the_ends_of_64_bits_are_found_from_text():
    known = pa.array([5, 2**64 - 1], pa.uint64())
    wanted = pa.array([str(2**64 - 1), str(2**64), "-5", "5"])
    assert ids.IdIndex(known).find(wanted).tolist() == [1, -1, -1, 0]
