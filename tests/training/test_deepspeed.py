"""The user's DeepSpeed configuration, and ZeRO against stage 0."""

import os
import shutil

import pytest
import torch

import distgrow
from distgrow.retrieval.run import Run
from distgrow.storage.settings_files import load_overrides
from tests.launch.commands import events, weights
from tests.training import zero


@pytest.mark.slow
@pytest.mark.parametrize("head", zero.HEADS)
@pytest.mark.parametrize("stage", zero.STAGES)
def test_zero_gives_stage_0s_weights_and_resumes_exactly(on_two_workers, head, stage):
    for variants in zero.load_variants(on_two_workers):
        whole = variants[head, "whole", stage]
        torch.testing.assert_close(whole, variants[head, "plain"], rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(variants[head, "resumed", stage], whole, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("head", zero.HEADS)
def test_the_configurations_clipping_moves_the_weights(on_two_workers, head):
    variants, _ = zero.load_variants(on_two_workers)
    plain = variants[head, "plain"]["dense"]
    clipped = variants[head, "clipped"]["dense"]
    assert max((clipped[name] - plain[name]).abs().max() for name in plain) > 1e-3


@pytest.mark.slow
def test_a_run_under_zero_resumes_on_one_worker_of_rays_and_is_evaluated_in_process(
    on_two_workers, shop, tmp_path
):
    run = Run(shutil.copytree(on_two_workers / "zero", tmp_path / "zero"))
    distgrow.train(shop, run.path, zero.settings(tmp_path, steps=10), workers=1)
    first, second = events(run.path, "start")
    assert (first["workers"], first["step"]) == (2, 0)
    assert (second["workers"], second["step"]) == (1, 5)
    assert second["pids"] != [os.getpid()]
    assert run.settings.train.deepspeed == zero.config(2)  # its content, not its path

    for steps in (5, 10):
        distgrow.train(shop, tmp_path / "plain", zero.PLAIN | {"train.max_steps": steps}, workers=1)
    for model in (".", "caught-up"):
        found = weights(run.path / model)
        wanted = weights(tmp_path / "plain" / model)
        for name in ("dense.safetensors", "optimizer.safetensors"):
            torch.testing.assert_close(found[name], wanted[name], rtol=1e-3, atol=2e-5)

    run.log.unlink()
    assert distgrow.evaluate(run.path)["hr@10"] > 0
    assert not run.log.exists()  # Ray's driver would have made it again


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (zero.config(3), "stage must be 0, 1 or 2"),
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
    (tmp_path / "config.json").write_text(zero.config(1), encoding=encoding)
    overrides = load_overrides(None, {"train.deepspeed": tmp_path / "config.json"})
    assert overrides == {"train.deepspeed": zero.config(1)}
