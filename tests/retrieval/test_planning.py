import json

import pytest

import distgrow
from distgrow.config import requested
from distgrow.data.sizes import Sizes
from distgrow.launch import worker_group
from distgrow.retrieval import defaults, planning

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
