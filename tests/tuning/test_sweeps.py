"""Sweeps on a private Ray cluster."""

import csv
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import distgrow
from distgrow.retrieval.run import Run
from distgrow.storage.settings_files import read_settings
from distgrow.training.checkpoint import read_state
from distgrow.tuning.sweep import RUNNING, Sweep, winner
from tests.launch.commands import DISTGROW, NETWORK, NETWORK_SETTINGS, events
from tests.rerank.test_commands import logged

TWO_CORES = os.environ | {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}
# Tune then saves its state only at its first step, so what a kill leaves of it is known.
STALE_STATE = {"TUNE_GLOBAL_CHECKPOINT_S": "1000000"}
RESTORED = "Ray Tune has restored its experiment"
# Written by the release, and never to be written again: two trials, then a third that was killed.
STORED = Path(__file__).parent / "stored"
STORED_SPACE = {"train.lr": [0.01, 0.002, 0.001]}
STORED_SETTINGS = {
    "model.dim": 8,
    "model.layers": 1,
    "model.memory": False,
    "train.max_steps": 200,
    "train.epochs": 999,
    "train.patience": 0,
    "train.kernels": "torch",
}


def tune_arguments(log, sweep, space, *flags):
    space_file = sweep.path.with_name("space.yaml")
    space_file.write_text(space)
    return ["tune", log, "--out", sweep.path, "--space", space_file, "--search=grid", *flags]


def killed_once(condition, arguments, wait_for):
    process = subprocess.Popen([*DISTGROW, *arguments], env=TWO_CORES | STALE_STATE)
    try:
        wait_for(lambda: condition() or process.poll() is not None, 400)
        assert process.poll() is None
    finally:
        process.kill()
        process.wait()


def messages_of(arguments):
    done = subprocess.run([*DISTGROW, *arguments], env=TWO_CORES, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def ended_trials(sweep):
    return [trial for trial in sweep.trials() if trial.status != RUNNING]


@pytest.mark.slow
def test_a_killed_sweep_resumes_prunes_survives_a_failure_and_leaves_an_ordinary_run(
    shop, tmp_path, wait_for, command
):
    # The rate that diverges comes early, and the one that learns nothing late, when there are others to beat.
    space = "train.lr: [1e30, 0.008, 0.002, 0.006, 1e-7]\ntrain.epochs: 10\ntrain.table_lr: 0\n"
    sweep = Sweep(tmp_path / "sweep")
    arguments = tune_arguments(shop, sweep, space, "--set=train.batch=128", "--set=model.memory=false")
    killed_once(lambda: len(sweep.trials()) > 3, arguments, wait_for)
    ended = ended_trials(sweep)
    messages = messages_of(arguments)
    assert "Running 2 trials at a time" in messages
    assert RESTORED not in messages  # Tune's state lacks two of the trials

    trials = sweep.trials()
    assert len(ended) >= 2
    for trial in ended:
        assert trial in trials
        assert f"Trial {trial.number} " not in messages
    assert [trial.settings["train.lr"] for trial in trials] == [0.004, 1e30, 0.008, 0.002, 0.006, 1e-7]
    assert (trials[0].status, trials[1].status, trials[5].status) == ("finished", "failed", "pruned")
    assert "NaN" in trials[1].error
    assert trials[5].curve[-1][0] < 50
    assert {10, 30} <= {int(percent) for percent, _ in trials[0].curve}

    rows = csv.DictReader((sweep.path / "trials.csv").read_text().splitlines())
    assert [row["status"] for row in rows] == [trial.status for trial in trials]
    for plot in ("progress.png", "importance.png"):
        assert (sweep.path / plot).read_bytes().startswith(b"\x89PNG")
    assert len(list(sweep.path.glob("runs/*"))) == 1
    assert len(list(sweep.shared.glob("catalog-*"))) == 1
    assert not list(sweep.best.rglob("*.pkl"))
    test_report = sweep.best / "metrics.json"
    assert list(sweep.path.rglob("metrics.json")) == [test_report]
    assert list(sweep.path.rglob("caught-up")) == [sweep.best / "caught-up"]
    assert json.loads(test_report.read_text())["caught_up"]

    scored_at = test_report.stat().st_mtime_ns
    assert command(*arguments)[0] == 0
    assert test_report.stat().st_mtime_ns == scored_at
    assert "differs in search" in command(*arguments, "--search=random")[2]

    run = sweep.best.rename(tmp_path / "moved")
    assert read_settings(run / "settings.yaml")["train.lr"] == winner(trials).settings["train.lr"]
    assert len(distgrow.load(run).recommend([1])) == 10
    assert "has finished" in command("train", shop, "--out", run, "--config", run / "settings.yaml")[2]


@pytest.mark.slow
def test_tune_restores_a_killed_experiment_and_repeats_no_trial_that_ended_since_it_saved(
    shop, tmp_path, wait_for
):
    sweep = Sweep(tmp_path / "sweep")
    long_first_trial = [
        "--set=train.batch=64",
        "--set=train.epochs=4",
        "--set=train.checkpoint_seconds=1",
        *NETWORK,
    ]
    space = "train.max_steps: [10, 20]"
    arguments = tune_arguments(shop, sweep, space, "--no-pruning", *long_first_trial)

    def has_a_checkpoint_and_a_record():
        return (sweep.run_folder(0) / "checkpoints" / "state.json").exists() and ended_trials(sweep)

    killed_once(has_a_checkpoint_and_a_record, [*arguments, "--trials=2"], wait_for)
    (ended,) = ended_trials(sweep)
    messages = messages_of([*arguments, "--trials=2"])
    assert RESTORED in messages
    assert "Trial 1 " not in messages
    first, second = sweep.trials()
    assert first.status == "finished"
    assert second == ended
    assert events(sweep.best, "start")[-1]["step"] > 0

    moved = Sweep(sweep.path.rename(tmp_path / "moved"))
    messages_of(tune_arguments(shop, moved, space, "--no-pruning", *long_first_trial, "--trials=3"))
    assert moved.trials()[:2] == [first, second]
    assert moved.trials()[2].status == "finished"
    assert not sweep.path.exists()


@pytest.mark.slow
def test_at_the_end_of_the_time_all_trials_but_the_first_are_cut_off(shop, tmp_path):
    sweep = Sweep(tmp_path / "sweep")
    space = "train.max_steps: [100000, 200000]"
    endless = ["--no-pruning", "--set=train.epochs=100000", "--set=train.patience=0", *NETWORK]
    arguments = tune_arguments(shop, sweep, space, *endless, "--set=train.max_steps=20", "--time=1s")
    messages_of(arguments)
    assert [trial.status for trial in sweep.trials()] == ["finished", "out of time"]
    assert "Running" not in messages_of(arguments)


def test_a_sweep_of_format_3_opens_whole():
    sweep = Sweep(STORED / "format-3")
    trials = sweep.trials()
    assert [trial.status for trial in trials] == ["finished", "finished", "running"]
    assert sweep.space.varied == STORED_SPACE
    assert sweep.settings.model.dim == 8
    assert Run(sweep.best).settings.train.lr == winner(trials).settings["train.lr"]
    assert len(distgrow.load(sweep.best).recommend([1], k=3)) == 3


@pytest.mark.slow
def test_a_sweep_of_format_3_resumes_and_takes_a_raised_budget(tmp_path):
    sweep = Sweep(shutil.copytree(STORED / "format-3", tmp_path / "sweep"))
    before = sweep.trials()
    distgrow.tune(
        STORED / "events.csv",
        sweep.path,
        STORED_SETTINGS,
        space=STORED_SPACE,
        search="grid",
        pruning=False,
        trials=4,
    )
    trials = sweep.trials()
    assert trials[:2] == before[:2]
    assert [trial.settings["train.lr"] for trial in trials] == [0.004, 0.01, 0.002, 0.001]
    assert all(trial.status == "finished" for trial in trials)
    assert [percent for percent, _ in trials[2].curve] == [25, 50, 75, 100]


@pytest.mark.slow
def test_ranking_settings_are_swept_on_a_trained_model_without_training_again(shop, tmp_path):
    settings = {"model.head": "ratio", "model.memory": False, "fading.steps": 2, "train.epochs": 4}
    distgrow.train(shop, tmp_path / "run", settings | {"fading.guidance": 30}, workers=1)
    space = {"fading.guidance": [30, 1], "fading.steps": [2, 3]}
    found = distgrow.tune(tmp_path / "run", tmp_path / "sweep", space=space, seconds=0.01)

    best = Run(tmp_path / "sweep" / "best")
    before = read_state(Run(tmp_path / "run"))
    assert len(found["trials"]) == 1
    assert found["best"]["settings"]["fading.guidance"] == best.settings.fading.guidance == 1
    assert found["best"]["score"] > before.best["ndcg@10"]
    assert read_state(best) == before
    assert not events(best.path, "progress")
    assert best.delivered is not best


def test_a_folder_that_is_no_sweep_is_refused(shop, trained):
    with pytest.raises(distgrow.UserError, match="is not a sweep"):
        distgrow.tune(shop, trained)


@pytest.mark.slow
def test_a_rerankers_trial_trains_on_two_workers_as_it_does_on_one(tmp_path):
    lists = logged(300, 0)
    settings = {"model.dim": 16, "train.max_steps": 40, "train.device": "cpu"}
    found = distgrow.tune_reranker(
        lists, tmp_path / "sweep", settings, test=logged(100, 1), trials=1, workers=2
    )
    alone = distgrow.train_reranker(lists, tmp_path / "run", settings, workers=1)

    best = tmp_path / "sweep" / "best"
    assert events(best, "start")[0]["workers"] == 2
    assert found["test"]["lists"] == 100
    assert distgrow.load(best).validation == pytest.approx(alone.validation, abs=0.01)


@pytest.mark.slow
def test_a_deepspeed_trial_runs_on_ray_train_and_can_be_pruned_there(shop, tmp_path):
    (tmp_path / "deepspeed.json").write_text("{}")
    settings = NETWORK_SETTINGS | {
        "train.deepspeed": tmp_path / "deepspeed.json",
        "train.batch": 256,
        "train.epochs": 1,
        "train.patience": 0,
        "train.kernels": "torch",
        "train.table_lr": 0,
    }
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    sweep = Sweep(tmp_path / "sweep")
    arguments = tune_arguments(shop, sweep, "train.lr: [1e-7]\ntrain.epochs: [10]", *flags)
    one_core = TWO_CORES | {"OMP_NUM_THREADS": "1"}  # so that the first trial reaches the rungs first
    subprocess.run([*DISTGROW, *arguments], env=one_core, check=True, timeout=900)
    assert [trial.status for trial in sweep.trials()] == ["finished", "pruned"]
    assert sweep.trials()[1].curve[-1][0] < 90
    assert len(list(sweep.path.glob("runs/*"))) == 1
