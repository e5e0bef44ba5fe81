"""The tested model knows nothing of the log's end, and the delivered one has learned it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import distgrow
from distgrow.data.synthetic import basket_log
from distgrow.distributed.communicator import Communicator
from distgrow.errors import Interrupted
from distgrow.rescoring import storage
from distgrow.retrieval import rescorer
from distgrow.retrieval.loading import load_network, with_rescorer
from distgrow.retrieval.run import CaughtUpRun, Run
from distgrow.retrieval.top_k import TopK
from distgrow.training import loop
from tests import tiny
from tests.launch.commands import events, weights

ITEMS = 100  # the launched ones are numbered on from here
LOG = basket_log(300, ITEMS)
SETTINGS = {
    "model.dim": 16,
    "model.history": 8,
    "train.batch": 128,
    "train.max_steps": 25,
    "train.device": "cpu",
    "data.keep_seen": False,
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("finished") / "run"
    distgrow.train(LOG, path, SETTINGS)
    return path


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.safetensors")}


def counts_of(run):
    return run.tree.count[run.tree.row]


def test_the_delivered_model_has_counted_every_event_and_lists_the_launched_items(finished):
    run = Run(finished)
    assert counts_of(run.delivered).tolist() == np.bincount(run.data.item).tolist()
    assert run.delivered.learned_until > run.learned_until == run.split.cut
    assert (distgrow.load(finished).recommend()["item_id"].to_numpy() >= ITEMS).any()


def test_the_tested_model_lists_no_item_that_only_held_out_events_have(finished):
    run = Run(finished)
    has_events = np.isin(np.arange(len(run.data.items)), run.split.training(run.data).events())
    assert not has_events[run.data.item_ids.to_numpy() >= ITEMS].any()
    assert run.rescorer_report()["used"]
    network, _ = load_network(run, Communicator())
    everyone = run.data.whole_histories()
    nobody = run.data.histories(np.array([0]), np.array([0]))
    for model in (network, with_rescorer(run, network)):
        for histories in (everyone, nobody):
            items, _ = TopK(model).rank(histories, len(has_events), drop_seen=False)
            assert set(items[items >= 0]) == set(np.flatnonzero(has_events))


def test_the_test_events_change_nothing_of_the_tested_model(finished, tmp_path):
    run = Run(finished)
    log = LOG.to_pandas()
    testing_users = run.data.user_ids.to_numpy()[
        np.searchsorted(run.data.offsets, run.split.test, "right") - 1
    ]
    is_changed = log.user_id.isin(testing_users) & (log.timestamp > run.split.cut[0]) & (log.item_id < ITEMS)
    log.loc[is_changed, "item_id"] = (log.item_id[is_changed] + 1) % ITEMS
    distgrow.train(log, tmp_path, SETTINGS | {"data.catch_up": False})
    assert contents(tmp_path / "checkpoints") == contents(run.checkpoints)
    assert contents(tmp_path / "memory") == contents(run.memory)
    assert not (tmp_path / "caught-up").exists()


def test_a_run_that_is_stopped_while_it_catches_up_is_unfinished_and_resumes(finished, copy, monkeypatch):
    shutil.rmtree(copy / "caught-up")
    advance = loop._Loop.advance
    first_steps = []

    def request_stop_and_advance(self, steps):
        assert isinstance(self.run, CaughtUpRun)
        first_steps.append(self.state.step)
        if self.state.step == 0:
            self.run.stop_request.touch()
        return advance(self, steps)

    monkeypatch.setattr(loop._Loop, "advance", request_stop_and_advance)
    with pytest.raises(Interrupted):
        distgrow.train(LOG, copy, SETTINGS)
    with pytest.raises(distgrow.UserError, match="has yet to learn its held-out events"):
        distgrow.load(copy)
    distgrow.train(LOG, copy, SETTINGS)
    assert first_steps[:2] == [0, 10]
    torch.testing.assert_close(weights(copy / "caught-up"), weights(finished / "caught-up"), atol=0, rtol=0)


@pytest.mark.parametrize(
    "pattern", ["caught-up.json", "partition.safetensors", "checkpoints/*/rows-*", "memory/gate.safetensors"]
)
def test_training_again_repairs_a_damaged_file_of_the_delivered_model(finished, copy, pattern):
    damaged = max((copy / "caught-up").glob(pattern))
    damaged.write_bytes(damaged.read_bytes()[:20])
    with pytest.raises(distgrow.UserError, match="damaged"):
        distgrow.load(copy)
    distgrow.train(LOG, copy, SETTINGS)
    assert contents(copy) == contents(finished)


def test_two_workers_make_the_rescorers_of_one(finished, copy):
    shutil.rmtree(copy / "memory")
    shutil.rmtree(copy / "caught-up" / "memory")

    def make_both(comm):
        run = Run(copy)
        rescorer.add_rescorer(run, comm)
        rescorer.carry_rescorer_over(CaughtUpRun.of(run), comm)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(make_both, tiny.thread_communicators(2)))
    for found, expected in ((Run(copy), Run(finished)), (CaughtUpRun.of(Run(copy)), Run(finished).delivered)):
        report = found.rescorer_report()
        assert len(report["cuts"]) == 3
        assert report["trending"] == expected.rescorer_report()["trending"]
        assert report["mixture"] == pytest.approx(expected.rescorer_report()["mixture"], abs=0.01)
        gates = (storage.read_gate(run).state_dict() for run in (found, expected))
        torch.testing.assert_close(*gates, atol=0.05, rtol=0.05)


def test_a_moved_run_gives_the_same_lists_and_has_nothing_left_to_learn(finished, copy):
    assert distgrow.train(LOG, copy, SETTINGS).recommend() == distgrow.load(finished).recommend()
    assert len(events(copy, "catch-up")) == 1


def test_training_on_catches_up_anew_from_the_better_model(finished, copy):
    model = distgrow.train(LOG, copy, SETTINGS | {"train.max_steps": 50})
    assert model.step == 50
    assert len(events(copy, "catch-up")) == 2
    assert contents(copy / "caught-up" / "checkpoints") != contents(finished / "caught-up" / "checkpoints")


def test_a_split_that_the_user_names_does_not_catch_up(tmp_path):
    model = distgrow.train(LOG, tmp_path, SETTINGS | {"data.split": "time", "model.memory": False})
    assert model.run.delivered is model.run
    assert not (tmp_path / "caught-up").exists()


def test_the_order_of_tied_rows_changes_no_file_of_either_model(finished, tmp_path):
    distgrow.train(LOG.take(np.random.default_rng(0).permutation(len(LOG))), tmp_path, SETTINGS)
    assert contents(tmp_path) == contents(finished)
