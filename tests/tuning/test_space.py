import pytest

import distgrow
from distgrow.retrieval.run import Run
from distgrow.tuning.space import default_space, read_space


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


def test_the_ready_made_spaces_are_valid(trained):
    base = Run(trained).settings
    for space in (read_space("paper"), read_space("jobs/space.yaml"), default_space(base, 300, {})):
        space.check(base.updated(space.fixed), 300)
    assert len(read_space("paper").rankings) == 25


def test_the_default_space_leaves_out_a_given_setting(trained):
    base = Run(trained).settings
    assert "train.lr" in default_space(base, 300, {}).varied
    assert "train.lr" not in default_space(base, 300, {"train.lr": 1}).varied
