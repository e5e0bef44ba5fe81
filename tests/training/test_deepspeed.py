"""The user's DeepSpeed configuration, and ZeRO against stage 0."""

import json

import pytest
import torch

import distgrow
from distgrow.launch.worker_group import worker_group
from distgrow.retrieval.run import Run
from distgrow.storage.settings_files import load_overrides
from distgrow.training.step import TrainStep
from tests import tiny
from tests.launch.commands import events, weights

HEADS = ("consistent", "adaptive")


def zero(stage):
    return json.dumps({"zero_optimization": {"stage": stage}})


def stepped(comm, head, config, steps, start=None):
    """The dense weights, the optimizer's state and this worker's rows after some steps."""
    network = tiny.network("nested", tiny.HEADS[head] | {"train.deepspeed": config}, comm)
    if start:
        network.load_state_dict(start["dense"])
        for name, rows in network.sharded_state().items():
            rows.copy_(start["rows"][name])
    train_step = TrainStep(network, True, start and start["optimizer"])
    for step in steps:
        train_step.step(tiny.batches().batch(step, comm.rank, comm.world_size), 0.3)
    return {
        "dense": network.state_dict(),
        "optimizer": train_step.optimizer.state_dict(),
        "rows": network.sharded_state(),
    }


def compare_stages(run, comm):
    """Runs on each worker, and returns how far clipping moves the weights."""
    for head in HEADS:
        plain = stepped(comm, head, None, range(4))
        for stage in (1, 2):
            whole = stepped(comm, head, zero(stage), range(4))
            torch.testing.assert_close(whole, plain, rtol=1e-4, atol=1e-5)
            half = stepped(comm, head, zero(stage), range(2))
            resumed = stepped(comm, head, zero(stage), range(2, 4), half)
            torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    clipped = stepped(comm, head, json.dumps({"gradient_clipping": 1e-9}), range(4))
    return max(
        (clipped["dense"][name] - weight).abs().max().item() for name, weight in plain["dense"].items()
    )


@pytest.mark.slow
def test_zero_gives_stage_0s_weights_and_resumes_exactly(tmp_path):
    run = Run(tmp_path)
    run.manifest.touch()
    with worker_group(run, 2, "cpu", None) as workers:
        assert workers(compare_stages) > 1e-3


@pytest.mark.slow
def test_a_run_under_zero_resumes_on_another_number_of_workers(shop, tmp_path):
    (tmp_path / "zero.json").write_text(zero(2))
    common = {"train.precision": "fp32", "train.device": "cpu", "model.memory": False, "train.lr": 1e-3}
    sharded = common | {"train.deepspeed": str(tmp_path / "zero.json")}
    for out, settings, first, second in (("plain", common, 1, 1), ("zero", sharded, 2, 1)):
        distgrow.train(shop, tmp_path / out, settings | {"train.max_steps": 5}, workers=first)
        distgrow.train(shop, tmp_path / out, settings | {"train.max_steps": 10}, workers=second)
    starts = [(event["workers"], event["step"]) for event in events(tmp_path / "zero", "start")]
    assert starts == [(2, 0), (1, 5)]
    found, wanted = weights(tmp_path / "zero"), weights(tmp_path / "plain")
    for name in ("dense.safetensors", "optimizer.safetensors"):
        torch.testing.assert_close(found[name], wanted[name], rtol=1e-3, atol=2e-5)
    assert Run(tmp_path / "zero").settings.train.deepspeed == zero(2)  # its content, not its path


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (zero(3), "stage must be 0, 1 or 2"),
        ('{"optimizer": {"type": "Adam"}}', "use train.lr"),
        ('{"fp16": {"enabled": true}}', "use train.precision"),
        ('{"gradient_accumulation_steps": 4}', "Raise train.batch"),
        ('{"zero_optimization": 2}', "must be a JSON object"),
        ("[]", "must be a JSON object"),
        ("stage: 2", "Cannot read"),
    ],
)
def test_a_configuration_that_cannot_work_is_refused_at_once(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(distgrow.UserError, match=message):
        load_overrides(None, {"train.deepspeed": tmp_path / "config.json"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_as_windows_saves_it_is_read(tmp_path, encoding):
    (tmp_path / "config.json").write_text(zero(1), encoding=encoding)
    assert load_overrides(None, {"train.deepspeed": tmp_path / "config.json"}) == {"train.deepspeed": zero(1)}
