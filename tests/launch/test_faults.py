"""Real processes are killed, stalled and starved of disk."""

import os
import random
import shlex
import signal
import subprocess
import time

import torch

from distgrow.retrieval.run import Run
from distgrow.training.checkpoint import read_state
from tests.launch.commands import DISTGROW, LONG, ONE_THREAD, STEPS, events, weights


def start(*arguments):
    command = [*DISTGROW, "train", *arguments, *LONG]
    return subprocess.Popen(
        command, env=ONE_THREAD, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    )


def during_a_checkpoint(run, process):
    """Spin until a new one has files and is not yet committed."""
    known = set(run.glob("checkpoints/step-*"))
    while process.poll() is None:
        if any(not (new / "state.json").exists() for new in set(run.glob("checkpoints/step-*")) - known):
            return
    raise AssertionError(process.stderr.read())


def test_workers_that_are_killed_stalled_or_told_to_end_are_replaced(shop, unbroken, tmp_path, wait_for):
    run, rng = tmp_path / "run", random.Random(0)
    process = start(shop, "--out", run, "--workers=2", "--set=train.timeout=10")
    for attempt, blow in enumerate([signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], 1):
        wait_for(lambda n=attempt: len(events(run, "start")) >= n or process.poll() is not None)
        during_a_checkpoint(run, process)
        time.sleep(0 if blow == signal.SIGKILL else rng.uniform(0, 0.2))
        os.kill(events(run, "start")[-1]["pids"][attempt % 2], blow)
    error = process.communicate(timeout=180)[1]
    assert process.returncode == 0 and "Traceback" not in error, error
    stalled = f"Worker 0 (process {events(run, 'start')[1]['pids'][0]} on 127.0.0.1) gave no answer for 10 s"
    assert "Worker 1" in error and stalled in error and "told to end" in error
    torch.testing.assert_close(weights(run), weights(unbroken), atol=0, rtol=0)


def test_a_command_that_is_killed_at_any_moment_resumes_to_the_same_weights(shop, tmp_path, wait_for):
    run, rng, whole = tmp_path / "run", random.Random(0), start(shop, "--out", tmp_path / "whole")
    for blow, pause in [(signal.SIGKILL, 0), (signal.SIGKILL, rng.uniform(0, 0.2)), (signal.SIGTERM, 0.05)]:
        process = start(shop, "--out", run)
        wait_for(lambda begun=len(events(run, "start")): len(events(run, "start")) > begun)  # noqa: B008
        during_a_checkpoint(run, process)
        time.sleep(pause)
        process.send_signal(blow)
        error = process.communicate()[1]
    assert process.returncode == 130 and f"Stopped at step {read_state(Run(run)).step}." in error
    assert [each.communicate() and each.returncode for each in (start(shop, "--out", run), whole)] == [0, 0]
    torch.testing.assert_close(weights(run), weights(tmp_path / "whole"), atol=0, rtol=0)


def test_a_full_disk_costs_no_checkpoint(isolated, trained, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    train = shlex.join([*DISTGROW, "train", f"{disk}/run/data", f"--out={disk}/run", *LONG])
    script = f"""
        mount -t tmpfs -o size=20m small {disk} && cp -r {trained} {disk}/run
        cat /dev/zero > {disk}/filler; truncate -s -300K {disk}/filler
        {train} --set=train.max_steps=9999; echo "status $?"
        cp -r {disk}/run {tmp_path}/after
    """
    command = [*isolated, "unshare", "--mount", "sh", "-c", script]
    done, step = subprocess.run(command, capture_output=True, text=True), read_state(Run(trained)).step
    message = done.stderr.splitlines()[-1]
    assert done.stdout == "status 2\n" and "Traceback" not in done.stderr and step != STEPS
    assert "No space left" in message and f"checkpoint of step {step} is unharmed" in message
    assert len(list(tmp_path.glob("after/checkpoints/step-*"))) == len(
        list(trained.glob("checkpoints/step-*"))
    )
    torch.testing.assert_close(weights(tmp_path / "after"), weights(trained), atol=0, rtol=0)
