"""The reranker through the command line, the launcher and a recommender."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import distgrow
from benchmarks.rerank.generated import World
from distgrow.data.histories import Histories
from distgrow.data.synthetic import shop_log
from distgrow.errors import Interrupted
from distgrow.rerank.storage import StoredLists
from distgrow.retrieval.first_stage import RetrievalStage
from distgrow.retrieval.pipeline import Pipeline
from distgrow.retrieval.run import Run
from distgrow.serving.handler import Handler
from distgrow.serving.requests import RecommendRequest
from distgrow.training import loop
from tests.launch.commands import weights

SMALL = {"model.dim": 16, "train.max_steps": 60}


def logged(count, seed, length=4, size=4):
    """Generated lists, as a user's file has them."""
    frame = World(items=30).log(count, length, size, seed).to_pandas()
    frame = frame.rename(columns={"list": "list_id", "feedback": "clicked"})
    return frame.assign(item=frame.item.map("{:03d}".format))


def mean_utility(lists):
    """Of lists of three, in the world that `logged` draws from."""
    return World(30).utility(lists.item.astype(int).to_numpy().reshape(-1, 3)).mean()


def test_from_a_csv_of_lists_to_better_lists(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logged(4000, 0, length=3, size=5).to_csv("lists.csv", index=False, sep=";")
    test = logged(2000, 1, length=3, size=5)
    test.to_parquet("test.parquet")
    status, out, _ = command(
        "rerank", "train", "lists.csv", "--out", "run", "--set=model.dim=16", "--set=train.max_steps=150"
    )
    assert status == 0
    assert "It beats the starting order" in out

    report = json.loads(command("rerank", "evaluate", "run", "test.parquet", "--json")[1])
    gain = report["ndcg@3"] - report["start"]["ndcg@3"]["mean"]
    assert report["gain"]["ndcg@3"]["mean"] == pytest.approx(gain)
    assert "starting order" in command("rerank", "evaluate", "run", "test.parquet")[1]

    def applied(lists):
        lists.to_csv("new.csv", index=False)
        assert command("rerank", "apply", "run", "new.csv", "--out", "ordered.parquet")[0] == 0
        return pd.read_parquet("ordered.parquet").sort_values(["list_id", "position"], ignore_index=True)

    ordered = applied(test)
    shuffled_without_feedback = test.drop(columns="clicked").sample(frac=1, random_state=0)
    assert applied(shuffled_without_feedback).equals(ordered)
    assert list(ordered) == ["list_id", "position", "item"]
    assert len(ordered) == 3 * 2000
    own_candidates = ordered.merge(test, on=["list_id", "item"]).drop_duplicates(["list_id", "item"])
    assert len(own_candidates) == len(ordered)
    assert mean_utility(ordered) > 1.15 * mean_utility(test.dropna())

    for arguments, message in (
        ("evaluate run", "holds a reranker, not a recommender"),
        ("recommend run --all --out top.csv", "holds a reranker"),
        ("rerank evaluate run new.csv", "no feedback column"),
        ("rerank train test.parquet --out run", "other data"),
        ("rerank train lists.csv --out other --position-column slot", "no column 'slot'"),
    ):
        status, _, error = command(*arguments.split())
        assert status == 2
        assert message in error


def test_a_reranker_that_does_not_help_says_so_and_keeps_the_order(command, tmp_path):
    lists = logged(200, 0)
    lists.assign(clicked=lists.position == 1).to_csv(tmp_path / "lists.csv")
    _, out, _ = command(
        "rerank", "train", tmp_path / "lists.csv", "--out", tmp_path / "run", "--set=train.max_steps=5"
    )
    assert "does not beat the starting order" in out
    assert distgrow.load(tmp_path / "run").apply(lists)["item"].to_pylist() == lists.item.tolist()


def test_a_stopped_reranker_resumes_to_the_same_weights(tmp_path, monkeypatch):
    lists = logged(300, 0)
    distgrow.train_reranker(lists, tmp_path / "whole", SMALL)
    advance = loop._Loop.advance

    def ask_to_stop_and_advance(self, steps):
        self.run.stop_request.touch()
        return advance(self, steps)

    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="step 10"):
        patch.setattr(loop._Loop, "advance", ask_to_stop_and_advance)
        distgrow.train_reranker(lists, tmp_path / "broken", SMALL)
    distgrow.train_reranker(lists, tmp_path / "broken", SMALL)
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.fixture(scope="module")
def own_lists(trained):
    """The recommender's own lists of five, long after its log. People click the odd products."""
    shown = distgrow.load(trained).recommend(k=5).to_pandas().rename(columns={"rank": "position"})
    return shown.drop(columns="score").assign(
        list_id=shown.user_id, clicked=shown.item_id % 2, time=2 * 10**9
    )


@pytest.fixture(scope="module")
def second_stage(trained, own_lists, tmp_path_factory):
    """The folder of a reranker whose first stage has been deleted since."""
    folder = tmp_path_factory.mktemp("stages")
    first = shutil.copytree(trained, folder / "first")
    distgrow.fit_reranker(own_lists, folder / "second", SMALL | {"train.max_steps": 150}, from_run=first)
    shutil.rmtree(first)
    return folder / "second"


def test_a_second_stage_starts_from_the_firsts_scores_and_vectors(trained, own_lists, second_stage):
    run = Run(trained)
    stored_events = run.data.whole_histories()[:3]
    histories = Histories.packed(stored_events.events(), stored_events.lengths)  # a reranker gives no times
    wanted = RetrievalStage(run).scores(histories, own_lists.item_id.to_numpy()[:15].reshape(3, 5))
    stored = StoredLists(Run(second_stage).data_folder)
    assert stored.table["score"].to_numpy()[:15] == pytest.approx(wanted.ravel(), abs=1e-3)
    assert (stored.start[3:303].float().norm(dim=1) > 0).all()
    assert distgrow.load(second_stage).used


@pytest.mark.parametrize(("time", "warns"), [(1_600_000_000, True), (2 * 10**9, False)])
def test_lists_that_the_first_stage_may_have_learned_give_a_warning(
    trained, own_lists, tmp_path, caplog, time, warns
):
    distgrow.fit_reranker(own_lists.assign(time=time), tmp_path, {"train.max_steps": 1}, from_run=trained)
    assert ("give them away" in caplog.text) == warns


def test_the_two_stages_join(trained, own_lists, second_stage, command, tmp_path):
    out = tmp_path / "top.parquet"
    assert command("recommend", trained, "--all", "-k", 7, "--rerank", second_stage, "--out", out)[0] == 0
    top = pd.read_parquet(out)
    plain = distgrow.load(trained).recommend(k=7).to_pandas()
    # Only the first five change places, and they keep their scores.
    assert len(top.merge(plain, on=["user_id", "item_id", "score"])) == len(plain)
    assert top[top["rank"] > 5].equals(plain[plain["rank"] > 5])
    assert top[top["rank"] == 1].item_id.mod(2).mean() > 0.9
    assert plain[plain["rank"] == 1].item_id.mod(2).mean() < 0.7

    applied = distgrow.load(second_stage).apply(own_lists.drop(columns="clicked"))
    assert np.mean(applied["item"].to_numpy() == top[top["rank"] <= 5].item_id.to_numpy()) > 0.99

    handler = Handler(Pipeline(Run(trained), Run(second_stage)))
    served = handler(
        [RecommendRequest(user=4, k=7), RecommendRequest(user="new", k=7), RecommendRequest(history=[3], k=2)]
    )
    assert served[0]["items"] == top[top.user_id == 4].item_id.tolist()
    assert [len(answer["items"]) for answer in served] == [7, 7, 2]


def test_a_token_level_reranker_chooses_among_more_than_it_shows(trained, tmp_path):
    item = np.random.default_rng(0).random((1500, 300)).argsort(1)[:, :6].ravel()
    position = np.tile([1, 2, 3, np.nan, np.nan, np.nan], 1500)
    lists = pd.DataFrame(
        {"list_id": np.arange(1500).repeat(6), "position": position, "item": item, "clicked": item < 150}
    )
    distgrow.fit_reranker(lists, tmp_path, SMALL | {"train.max_steps": 150})
    joined = distgrow.load(trained, rerank=tmp_path)
    candidates = distgrow.load(trained).recommend(k=6).to_pandas()
    chosen = joined.recommend(k=3).to_pandas()
    both = chosen.merge(candidates, on=["user_id", "item_id"], suffixes=("", "_before"))
    assert len(both) == 3 * 1200
    assert both.rank_before.max() == 6
    assert (chosen.item_id < 150).mean() > (candidates.item_id < 150).mean()
    assert len(joined.recommend(history=shop_log(10, 300), items=[1, 2], keep_seen=True)) == 20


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
