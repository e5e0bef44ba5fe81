"""Prepared data of formats 1 to 3 opens whole, and can be trained on and added to."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import distgrow
from distgrow import UserError
from distgrow.data import prepared
from distgrow.data.preparing import Executor, ReadRequest, precedent_of, prepare
from distgrow.data.synthetic import shop_log
from distgrow.data.updating import updated
from tests.data.logs import by_user, read

STORED = Path(__file__).parents[1] / "storage" / "stored"
RUNS = ["format-1-consistent", "format-2-ratio", "format-3-consistent"]
BRIEF = {"train.max_steps": 2, "model.memory": False}
OLD = pd.DataFrame({"user": [1, 1, 2], "item": [7, 8, 7], "ts": [1, 2, 3]})
NEW = pd.DataFrame({"user": [1, 2], "item": [9, 8], "ts": 4, "event": "buy"})


def as_format_3(folder, notes, dropped_rows=0):
    """Give prepared data the manifest that format 3 would have written."""
    manifest = {"format": 3, "dropped_rows": dropped_rows, "notes": notes}
    (folder / "prepared.json").write_text(json.dumps(manifest))
    return prepared.load(folder)


def update(old, log, **options):
    return updated(old, ReadRequest(log, **options), Executor())


@pytest.mark.parametrize("name", RUNS)
def test_stored_data_opens_with_the_same_events_and_ids_and_trains(tmp_path, name):
    folder = shutil.copytree(STORED / name / "data", tmp_path / "data")
    manifest = json.loads((folder / "prepared.json").read_text())
    fingerprint = json.loads((STORED / name / "run.json").read_text())["data"]

    data = prepared.load(folder)
    assert data.fingerprint == fingerprint
    for table in ("events", "users", "items"):
        assert getattr(data, table) == pa.ipc.open_file(folder / f"{table}.arrow").read_all()
    assert data.notes.keys() == prepared.empty_notes().keys()
    for key in manifest.keys() - {"format", "notes"}:
        assert data.summary()[key] == manifest[key]

    model = distgrow.train(folder, tmp_path / "run", BRIEF)
    assert prepared.load(tmp_path / "run" / "data").fingerprint == fingerprint
    recommended = model.recommend([data.user_ids[0].as_py()], k=3)["item_id"].to_pylist()
    assert len(recommended) == 3 and set(recommended) <= set(data.item_ids.to_pylist())
    assert (folder / "prepared.json").read_bytes() == (STORED / name / "data" / "prepared.json").read_bytes()


def test_earlier_data_loses_its_duplicates_but_its_own_run_resumes_with_them(tmp_path, monkeypatch):
    log = shop_log(200, 150, 10).to_pandas()
    twice = pd.concat([log, log]).assign(event="view")
    prepare(ReadRequest(twice), keep_duplicates=True).save(tmp_path / "data")
    old = as_format_3(tmp_path / "data", {})
    assert len(old.item) == len(twice) and old.type is None
    assert read(tmp_path / "data") == read(log)

    with monkeypatch.context() as patch:
        patch.setattr("distgrow.api.data.keeps_duplicates", lambda folder: True)
        distgrow.train(twice, tmp_path / "run", BRIEF)
    as_format_3(tmp_path / "run" / "data", {})
    for steps, source in ((3, twice), (4, tmp_path / "data")):
        model = distgrow.train(source, tmp_path / "run", BRIEF | {"train.max_steps": steps})
        assert model.run.data.fingerprint == old.fingerprint


def test_a_filter_whose_value_was_not_recorded_is_asked_for_even_after_a_copy(tmp_path):
    read(OLD).save(tmp_path / "data")
    old = as_format_3(tmp_path / "data", {"filtered": {"of other types": 3, "rated too low": 0}})
    old.save(tmp_path / "copy")
    for data in (old, prepared.load(tmp_path / "copy")):
        with pytest.raises(UserError, match="filtered with --event-types"):
            update(data, NEW)
        assert by_user(update(data, NEW, event_types="buy")) == {1: [7, 8, 9], 2: [7, 8]}


def test_what_format_3_only_implied_is_inherited(tmp_path):
    read(OLD).save(tmp_path / "data")
    old = as_format_3(tmp_path / "data", {"filtered": {"repeats": 0}, "dates": "day-first"}, dropped_rows=2)
    assert by_user(update(old, NEW.assign(item=8))) == {1: [7, 8], 2: [7, 8]}
    assert precedent_of(old).time_format == "day-first"
    assert old.summary()["dropped"] == {"no user or no item": 2}
