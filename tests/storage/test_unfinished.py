"""No unfinished model passes for a whole one, and no figure outlives its model."""

import shutil

import pytest

import distgrow
from distgrow.errors import Interrupted
from distgrow.training import loop
from tests.rerank.test_commands import logged

LONG = {"train.max_steps": 60}


def stopped(train, *arguments):
    advance = loop._Loop.advance
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted, match="step 10"):
        patch.setattr(
            loop._Loop, "advance", lambda self, n: self.run.stop_request.touch() or advance(self, n)
        )
        train(*arguments)
    return arguments[1]


@pytest.fixture(scope="module")
def half(shop, tmp_path_factory):
    return stopped(distgrow.train, shop, tmp_path_factory.mktemp("half") / "run", LONG)


@pytest.mark.parametrize(
    "arguments",
    [
        "evaluate {run}",
        "recommend {run} --all --out top.csv",
        "similar {run} --all --out top.csv",
        "export {run} --items items.parquet",
        "report {run}",
    ],
)
def test_a_stopped_run_is_used_only_on_request(command, half, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    status, _, said = command(*arguments.format(run=half).split())
    assert status == 2 and "10 of its 60 steps" in said and not list(tmp_path.iterdir())
    status, _, said = command(*arguments.format(run=half).split(), "--unfinished")
    assert status == 0 and "is unfinished" in said and not (half / "metrics.json").exists()


@pytest.mark.parametrize(
    "arguments",
    ["serve {run} --port 0", "tune {run} --out new", "train {shop} --from {run} --out new"],
)
def test_nothing_is_served_or_built_on_a_stopped_run(command, half, shop, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    status, _, said = command(*arguments.format(run=half, shop=shop).split())
    assert status == 2 and "--unfinished" in said and not list(tmp_path.iterdir())


def test_a_stopped_reranker_is_refused_alone_and_as_a_second_stage(trained, tmp_path):
    reranker = stopped(distgrow.train_reranker, logged(300, 0), tmp_path, LONG | {"model.dim": 16})
    for arguments in ([reranker], [trained, reranker]):
        with pytest.raises(distgrow.UserError, match="is unfinished"):
            distgrow.load(*arguments)
    assert distgrow.load(reranker, unfinished=True).step == 10


def test_a_run_is_unfinished_until_it_has_its_memory(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(run / "memory")
    with pytest.raises(distgrow.UserError, match="yet to get its transition memory"):
        distgrow.load(run)


def test_a_run_is_unfinished_until_it_has_caught_up(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(run / "caught-up")
    with pytest.raises(distgrow.UserError, match="yet to learn its held-out events"):
        distgrow.load(run)


@pytest.mark.parametrize("memory", [True, False])
def test_a_stopped_run_is_finished_by_asking_for_no_more_steps(half, shop, tmp_path, memory):
    run = shutil.copytree(half, tmp_path / "run")
    assert distgrow.train(shop, run, {"train.max_steps": 10, "model.memory": memory}).step == 10


def test_figures_go_when_their_model_changes(trained, shop, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    distgrow.evaluate(run)
    distgrow.train(shop, run)
    assert (run / "metrics.json").exists()
    distgrow.train(shop, run, {"model.memory": False})
    assert not (run / "metrics.json").exists() and not distgrow.evaluate(run)["memory"]
    advance = loop._Loop.advance

    def without_figures(self, steps):
        assert not (run / "metrics.json").exists()
        return advance(self, steps)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop._Loop, "advance", without_figures)
        distgrow.train(shop, run, {"model.memory": False, "train.epochs": 9})
