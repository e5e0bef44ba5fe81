"""Two workers catch up, evaluate and recommend as one does, with baskets, event types and an item table."""

import json

import pandas as pd
import pytest
import torch

import distgrow
from distgrow.config import flatten
from distgrow.retrieval.run import Run
from tests import seeded
from tests.launch import together
from tests.launch.commands import events, weights

pytestmark = pytest.mark.slow


def headlines(report):
    """NDCG@10 of the model, its network and each rule, over all visits and over each part of them."""
    return {key: value for key, value in flatten(report) if key.endswith("ndcg@10") and "ci95" not in key}


@pytest.mark.parametrize("case", ["caught-up", "caught-up-ratio"])
def test_they_deliver_the_model_that_one_worker_delivers(on_two_workers, case, tmp_path):
    run = Run(on_two_workers / case)
    assert [start["workers"] for start in events(run.path, "start")] == [2]
    assert run.delivered is not run
    assert run.delivered.rescorer_report()["used"]

    wanted = seeded.train(case, tmp_path / "run").recommend(k=5)["item_id"].to_numpy()
    found = distgrow.load(run.path).recommend(k=5)["item_id"].to_numpy()
    dense = [weights(path / "caught-up")["dense.safetensors"] for path in (run.path, tmp_path / "run")]
    torch.testing.assert_close(*dense, rtol=1e-3, atol=1e-3)
    assert (found == wanted).mean() >= 0.96  # rounding may swap two items that all but tie


def test_they_give_the_lists_that_one_worker_gives(on_two_workers):
    wanted = distgrow.load(on_two_workers / "caught-up").recommend(**together.request()).to_pandas()
    assert (wanted.item_id >= 1000).any()
    pd.testing.assert_frame_equal(pd.read_parquet(on_two_workers / "lists.parquet"), wanted, atol=1e-4)


def test_they_give_the_report_that_one_worker_gives(on_two_workers):
    found = json.loads((on_two_workers / "report.json").read_text())
    wanted = distgrow.evaluate(on_two_workers / "caught-up", workers=1)
    assert found["visits"] == wanted["visits"]
    assert headlines(found) == pytest.approx(headlines(wanted), abs=1e-3)


def test_they_score_later_events_as_one_worker_does(on_two_workers):
    later = seeded.typed_baskets(seed=1).to_pandas().query("user_id < 60")
    later.timestamp += 365 * 86_400
    options = {"test": later, "against": on_two_workers / "caught-up-ratio"}
    found = distgrow.evaluate(on_two_workers / "caught-up", workers=2, **options)
    wanted = distgrow.evaluate(on_two_workers / "caught-up", workers=1, **options)
    assert found["visits"] == wanted["visits"] > 100
    assert headlines(found) == pytest.approx(headlines(wanted), abs=1e-3)
