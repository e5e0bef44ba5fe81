"""The command line, from a user's first command to their mistakes."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from distgrow.config import Settings, reference
from distgrow.storage.settings_files import read_settings

ROOT = Path(__file__).parents[1]


def test_from_a_csv_to_recommendations_in_its_own_ids(command, shop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = pd.read_parquet(shop)
    log.assign(item_id=log.item_id.map("{:05d}".format)).to_csv("events.csv", index=False)
    status, out, _ = command("prepare", "events.csv", "--out", "data", "--json")
    assert status == 0
    assert json.loads(out).items() >= {"events": len(log), "users": 1200, "items": 300}.items()

    Path("small.yaml").write_text("model:\n  layers: 1\ntrain: {epochs: 9, lr: 4e-3}\n")
    status, out, err = command("train", "data", "--out=run", "--config=small.yaml", "--set", "train.epochs=4")
    assert status == 0
    assert out.splitlines()[-1] == "Next: distgrow evaluate run"
    assert "targets/s" in err and "left" in err

    report = json.loads(command("evaluate", "run", "--json")[1])
    low, high = report["ci95"]["ndcg@10"]
    assert report["baselines"]["popularity"]["ndcg@10"] < low < report["ndcg@10"] < high
    assert "transitions" in command("evaluate", "run")[1]

    for users in ("user_id\n5\n3\n", "5\n3\n"):
        Path("users.txt").write_text(users)
        for name in ("top.csv", "top.parquet"):
            assert command("recommend", "run", "--users", "users.txt", "-k", 2, "--out", name)[0] == 0
        top = pd.read_parquet("top.parquet")
        assert top.user_id.tolist() == [5, 5, 3, 3]
        assert top.item_id.str.fullmatch(r"00\d\d\d").all()
        assert pd.read_csv("top.csv", dtype=str).item_id.tolist() == top.item_id.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.csv --out new", "No file was found at missing.csv"),
        ("train {shop} --out new --item-column sku", "no column 'sku'"),
        ("train empty.csv --out new", "no events"),
        ("train tiny.csv --out new", "too small"),
        ("train {shop} --out new --set train.epoch=1", "Did you mean 'train.epochs'?"),
        ("train {shop} --out new --set dim=8", "Did you mean 'model.dim'?"),
        ("train {shop} --out new --set model.dim=big", "model.dim must be a whole number"),
        ("train {shop} --out new --set model.history=1000000", "model.history may be at most 4,096"),
        ("train {shop} --out new --set model.head=best", "one of consistent, ratio"),
        ("train {shop} --out new --set fading.rank=301", "only 300 items"),
        ("train {shop} --out new --set seed", "KEY=VALUE"),
        ("train {shop} --out new --config missing.yaml", "missing.yaml"),
        ("train {shop} --out new --workers 0", "at least 1"),
        ("train {shop} --out new --workers 99 --set train.device=cuda", "99 GPU workers"),
        ("train {shop} --out new --split leave-one-out --keep-seen", "always drops seen items"),
        ("train {shop} --out new --split given", "needs --valid"),
        ("train {shop} --out tiny.csv", "not a run folder"),
        ("train {shop}", "--out"),
        ("train {shop} --out new --min-user-events 2.5", "'2.5' is not a whole number"),
        ("train {shop} --out new --keep-seen --drop-seen", "not allowed with"),
        ("tune {shop} --out new --time soon", "not a time such as 90s"),
        ("prepare {shop} --out .", "not prepared data"),
        ("evaluate new", "not a run folder"),
        ("recommend {run} --out top.csv", "one of the arguments --all --users --history is required"),
        ("recommend {run} --all --out top.txt", "ends in .parquet or .csv"),
        ("recommend {run} --all -k 0 --out top.csv", "at least 1"),
        ("recommend {run} --users missing.csv --out top.csv", "No file was found"),
        ("export {run} --items items.csv", "ends in .parquet"),
    ],
)
def test_a_mistake_gives_one_message_and_writes_nothing(
    command, shop, trained, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    Path("empty.csv").write_text("user,item,time\n")
    Path("tiny.csv").write_text("user,item,time\n1,a,1\n1,b,2\n")
    status, out, err = command(*arguments.format(shop=shop, run=trained).split())
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert err.count("distgrow: ") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty.csv", "tiny.csv"]


@pytest.mark.parametrize(
    ("arguments", "unloaded"),
    [
        ("--help", "numpy torch pyarrow ray deepspeed"),
        ("recommend {run} --all --out top.csv", "ray deepspeed faiss"),
    ],
)
def test_light_commands_load_no_heavy_library(trained, tmp_path, arguments, unloaded):
    command = [sys.executable, "-X", "importtime", "-m", "distgrow", *arguments.format(run=trained).split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "distgrow.cli" in loaded
    assert not loaded & set(unloaded.split())


def test_a_uris_secrets_are_not_printed(command, monkeypatch):
    monkeypatch.setattr("distgrow.api.apply_reranker", lambda *arguments, **options: 3)
    uri = "s3://key:secret@bucket/top.csv?token=secret"
    _, out, _ = command("rerank", "apply", "run", "lists.csv", "--out", uri)
    assert out == "Wrote 3 rows to s3://bucket/top.csv.\n"
    status, _, err = command("settings", uri)
    assert status == 2
    assert "s3://bucket/top.csv" in err and "secret" not in err


def test_the_documented_settings_are_the_real_ones():
    assert reference() in (ROOT / "docs" / "settings.md").read_text()


@pytest.mark.parametrize(
    "path",
    [path for path in sorted((ROOT / "jobs").rglob("*.yaml")) if path.stem not in ("space", "runtime-env")],
    ids=lambda path: path.name,
)
def test_ready_made_settings_are_valid(path):
    assert Settings().updated(read_settings(path)) != Settings()
