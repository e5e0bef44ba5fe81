"""Whole runs in this process: resuming, refusing, diverging and stopping early."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import distgrow
from distgrow.config import Settings
from distgrow.distributed.communicator import Communicator
from distgrow.errors import Interrupted
from distgrow.retrieval import defaults, tasks
from distgrow.retrieval.run import Run
from distgrow.storage import tensors
from distgrow.training import loop
from distgrow.training.checkpoint import State, read_state
from distgrow.training.context import WorkerContext
from distgrow.training.schedule import Schedule
from tests.launch.commands import NETWORK_SETTINGS, events, weights

SHORT = {"train.max_steps": 40, "train.device": "cpu"}
SHORT_NETWORK = SHORT | NETWORK_SETTINGS


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file() and file.name != ".lock"}


@pytest.mark.parametrize("head", [{}, {"model.head": "ratio", "fading.kind": "adaptive", "fading.steps": 2}])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(shop, tmp_path, monkeypatch, head):
    settings = SHORT | head | {"model.memory": False}
    distgrow.train(shop, tmp_path / "whole", settings)
    advance = loop._Loop.advance

    def request_stop_and_advance(self, steps):
        self.run.stop_request.touch()
        return advance(self, steps)

    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="step 10"):
        patch.setattr(loop._Loop, "advance", request_stop_and_advance)
        distgrow.train(shop, tmp_path / "broken", settings)
    distgrow.train(shop, tmp_path / "broken", settings)
    for model in (".", "caught-up"):
        wanted = weights(tmp_path / "whole" / model)
        torch.testing.assert_close(weights(tmp_path / "broken" / model), wanted, atol=0, rtol=0)


def test_each_validation_is_reported_to_the_launcher_with_the_loss(shop, tmp_path):
    distgrow.train(shop, tmp_path / "run", SHORT_NETWORK)
    run = Run(tmp_path / "run")
    run.settings = run.settings.updated({"train.max_steps": 50})
    reports = []
    context = WorkerContext(report=reports.append)
    loop.train(run, Communicator(), tasks.task_of(run), context, extra_validations=[90])
    assert [(report["step"], report["percent"]) for report in reports] == [(45, 90), (50, 100)]
    assert reports[-1]["loss"] == events(run.path, "progress")[-1]["loss"]
    assert reports[-1]["score"] == reports[-1]["ndcg@10"] == events(run.path, "validation")[-1]["score"]


def test_held_out_events_change_nothing_that_is_learned(shop, tmp_path):
    log = pq.read_table(shop).to_pandas()
    held_out = log.groupby("user_id").tail(2).index
    changed = log.copy()
    changed.loc[held_out, "item_id"] = log.loc[held_out, "item_id"].to_numpy()[::-1]
    one = tmp_path / "one"
    other = tmp_path / "other"
    distgrow.train(log, one, SHORT_NETWORK | {"data.split": "leave-one-out"})
    distgrow.train(changed, other, SHORT_NETWORK | {"data.split": "leave-one-out"})
    torch.testing.assert_close(weights(one), weights(other), atol=0, rtol=0)
    assert Run(one).tree_file.read_bytes() == Run(other).tree_file.read_bytes()


@pytest.mark.parametrize("kind", ["pointwise", "pairwise", "hybrid", "adaptive"])
@pytest.mark.parametrize("rank", [1, 12])
def test_the_ratio_head_learns(shop, tmp_path, kind, rank):
    settings = {"model.head": "ratio", "fading": {"kind": kind, "rank": rank, "steps": 5}, "train.epochs": 10}
    distgrow.train(shop, tmp_path / "run", settings | NETWORK_SETTINGS)
    report = distgrow.evaluate(tmp_path / "run")
    assert report["network"]["hr@10"] > 1.3 * report["baselines"]["popularity"]["hr@10"]


def test_other_data_or_settings_are_refused_and_change_nothing(shop, trained):
    before = contents(trained)
    same = {"train.epochs": 8, "data.keep_seen": False}
    with pytest.raises(distgrow.UserError, match=r"model\.dim is 64 there and 32 here"):
        distgrow.train(shop, trained, same | {"model.dim": 32})
    with pytest.raises(distgrow.UserError, match="other data"):
        distgrow.train(pq.read_table(shop).slice(1), trained, same)
    with pytest.raises(distgrow.UserError, match="is not a run folder"):
        distgrow.train(shop, trained.parent)
    distgrow.train(shop, trained, same)
    assert contents(trained) == before


def test_divergence_never_reaches_a_checkpoint(shop, tmp_path, monkeypatch):
    distgrow.train(shop, tmp_path / "run", SHORT_NETWORK)
    before = contents(tmp_path / "run" / "checkpoints")
    monkeypatch.setattr(Schedule, "rate", lambda self: float("nan"))
    for steps in (41, 90):  # one bad step shows only in the weights; more show in the loss
        with pytest.raises(distgrow.UserError, match=r"NaN.*checkpoint of step 40 is unharmed"):
            distgrow.train(shop, tmp_path / "run", SHORT_NETWORK | {"train.max_steps": steps})
    assert contents(tmp_path / "run" / "checkpoints") == before


def test_a_checkpoint_that_fails_halfway_costs_nothing(shop, tmp_path, monkeypatch):
    expected = distgrow.train(shop, tmp_path / "run", SHORT).recommend([1])
    write = tensors.write

    def fill_up(path, content):
        if path.name == "dense.safetensors":
            raise distgrow.UserError("No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(distgrow.UserError, match="No space"):
        patch.setattr(tensors, "write", fill_up)
        distgrow.train(shop, tmp_path / "run", SHORT | {"train.max_steps": 45})
    assert distgrow.load(tmp_path / "run").recommend([1]) == expected
    distgrow.train(shop, tmp_path / "run", SHORT | {"train.max_steps": 45})
    assert read_state(Run(tmp_path / "run")).step == 45


def test_a_run_works_after_it_is_moved_and_its_data_is_gone(shop, tmp_path):
    distgrow.prepare(shop, tmp_path / "data")
    expected = distgrow.train(tmp_path / "data", tmp_path / "run", SHORT).recommend()
    shutil.rmtree(tmp_path / "data")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert distgrow.load(moved).recommend() == expected
    assert distgrow.evaluate(moved)["hr@10"] > 0
    assert b"train/loss" in next((moved / "tensorboard").iterdir()).read_bytes()


def test_a_newer_format_and_a_damaged_file_are_named(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    for shard in run.glob("caught-up/checkpoints/*/rows-*"):
        shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(distgrow.UserError, match=r"rows-0-300\.safetensors is missing or damaged"):
        distgrow.load(run)
    (run / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(distgrow.UserError, match="has format 99"):
        distgrow.load(run)


def test_stale_validation_cools_the_rate_to_zero_and_keeps_the_best():
    schedule = Schedule(State(planned=10_000), patience=2)
    for step, score in ((100, 0.28), (200, 0.3), (300, 0.2), (400, 0.25)):
        assert schedule.end == 10_000
        schedule.state.step = step
        schedule.validated({"ndcg@10": score})
    assert schedule.state.best_step == 200
    assert 400 < schedule.end < 500
    assert schedule.rate() == 1
    schedule.state.step = schedule.end - 1
    assert 0 < schedule.rate() < 0.05


def test_a_slow_climb_outlasts_one_lucky_score():
    schedule = Schedule(State(planned=10_000), patience=8)
    for step in range(1, 40):
        luck = 0.005 if step == 10 else 0
        schedule.state.step = step
        schedule.validated({"ndcg@10": 0.16 + 0.0003 * step + luck})
    assert schedule.end == 10_000


def test_a_log_with_nothing_to_learn_stops_early(tmp_path):
    noise = torch.randint(200, (6000,), generator=torch.Generator().manual_seed(0))
    log = pa.table({"user": (torch.arange(6000) // 10).numpy(), "item": noise.numpy()})
    distgrow.train(log, tmp_path / "run", NETWORK_SETTINGS | {"train.epochs": 500})
    state = read_state(Run(tmp_path / "run"))
    assert state.best_step <= state.step < state.planned / 2


def test_a_resumed_run_keeps_its_length_and_shape_when_the_rules_for_defaults_differ(trained):
    run = Run(trained)
    stored = run.settings.updated({"train.epochs": 3, "model.dim": 8, "fading.kind": "hybrid"})
    asked = defaults.with_ties(Settings(), stored)
    assert defaults.resolve(asked, run.split.training(run.data), 300, stored) == stored
