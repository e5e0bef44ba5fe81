"""Sweeps on a private Ray cluster."""

import csv
import os
import signal
import subprocess

import pytest

import distgrow
from distgrow.retrieval.run import Run
from distgrow.storage.settings_files import read_settings
from distgrow.training.checkpoint import read_state
from distgrow.tuning.sweep import RUNNING, Sweep
from tests.launch.commands import DISTGROW, events
from tests.rerank.test_commands import logged

# The rate that diverges comes early, and the one that learns nothing late, when there are others to beat.
SPACE = "train.lr: [1e30, 0.008, 0.002, 0.006, 1e-7]\ntrain.epochs: 10\ntrain.table_lr: 0\n"


def test_a_killed_sweep_resumes_prunes_survives_a_failure_and_leaves_an_ordinary_run(
    shop, tmp_path, wait_for, command
):
    (tmp_path / "space.yaml").write_text(SPACE)
    sweep, two_cores = (
        Sweep(tmp_path / "sweep"),
        os.environ | {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""},
    )
    arguments = [
        "tune",
        shop,
        "--out",
        sweep.path,
        "--space",
        tmp_path / "space.yaml",
        "--search=grid",
        "--set=train.batch=128",
    ]
    process = subprocess.Popen([*DISTGROW, *arguments], env=two_cores)
    wait_for(lambda: len(sweep.trials()) > 3 or process.poll() is not None)
    process.send_signal(signal.SIGKILL)
    process.wait()
    ended = [trial for trial in sweep.trials() if trial.status != RUNNING]
    done = subprocess.run([*DISTGROW, *arguments], env=two_cores, capture_output=True, text=True)
    assert done.returncode == 0 and "Running 2 trials at a time" in done.stderr, done.stderr

    trials = sweep.trials()
    assert len(ended) >= 2 and all(
        trial in trials and f"Trial {trial.number} " not in done.stderr for trial in ended
    )
    assert [trial.settings["train.lr"] for trial in trials] == [0.004, 1e30, 0.008, 0.002, 0.006, 1e-7]
    assert (trials[0].status, trials[1].status, trials[5].status) == ("finished", "failed", "pruned")
    assert "NaN" in trials[1].error and trials[5].curve[-1][0] < 50
    assert {10, 30} <= {int(percent) for percent, _ in trials[0].curve}
    assert [row["status"] for row in csv.DictReader((sweep.path / "trials.csv").open())] == [
        t.status for t in trials
    ]
    assert all(
        (sweep.path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        for name in ("progress", "importance")
    )
    assert len(list(sweep.path.glob("runs/*"))) == len(list(sweep.shared.glob("catalog-*"))) == 1
    assert list(sweep.path.rglob("metrics.json")) == [sweep.best / "metrics.json"]

    scored, best = (
        (sweep.best / "metrics.json").stat().st_mtime_ns,
        max(trials, key=lambda t: (t.status == "finished", t.score or 0)),
    )
    assert command(*arguments)[0] == 0 and (sweep.best / "metrics.json").stat().st_mtime_ns == scored
    assert "differs in search" in command(*arguments, "--search=random")[2]
    run = sweep.best.rename(tmp_path / "moved")
    assert (
        read_settings(run / "settings.yaml")["train.lr"] == best.settings["train.lr"]
        and len(distgrow.load(run).recommend([1])) == 10
    )
    assert "has finished" in command("train", shop, "--out", run, "--config", run / "settings.yaml")[2]


def test_ranking_settings_are_swept_on_a_trained_model_without_training_again(shop, tmp_path):
    settings = {"model.head": "ratio", "model.memory": False, "fading.steps": 2, "train.epochs": 4}
    distgrow.train(shop, tmp_path / "run", settings | {"fading.guidance": 30}, workers=1)
    found = distgrow.tune(
        tmp_path / "run",
        tmp_path / "sweep",
        space={"fading.guidance": [30, 1], "fading.steps": [2, 3]},
        seconds=0.01,
    )
    best, before = Run(tmp_path / "sweep" / "best"), read_state(Run(tmp_path / "run"))
    assert (
        len(found["trials"]) == 1
        and found["best"]["settings"]["fading.guidance"] == best.settings.fading.guidance == 1
    )
    assert (
        found["best"]["score"] > before.best["ndcg@10"]
        and read_state(best) == before
        and not events(best.path, "progress")
    )
    with pytest.raises(distgrow.UserError, match="is not a sweep"):
        distgrow.tune(shop, tmp_path / "run")


def test_a_rerankers_trial_trains_on_two_workers_as_it_does_on_one(tmp_path):
    lists, settings = logged(300, 0), {"model.dim": 16, "train.max_steps": 40, "train.device": "cpu"}
    found = distgrow.tune_reranker(
        lists, tmp_path / "sweep", settings, test=logged(100, 1), trials=1, workers=2
    )
    alone = distgrow.train_reranker(lists, tmp_path / "run", settings, workers=1)
    assert events(tmp_path / "sweep" / "best", "start")[0]["workers"] == 2 and found["test"]["lists"] == 100
    assert distgrow.load(tmp_path / "sweep" / "best").validation == pytest.approx(alone.validation, abs=0.01)
