"""Runs as a release wrote them, with the lists that it gave. Never write these folders again."""

import json
import shutil
from pathlib import Path

import pyarrow.csv
import pytest
import torch

import distgrow
from distgrow.data.prepared import read_table
from distgrow.data.synthetic import shop_log
from distgrow.retrieval.run import Run
from distgrow.storage import tensors
from distgrow.storage.migrations import weights as migrated
from distgrow.training import checkpoint
from distgrow.training.checkpoint import read_state

STORED = Path(__file__).parent / "stored"
NAMES = [
    "format-1-consistent",
    "format-1-ratio",
    "format-2-consistent",
    "format-2-ratio",
    "format-3-consistent",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_gives_the_lists_that_it_gave(name):
    found, then = distgrow.load(STORED / name).recommend(k=3), pyarrow.csv.read_csv(STORED / f"{name}.csv")
    assert found["item_id"].to_pylist() == then["item_id"].to_pylist()
    assert found["score"].to_pylist() == pytest.approx(then["score"].to_pylist(), abs=1e-3)


def test_a_stored_reranker_gives_the_order_that_it_gave():
    reranker = distgrow.load(STORED / "format-3-reranker")
    lists = read_table(STORED / "format-3-reranker" / "data" / "lists.arrow")
    assert reranker.used and reranker.apply(lists) == pyarrow.csv.read_csv(STORED / "format-3-reranker.csv")


def test_a_run_of_format_2_resumes_and_can_be_continued(tmp_path):
    run = shutil.copytree(STORED / "format-2-consistent", tmp_path / "run")
    distgrow.train(run / "data", run, Run(run).settings.flat() | {"train.max_steps": 25})
    assert read_state(Run(run)).step == 25
    log = shop_log(200, 70)
    assert (
        len(distgrow.train(log, tmp_path / "next", from_run=STORED / "format-2-ratio").recommend([1])) == 10
    )


@pytest.mark.parametrize("head", ["consistent", "ratio"])
def test_the_command_that_began_a_run_of_format_1_trains_it_on_and_adds_the_memory(tmp_path, head):
    run = shutil.copytree(STORED / f"format-1-{head}", tmp_path / "run")
    model = {"dim": 12, "heads": 2, "layers": 1, "head": head}
    distgrow.train(run / "data", run, {"model": model, "fading.kind": "adaptive", "train.max_steps": 25})
    assert read_state(Run(run)).step == 25 and "used" in Run(run).rescorer_report()


@pytest.mark.parametrize("name", [*NAMES, "format-3-reranker"])
def test_a_flat_optimizer_state_is_cut_at_the_right_parameters(name):
    """Each parameter's part of the old vector is found by the order in which the release built them."""
    run = Run(STORED / name)
    folder = checkpoint.folder_of(run, 20)
    weights = tensors.Mapped(folder / "dense.safetensors")
    flat = tensors.Mapped(folder / "optimizer.safetensors")
    state = migrated.optimizer_state(flat, weights, folder / "shards.json")
    now = dict(zip(weights, checkpoint.dense_weights(folder, folder / "shards.json"), strict=True))
    order = json.loads((STORED / "parameters.json").read_text())[name]
    for old, moment in (("mean", "exp_avg"), ("variance", "exp_avg_sq")):
        joined = torch.cat([state[f"{moment}.{now[each]}"].flatten() for each in order])
        assert torch.equal(joined, flat[old])
