"""Tune's searcher and scheduler as a sweep sets them up, with made-up scores and no cluster."""

import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgrow.config import Settings
from distgrow.launch.ray_tune import make_searcher
from distgrow.launch.sweeping import divide_cluster
from distgrow.launch.tune_hooks import Pruner
from distgrow.storage import files
from distgrow.tuning.search import trials_to_run
from distgrow.tuning.space import read_space
from distgrow.tuning.summary import importances
from distgrow.tuning.sweep import FAILED, FINISHED, RUNNING, Sweep, Trial

BASE = Settings().updated({"model.dim": 64, "model.layers": 2})
METHODS = ["grid", "random", "optuna"]


def begun(folder, space, method):
    """A sweep, and the record of its first trial."""
    sweep = Sweep(folder)
    varied = read_space(space).varied
    manifest = {"kind": "recommender", "settings": BASE.flat(), "space": varied, "search": method}
    files.write_json(sweep.manifest, manifest)
    return sweep, [Trial(0, sweep.defaults)]


def experiment(sweep, earlier, budget, score_of=lambda point: 0.0):
    """All trials, once those that the budget leaves have ended. A score of None is a failure."""
    searcher = make_searcher(sweep, earlier, budget)
    trials = {trial.number: trial for trial in earlier}
    for trial_id in map(str, range(trials_to_run(sweep, earlier, budget))):
        point = searcher.suggest(trial_id)
        number = point.pop("number")
        assert number not in trials or (trials[number].status, trials[number].settings) == (RUNNING, point)
        score = score_of(point)
        searcher.on_trial_complete(trial_id, {"score": score})
        trials[number] = Trial(
            number, point, FAILED if score is None else FINISHED, score, [[100, score or 0]]
        )
    return [trials[number] for number in range(len(trials))]


def points(trials):
    return [tuple(trial.settings.values()) for trial in trials]


@pytest.mark.parametrize("method", METHODS)
def test_the_defaults_come_first_and_a_small_space_is_tried_once_each(tmp_path, method):
    space = {"model": {"dim": [32, 64], "layers": {"low": 1, "high": 5}}, "fading.guidance": [1, 2]}
    tried = points(experiment(*begun(tmp_path, space, method), budget=math.inf))
    assert tried[0] == (64, 2)
    assert sorted(tried) == [(dim, layers) for dim in (32, 64) for layers in range(1, 6)]


@pytest.mark.parametrize("method", METHODS)
def test_a_further_experiment_resumes_running_trials_and_repeats_none(tmp_path, method):
    space = {"model.dim": [16, 32], "train.max_steps": {"low": 1, "high": 4}}  # the defaults lie outside it
    sweep, trials = begun(tmp_path, space, method)
    trials = experiment(sweep, trials, budget=4)
    for number in (0, 2):
        trials[number] = Trial(number, trials[number].settings)
    more = experiment(sweep, trials, budget=99)
    assert points(more)[:4] == points(trials)
    assert points(more)[0] == (64, None)
    assert len(set(points(more))) == len(more) == 9


def test_optuna_homes_in_where_random_search_does_not_and_the_plot_knows_what_mattered(tmp_path):
    space = {"train.lr": {"low": 0, "high": 1}, "model.layers": {"low": 1, "high": 9}}

    def score_of(point):
        return None if point["train.lr"] > 0.9 else 1 - abs(point["train.lr"] - 0.3)

    late_means = {}
    for method in ("optuna", "random"):
        sweep, trials = begun(tmp_path / method, space, method)
        for budget in range(
            5, 41, 5
        ):  # TPE starts after six trials, so it must learn from earlier experiments
            trials = experiment(sweep, trials, budget, score_of)
        late_means[method] = sum(trial.score or 0 for trial in trials[20:]) / 20
    assert late_means["optuna"] > late_means["random"] + 0.1
    assert importances(sweep, trials)["train.lr"] > 0.7


def decisions(pruner, number, curve):
    trial = SimpleNamespace(trial_id=str(number), config={"number": number})
    pruner.on_trial_add(None, trial)
    made = [
        pruner.on_trial_result(None, trial, {"percent": percent, "score": score}) for percent, score in curve
    ]
    pruner.on_trial_complete(None, trial, {})
    return made


def test_asha_spares_the_first_trial_and_late_scores_and_keeps_its_rungs(tmp_path):
    sweep = Sweep(tmp_path)
    pruner = Pruner(sweep, uses_ray_train=False)
    assert decisions(pruner, 1, [(10, 0.5), (30, 0.5), (95, 0.9)]) == ["CONTINUE"] * 3
    assert decisions(pruner, 0, [(10, 0.1), (30, 0.1)]) == ["CONTINUE"] * 2
    assert decisions(pruner, 2, [(10, 0.6), (30, 0.6), (95, 0.0), (100, 0.0)]) == ["CONTINUE"] * 4
    assert decisions(Pruner(sweep, uses_ray_train=False), 3, [(5, 0.0), (10, 0.2)]) == ["CONTINUE", "STOP"]

    (state_file,) = sweep.tune_state.iterdir()
    state_file.write_bytes(b"damaged")
    assert decisions(Pruner(sweep, uses_ray_train=False), 4, [(10, 0.2)]) == ["CONTINUE"]


@given(cpus=st.integers(1, 2000), workers=st.integers(1, 8), trials=st.integers(1, 500))
def test_trials_fill_a_cluster_and_never_ask_for_more_than_it_has(cpus, workers, trials):
    totals = {"CPU": max(cpus, workers), "GPU": 0, "memory": 1e15, "cores": 64}
    worker_spec, at_once = divide_cluster(totals, workers, "cpu", 1e9, trials)
    used = at_once * workers * worker_spec.threads
    assert used <= totals["CPU"]
    can_use_no_more = at_once == trials and worker_spec.threads == 8
    assert used > totals["CPU"] / 2 or can_use_no_more
