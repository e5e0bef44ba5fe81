"""Checkpoints that are cut short, changed or resharded."""

import json
import shutil

import pytest
import torch

import distgrow
from distgrow.distributed.communicator import Communicator
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.retrieval.run import Run
from distgrow.storage import tensors
from distgrow.training import checkpoint
from distgrow.training.optimizer import initial_state
from tests.launch.commands import weights


@pytest.fixture
def run(trained, tmp_path):
    return Run(shutil.copytree(trained, tmp_path / "run"))


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


def folder(run, step):
    return run.checkpoints / f"step-{step:09d}"


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("rows-0-300.safetensors", cut),
        ("dense.safetensors", flip),
        ("shards.json", cut),
        ("optimizer.safetensors", lambda path: path.unlink()),
    ],
)
def test_training_goes_back_to_the_whole_checkpoint_before_a_damaged_one(run, trained, caplog, name, harm):
    latest, before, *_ = checkpoint.states(run)
    harm(folder(run, latest.step) / name)
    distgrow.train(run.data_folder, run.path)
    assert f"{name} is missing or damaged" in caplog.text and f"step {before.step} is used" in caplog.text
    torch.testing.assert_close(weights(run.path), weights(trained), atol=0, rtol=0)


def test_evaluation_names_a_damaged_shard_and_uses_another_checkpoint(run, caplog):
    best, *others = dict.fromkeys(checkpoint.delivered_steps(run))
    flip(folder(run, best) / "rows-0-300.safetensors")
    assert distgrow.evaluate(run.path)["step"] == others[0] and "its checksum differs" in caplog.text


def test_a_damaged_pointer_loses_nothing(run, trained):
    cut(run.checkpoints / "state.json")
    assert distgrow.load(run.path).recommend([1]) == distgrow.load(trained).recommend([1])


@pytest.mark.parametrize(
    ("part", "use"),
    [
        ("memory", distgrow.evaluate),
        ("caught-up/memory", distgrow.load),
        ("caught-up/checkpoints/*", distgrow.load),
    ],
)
def test_a_damaged_part_with_no_substitute_is_named_and_training_again_mends_it(run, trained, part, use):
    shards = list(run.path.glob(f"{part}/rows-0-300.safetensors"))
    for shard in shards:
        flip(shard)
    with pytest.raises(distgrow.UserError, match="is missing or damaged") as raised:
        use(run.path)
    assert any(str(shard) in str(raised.value) for shard in shards)
    assert distgrow.train(run.data_folder, run.path).recommend([1]) == distgrow.load(trained).recommend([1])
    use(run.path)


def test_every_manifest_has_a_format_and_a_newer_one_is_refused(run):
    manifests = [path for path in run.path.rglob("*.json") if path.name not in ("metrics.json", "start.json")]
    in_use = [folder(each, checkpoint.delivered_steps(each)[0]) for each in (run, run.delivered)]
    for path in (path for path in manifests if path.name != "shards.json" or path.parent in in_use):
        kept = path.read_text()
        path.write_text(json.dumps(json.loads(kept) | {"format": 99}))
        with pytest.raises(distgrow.UserError, match=f"{path} has format 99"):
            distgrow.load(run.path)
        path.write_text(kept)
    assert len(manifests) >= 13


def test_workers_of_a_command_that_is_gone_cannot_write(run):
    with run.locked():
        network, state = RetrievalModel(run.settings, run.tree, Communicator()), checkpoint.read_state(run)
    with pytest.raises(distgrow.UserError, match="has taken over"):
        checkpoint.save(run, state, network, {}, state)
    assert checkpoint.is_whole(run, state.step)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_pieces_load_whole_on_any_number_of_workers(run, monkeypatch, workers):
    whole, state = RetrievalModel(run.settings, run.tree, Communicator()), checkpoint.read_state(run)
    optimizer = initial_state(whole)
    checkpoint.load(run, [state.step], whole, optimizer)
    monkeypatch.setattr(tensors, "PIECE_BYTES", 10_000)
    state.step += 1
    checkpoint.save(run, state, whole, optimizer, state)
    assert len(list(folder(run, state.step).glob("rows-*"))) > 5
    parts = [
        RetrievalModel(run.settings, run.tree, Communicator(rank=rank, world_size=workers))
        for rank in range(workers)
    ]
    for part in parts:
        checkpoint._fill(run, state.step, part, theirs := initial_state(part))
        torch.testing.assert_close(
            (theirs, part.state_dict()), (optimizer, whole.state_dict()), atol=0, rtol=0
        )
    for name, tensor in whole.sharded_state().items():
        assert torch.cat([part.sharded_state()[name] for part in parts]).equal(tensor) and tensor.any()
