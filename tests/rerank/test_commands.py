"""The reranker through the command line, the launcher and a recommender."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import distgrow
from benchmarks.rerank.generated import World
from distgrow.data.synthetic import shop_log
from distgrow.errors import Interrupted
from distgrow.rerank.storage import StoredLists
from distgrow.serving.requests import Handler, RecommendRequest
from distgrow.training import loop
from tests.launch.commands import weights

SMALL = {"model.dim": 16, "train.max_steps": 60}


def logged(count, seed, length=4, size=4):
    frame = (
        World(items=30)
        .log(count, length, size, seed)
        .to_pandas()
        .rename(columns={"list": "list_id", "feedback": "clicked"})
    )
    return frame.assign(item=frame.item.map("{:03d}".format))


def test_from_a_csv_of_lists_to_better_lists(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logged(4000, 0, 3, 5).to_csv("lists.csv", index=False, sep=";")
    (test := logged(2000, 1, 3, 5)).to_parquet("test.parquet")
    status, out, _ = command(
        "rerank", "train", "lists.csv", "--out", "run", "--set=model.dim=16", "--set=train.max_steps=150"
    )
    assert status == 0 and "It beats the starting order" in out
    report = json.loads(command("rerank", "evaluate", "run", "test.parquet", "--json")[1])
    assert report["gain"]["ndcg@3"]["mean"] == pytest.approx(
        report["ndcg@3"] - report["start"]["ndcg@3"]["mean"]
    )
    assert "starting order" in command("rerank", "evaluate", "run", "test.parquet")[1]

    for name, lists in (("one", test), ("two", test.drop(columns="clicked").sample(frac=1, random_state=0))):
        lists.to_csv("new.csv", index=False)
        assert command("rerank", "apply", "run", "new.csv", "--out", f"{name}.parquet")[0] == 0
    one, two = (
        pd.read_parquet(f"{name}.parquet").sort_values(["list_id", "position"], ignore_index=True)
        for name in ("one", "two")
    )
    assert one.equals(two) and list(one) == ["list_id", "position", "item"] and len(one) == 3 * 2000
    assert len(one.merge(test, on=["list_id", "item"]).drop_duplicates(["list_id", "item"])) == len(one)
    before, after = (
        World(30).utility(x.item.astype(int).to_numpy().reshape(-1, 3)).mean() for x in (test.dropna(), one)
    )
    assert after > 1.15 * before
    for arguments, message in (
        ("evaluate run", "holds a reranker, not a recommender"),
        ("recommend run --all --out top.csv", "holds a reranker"),
        ("rerank evaluate run new.csv", "no feedback column"),
        ("rerank train test.parquet --out run", "other data"),
        ("rerank train lists.csv --out other --position-column slot", "no column 'slot'"),
    ):
        status, _, error = command(*arguments.split())
        assert status == 2 and message in error


def test_a_reranker_that_does_not_help_says_so_and_keeps_the_order(command, tmp_path):
    lists = logged(200, 0)
    lists.assign(clicked=lists.position == 1).to_csv(tmp_path / "lists.csv")
    _, out, _ = command(
        "rerank", "train", tmp_path / "lists.csv", "--out", tmp_path / "run", "--set=train.max_steps=5"
    )
    assert "does not beat the starting order" in out
    assert distgrow.load(tmp_path / "run").apply(lists)["item"].to_pylist() == lists.item.tolist()


def test_a_stopped_reranker_resumes_to_the_same_weights(tmp_path, monkeypatch):
    distgrow.train_reranker(logged(300, 0), tmp_path / "whole", SMALL)
    advance = loop._Loop.advance
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="step 10"):
        patch.setattr(
            loop._Loop, "advance", lambda self, steps: self.run.stop_request.touch() or advance(self, steps)
        )
        distgrow.train_reranker(logged(300, 0), tmp_path / "broken", SMALL)
    distgrow.train_reranker(logged(300, 0), tmp_path / "broken", SMALL)
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_the_two_stages_join(trained, command, tmp_path, caplog):
    """The lists are a recommender's own, a day after its log, and people click the odd products."""
    first = shutil.copytree(trained, tmp_path / "first")
    model = distgrow.load(first)
    shown = model.recommend(k=5).to_pandas().rename(columns={"rank": "position"})
    lists = shown.drop(columns="score").assign(
        list_id=shown.user_id, clicked=shown.item_id % 2, time=2 * 10**9
    )
    reranker = distgrow.train_reranker(
        lists, tmp_path / "second", SMALL | {"train.max_steps": 150}, from_run=first
    )
    stored = StoredLists(reranker.run.data_folder)
    with torch.no_grad():
        wanted = model.scores(model.histories_of(np.arange(3)), shown.item_id.to_numpy()[:15].reshape(3, 5))
    assert reranker.used and stored.table["score"].to_numpy()[:15] == pytest.approx(wanted.ravel(), abs=1e-3)
    assert (stored.start[3:303].float().norm(dim=1) > 0).all() and "give them away" not in caplog.text
    distgrow.train_reranker(
        lists.assign(time=1_600_000_000), tmp_path / "leaky", {"train.max_steps": 1}, from_run=first
    )
    assert "give them away" in caplog.text

    shutil.rmtree(first)
    assert (
        command(
            "recommend",
            trained,
            "--all",
            "-k",
            7,
            "--rerank",
            reranker.run.path,
            "--out",
            tmp_path / "top.parquet",
        )[0]
        == 0
    )
    top, plain = pd.read_parquet(tmp_path / "top.parquet"), distgrow.load(trained).recommend(k=7).to_pandas()
    assert len(top.merge(plain, on=["user_id", "item_id", "score"])) == len(plain) and top[
        top["rank"] > 5
    ].equals(plain[plain["rank"] > 5])
    assert (
        top[top["rank"] == 1].item_id.mod(2).mean()
        > 0.9
        > 0.7
        > plain[plain["rank"] == 1].item_id.mod(2).mean()
    )
    applied = distgrow.load(reranker.run.path).apply(lists.drop(columns="clicked"))
    assert np.mean(applied["item"].to_numpy() == top[top["rank"] <= 5].item_id.to_numpy()) > 0.99
    served = Handler(distgrow.load(trained, rerank=reranker.run.path))(
        [RecommendRequest(user=4, k=7), RecommendRequest(user="new", k=7), RecommendRequest(history=[3], k=2)]
    )
    assert served[0]["items"] == top[top.user_id == 4].item_id.tolist() and [
        len(each["items"]) for each in served
    ] == [7, 7, 2]


def test_a_token_level_reranker_chooses_among_more_than_it_shows(trained, tmp_path):
    rng, log = np.random.default_rng(0), shop_log(10, 300)
    item, position = (
        rng.random((1500, 300)).argsort(1)[:, :6].ravel(),
        np.tile([1, 2, 3, np.nan, np.nan, np.nan], 1500),
    )
    lists = pd.DataFrame(
        {"list_id": np.arange(1500).repeat(6), "position": position, "item": item, "clicked": item < 150}
    )
    distgrow.train_reranker(lists, tmp_path, SMALL | {"train.max_steps": 150})
    plain, joined = distgrow.load(trained), distgrow.load(trained, rerank=tmp_path)
    six, three = (each.recommend(k=k).to_pandas() for each, k in ((plain, 6), (joined, 3)))
    assert (
        len(three.merge(six, on=["user_id", "item_id"])) == 3 * 1200
        and three.merge(six, on=["user_id", "item_id"]).rank_y.max() == 6
    )
    assert (three.item_id < 150).mean() > (six.item_id < 150).mean() and len(
        joined.recommend(history=log, items=[1, 2], keep_seen=True)
    ) == 20


def test_the_time_format_reaches_the_history_in_every_command(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lists = logged(100, 0)
    lists.assign(user=lists.list_id, time="03/04/2024").to_csv("lists.csv", index=False)
    pd.DataFrame({"user": range(100), "item": "007", "time": "01/02/2024"}).to_csv("log.csv", index=False)
    read = "lists.csv", "--history=log.csv", "--time-format=day-first"
    brief = "--set=model.dim=8", "--set=train.max_steps=2"
    assert command("rerank", "train", *read, "--out=run", *brief)[0] == 0
    assert command("rerank", "evaluate", "run", *read)[0] == 0
    assert command("rerank", "apply", "run", *read, "--out=ordered.csv")[0] == 0
    assert "--time-format" in command("rerank", "evaluate", "run", *read[:2])[2]
