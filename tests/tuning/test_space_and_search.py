import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow.config import Settings
from distgrow.launch.sweeping import _shared_out
from distgrow.retrieval.run import Run
from distgrow.storage import files
from distgrow.tuning.search import next_settings
from distgrow.tuning.space import default_space, read_space
from distgrow.tuning.summary import importances
from distgrow.tuning.sweep import FAILED, FINISHED, Sweep, Trial

BASE = Settings().updated({"model.dim": 64, "model.layers": 2})


def searched(folder, space, method, count, score=lambda settings: 0.0):
    sweep, trials = Sweep(folder), []
    files.write_json(
        sweep.manifest, {"settings": BASE.flat(), "space": read_space(space).varied, "search": method}
    )
    while len(trials) < count and (settings := next_settings(sweep, trials)) is not None:
        value = score(settings)
        trials.append(
            Trial(len(trials), settings, FAILED if value is None else FINISHED, value, [[100, value or 0]])
        )
    return sweep, trials


@pytest.mark.parametrize("method", ["grid", "random", "optuna"])
def test_the_defaults_come_first_and_a_small_space_is_tried_once_each(tmp_path, method):
    _, trials = searched(
        tmp_path, {"model": {"dim": [32, 64], "layers": [1, 2]}, "fading.guidance": [1, 2]}, method, 99
    )
    points = [tuple(trial.settings.values()) for trial in trials]
    assert points[0] == (64, 2) and sorted(points) == [(32, 1), (32, 2), (64, 1), (64, 2)]


def test_optuna_homes_in_where_random_search_does_not_and_the_plot_knows_what_mattered(tmp_path):
    space = {"train.lr": {"low": 0, "high": 1}, "model.layers": {"low": 1, "high": 9}}
    found = {
        method: searched(
            tmp_path,
            space,
            method,
            40,
            lambda s: None if s["train.lr"] > 0.9 else 1 - abs(s["train.lr"] - 0.3),
        )
        for method in ("optuna", "random")
    }
    late = {
        method: sum(trial.score or 0 for trial in trials[20:]) / 20 for method, (_, trials) in found.items()
    }
    assert late["optuna"] > late["random"] + 0.1 and importances(*found["random"])["train.lr"] > 0.7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train.rl: [1, 2]", "Did you mean 'train.lr'"),
        ("model: {dim: [64, big]}", "model.dim must be a whole number"),
        ("model.dim: [64, 65]", "multiple of twice model.heads"),
        ("train.lr: {low: 1, hi: 2}", "has `low`, `high` and perhaps `log`"),
        ("train.lr: {low: 0, high: 1, log: true}", "above zero"),
        ("model.head: {low: ratio, high: consistent}", "needs numbers"),
        ("train.lr: []", "needs a list of values"),
        ("train.lr: 1e-3", "varies nothing"),
        ("data.split: [default, time]", "cannot be varied"),
        ("fading.rank: [2, 999]", "only 300 items"),
        ("fading.guidance: [1, 2]", "nothing but the ratio head"),
    ],
)
def test_a_bad_space_is_refused_before_anything_is_written(shop, tmp_path, text, message):
    (tmp_path / "space.yaml").write_text(text)
    with pytest.raises(distgrow.UserError, match=message):
        distgrow.tune(shop, tmp_path / "sweep", space=tmp_path / "space.yaml")
    assert not (tmp_path / "sweep").exists()


def test_the_ready_made_spaces_are_valid_and_a_given_setting_is_not_varied(trained):
    base = Run(trained).settings
    for space in (read_space("paper"), read_space("jobs/space.yaml"), default_space(base, 300, {})):
        space.check(base.updated(space.fixed), 300)
    assert (
        len(read_space("paper").rankings) == 25
        and "train.lr" not in default_space(base, 300, {"train.lr": 1}).varied
    )


@given(cpus=st.integers(1, 2000), workers=st.integers(1, 8), trials=st.integers(1, 500))
def test_trials_fill_a_cluster_and_never_ask_for_more_than_it_has(cpus, workers, trials):
    totals = {"CPU": max(cpus, workers), "GPU": 0, "memory": 1e15, "cores": 64}
    worker_spec, at_once = _shared_out(totals, workers, "cpu", 1e9, trials)
    used = at_once * workers * worker_spec.threads
    assert used <= totals["CPU"] and (
        used > totals["CPU"] / 2 or (at_once, worker_spec.threads) == (trials, 8)
    )
