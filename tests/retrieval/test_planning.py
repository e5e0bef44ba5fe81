import json

import numpy as np
import pyarrow as pa
import pytest

import distgrow
from distgrow.config import requested
from distgrow.data.sizes import Sizes
from distgrow.data.synthetic import shop_log
from distgrow.launch import worker_group
from distgrow.retrieval import defaults, planning
from distgrow.retrieval.run import Run
from tests.rescoring import small

GIB = 1 << 30


def test_a_plan_shares_the_table_out_and_its_traffic_ignores_the_catalog(command):
    arguments = "plan --items 5e7 --events 1_000_000_000 --workers 8 --set model.dim=64 --json"
    status, out, _ = command(*arguments.split())
    assert status == 0
    plan = json.loads(out)
    assert plan["table"] == pytest.approx(5e7 / 8 * (2 * 64 + 8), rel=0.06)
    assert plan["memory"] > plan["table"]
    small_catalog = distgrow.plan(None, {"model.dim": 64}, items=10**5, events=10**9, workers=8)
    assert plan["sent_per_target"] == small_catalog["sent_per_target"] > 0


def test_a_plan_is_printed_in_units_that_people_read(command):
    _, out, _ = command("plan", "--items", "1e9", "--events", "1e10", "--workers", "64")
    assert "GiB" in out


def test_catching_up_is_a_stage_that_nearly_doubles_the_run_folder():
    sizes = {"items": 10**7, "events": 10**8}
    default = distgrow.plan(None, {}, **sizes)
    without = distgrow.plan(None, {"data.catch_up": False}, **sizes)
    assert default["stages"].keys() - without["stages"].keys() == {"catching up"}
    assert 1.7 < default["storage"] / without["storage"] < 2
    assert "catching up" not in distgrow.plan(None, {"data.split": "time"}, **sizes)["stages"]


def test_a_plan_of_prepared_data_counts_its_times_and_its_item_vectors(tmp_path):
    log = shop_log(50, 50)
    vectors = pa.table({"item_id": np.arange(50), "embedding": list(np.eye(50))})
    distgrow.prepare(log.drop_columns("timestamp"), tmp_path / "bare")
    distgrow.prepare(log, tmp_path / "full", item_vectors=vectors)
    bare, full = (distgrow.plan(tmp_path / name, items=10**7, events=10**8) for name in ("bare", "full"))
    assert full["mapped"] - bare["mapped"] == 8 * 10**8 + 2 * 50 * 10**7
    assert full["storage"] > bare["storage"]


def test_a_run_folder_is_no_larger_than_planned_and_at_least_half_as_large(trained):
    run = Run(trained)
    sizes = Sizes.of(run.split.training(run.data), len(run.data.items))
    dense_weights = ("dense.safetensors", "optimizer.safetensors")  # they do not grow with the log
    files = [*trained.rglob("*.safetensors"), *trained.rglob("*.arrow")]
    stored = sum(file.stat().st_size for file in files if file.name not in dense_weights)
    assert 0.5 < stored / planning.estimate(sizes, run.settings, 1).storage < 1


def test_the_plan_knows_about_how_many_inputs_the_gate_has():
    model = small.with_every_source(small.network_with_unknown_items({"data.keep_seen": True}))
    planned = planning.GATE_INPUTS + planning.CONTENT_INPUTS
    assert model.gate.weight.shape[1] == pytest.approx(planned, rel=0.25)


def test_everything_that_a_refusal_names_would_fit():
    sizes = Sizes(items=10**8, events=3 * 10**8, users=10**7)
    settings = defaults.for_sizes(requested({"table.format": "fp32"}), sizes)
    with pytest.raises(distgrow.UserError) as refusal:
        planning.check(sizes, settings, 1, "cpu", 30 * GIB)
    refusal.match(r"needs 5\d\.\d GiB of memory and can have 30\.0 GiB")
    refusal.match("with --set table.format=bf16, or with --set table.place=disk, or with 2 workers")
    assert planning.fits(sizes, settings, 2, "cpu", 30 * GIB)
    for change in ({"table.format": "bf16"}, {"table.place": "disk"}):
        assert planning.fits(sizes, settings.updated(change), 1, "cpu", 30 * GIB)


def test_a_job_that_cannot_fit_is_refused_before_anything_is_written(command, shop, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_group, "host_bytes", lambda: 100 << 20)
    status, _, error = command("train", shop, "--out", tmp_path / "run", "--set", "train.device=cpu")
    assert status == 2
    assert "cannot fit" in error
    assert not list(tmp_path.iterdir())
