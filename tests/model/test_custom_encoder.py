"""A user's own encoder, in a module that lies in the working folder."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import distgrow
from distgrow.distributed.communicator import Communicator
from distgrow.errors import UserError
from distgrow.model.custom_encoder import check_encoder
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import Run
from tests import tiny
from tests.launch.commands import ONE_THREAD
from tests.model.pages import source_of

GRU = "gru_encoder:GruEncoder"
BRIEF = {"train.max_steps": 12, "model.history": 8, "model.memory": False}
OTHER_ENCODERS = """
from pathlib import Path

import torch
from torch import nn


class Base(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.linear = nn.Linear(settings.dim, settings.dim)


class Stateful(Base):
    def __init__(self, settings):
        super().__init__(settings)
        self.tied = self.linear
        self.norm = nn.BatchNorm1d(settings.dim)
        self.register_buffer("steps", torch.zeros((), dtype=torch.float64))

    def forward(self, x, segments):
        assert x.dtype == torch.float32 and segments.dtype == torch.int64
        if self.training:
            self.steps += 1
        return self.tied(self.norm(self.linear(x).flatten(0, 1))).view_as(x)


class LastOnly(Base):
    def forward(self, x, segments):
        return x[:, -1]


class Pair(Base):
    def forward(self, x, segments):
        return x, x


class Misshapen(Base):
    def forward(self, x, segments):
        return self.linear(x[..., 1:])


class NoSettings(nn.Module):
    def __init__(self):
        super().__init__()


def function(settings):
    Path("called").touch()


class Plain:
    def __init__(self, settings):
        Path("called").touch()
"""


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gru_encoder.py").write_text(source_of("gru_encoder.py"))
    Path("other_encoders.py").write_text(OTHER_ENCODERS)
    Path("broken_encoder.py").write_text("import a_package_that_is_missing\n")
    yield
    for module in ("gru_encoder", "other_encoders"):
        sys.modules.pop(module, None)


def test_the_pages_gru_sees_neither_the_future_nor_another_user():
    encoder = tiny.network("nested", {"model.encoder": GRU}).encoder
    segments = np.array([[0, 0, 1, 1, 1, 1]])
    x = torch.randn(1, 6, 12)
    torch.testing.assert_close(encoder(x, segments)[:, 2:5], encoder(x[:, 2:5], segments[:, 2:5]))


@torch.no_grad()
def test_at_inference_dropout_is_off_and_padding_changes_nothing():
    network = tiny.network("nested", {"model.encoder": GRU, "model.dropout": 0.5})
    network.forward_pass(tiny.batches().batch(0))  # which puts the module in training mode
    histories = tiny.histories()
    alone = [network.encode(histories[user : user + 1]) for user in range(len(histories))]
    torch.testing.assert_close(network.encode(histories), torch.cat(alone))


def test_dropout_follows_from_the_batch_and_leaves_the_callers_state_alone():
    path_before = list(sys.path)
    random_before = torch.get_rng_state()
    network = tiny.network("nested", {"model.encoder": GRU, "model.dropout": 0.5})
    batch = tiny.batches().batch(0)
    x = torch.ones(*batch.item.shape, 12).cumsum(2)
    first = network.encoder(x, batch.segments, batch.keys)
    assert torch.equal(first, network.encoder(x, batch.segments, batch.keys))
    assert not torch.equal(first, network.encoder(x, batch.segments, batch.keys + 1))
    assert torch.equal(torch.get_rng_state(), random_before)
    assert sys.path == path_before


@pytest.mark.parametrize("head", ["consistent", "adaptive"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_trains_under_either_head_and_precision(head, precision):
    changes = tiny.HEADS[head] | {"model.encoder": GRU, "train.precision": precision}
    before = tiny.weights(tiny.network("nested", changes))
    losses, after = tiny.stepped("nested", changes)
    assert np.isfinite(losses).all()
    assert (
        after["encoder.module.cell.weight_hh"] - before["encoder.module.cell.weight_hh"]
    ).abs().mean() > 1e-3


def test_its_step_is_never_a_cuda_graph():
    assert not tiny.network("nested", {"model.encoder": GRU, "train.kernels": "triton"}).is_capturable


def test_buffers_and_tied_weights_survive_checkpoints_resuming_and_pickling(shop):
    settings = BRIEF | {"model.encoder": "other_encoders:Stateful", "train.precision": "bf16"}
    distgrow.train(shop, "run", settings | {"train.max_steps": 5}, workers=1)
    assert load_network(Run(Path("run")), Communicator())[0].encoder.module.steps == 5
    model = distgrow.train(shop, "run", settings, workers=1)
    network, step = load_network(Run(Path("run")), Communicator())
    module = network.encoder.module
    assert module.steps == module.norm.num_batches_tracked == step
    assert module.norm.running_mean.any()
    assert pickle.loads(pickle.dumps(model)).recommend([7]) == model.recommend([7])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gru", "must be transformer or package.module:Class"),
        ("gru_encoder.GruEncoder", "must be transformer or package.module:Class"),
        ("./gru_encoder.py:GruEncoder", "must be transformer or package.module:Class"),
        ("__main__:GruEncoder", "module of its own"),
        ("nowhere:GruEncoder", "cannot be imported .* No module named 'nowhere'$"),
        ("broken_encoder:Encoder", r"a_package_that_is_missing.*broken_encoder.py, line 1\)"),
        ("gru_encoder:Gru", "gru_encoder has no Gru"),
        ("other_encoders:function", "not a subclass of torch.nn.Module"),
        ("other_encoders:Plain", "not a subclass of torch.nn.Module"),
        ("other_encoders:NoSettings", "cannot be made from the model settings: TypeError"),
        ("other_encoders:LastOnly", r"= \[2, 6, 12\], but it returned the shape \[2, 12\]"),
        ("other_encoders:Pair", "but it returned a tuple"),
        ("other_encoders:Misshapen", r"fails on inputs .*other_encoders.py, line \d+\)"),
    ],
)
def test_a_mistake_is_named(name, message):
    with pytest.raises(UserError, match=message):
        check_encoder(tiny.settings({"model.encoder": name}).model)
    assert not Path("called").exists()


def test_a_mistake_is_refused_before_a_run_is_begun(shop, command):
    status, _, error = command("train", shop, "--out=run", "--set=model.encoder=other_encoders:LastOnly")
    assert status == 2
    assert "must return one tensor" in error
    assert not Path("run", "run.json").exists()


def test_opening_a_run_calls_nothing_but_a_module_class(trained):
    manifest = Path(shutil.copytree(trained, "run"), "run.json")
    text = manifest.read_text()
    manifest.write_text(text.replace('"transformer"', '"other_encoders:function"'))
    with pytest.raises(UserError, match=r"not a subclass of torch\.nn\.Module"):
        distgrow.load("run").recommend([7])
    assert not Path("called").exists()


@pytest.mark.slow
def test_the_pages_gru_learns_on_two_workers_and_is_served(shop, isolated):
    # With -P, as under the `distgrow` script, Python does not put the working folder on its path.
    command = f"{sys.executable} -P -m distgrow"
    script = f"""
        {command} train {shop} --out run --set model.encoder={GRU} --workers 2 \
            --set train.max_steps=80 --set model.history=10 --set model.memory=false >&2
        {command} serve run >&2 &
        trap 'kill $!' EXIT
        curl --silent --fail --retry 200 --retry-delay 1 --retry-connrefused \
            http://127.0.0.1:8000/recommend -d '{{"user": 7, "k": 5}}'
    """
    answer = json.loads(subprocess.check_output([*isolated, "bash", "-ec", script], env=ONE_THREAD))

    events = [json.loads(line) for line in Path("run", "progress.jsonl").read_text().splitlines()]
    losses = [event["loss"] for event in events if event["event"] == "progress"]
    assert [event["workers"] for event in events if event["event"] == "start"] == [2]
    assert losses[-1] < losses[0] - 0.2
    assert answer["items"] == distgrow.load("run").recommend([7], k=5)["item_id"].to_pylist()
