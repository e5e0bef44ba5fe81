"""Real processes are killed, stalled and starved of disk."""

import os
import random
import shlex
import signal
import subprocess
import time

import pytest
import torch

from distgrow.retrieval.run import Run
from distgrow.training.checkpoint import read_state
from tests.launch.commands import DISTGROW, LONG, NETWORK, ONE_THREAD, STEPS, events, weights

pytestmark = pytest.mark.slow


def start(*arguments):
    command = [*DISTGROW, "train", *arguments, *LONG]
    return subprocess.Popen(
        command, env=ONE_THREAD, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    )


def wait_for_start(run, process, number, wait_for):
    """Wait until workers have started on the run `number` times, and return their process ids."""
    wait_for(lambda: len(events(run, "start")) >= number or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()
    return events(run, "start")[-1]["pids"]


def wait_for_half_a_checkpoint(run, process):
    """Spin until a new checkpoint has a folder and is not yet committed."""
    known = set(run.glob("checkpoints/step-*"))
    while process.poll() is None:
        new = set(run.glob("checkpoints/step-*")) - known
        if any(not (folder / "state.json").exists() for folder in new):
            return
    raise AssertionError(process.stderr.read())


def test_workers_that_stall_end_or_die_are_named_and_replaced_while_restarts_are_left(
    shop, unbroken, tmp_path, wait_for
):
    run = tmp_path / "run"
    rng = random.Random(0)
    faults = [
        (0, signal.SIGSTOP, rng.uniform(0, 0.2), "gave no answer for 10 s"),
        (1, signal.SIGTERM, rng.uniform(0, 0.2), "was told to end"),
        (1, signal.SIGKILL, 0, "died"),
    ]
    # On a busy machine, rank 0 fits the rescorer for longer than this timeout, which would count as a stall.
    command = shop, "--out", run, "--workers=2", "--set=train.timeout=10", "--set=train.restarts=2", *NETWORK
    process = start(*command)
    verdicts = []
    for attempt, (rank, signal_number, pause, verdict) in enumerate(faults, 1):
        pids = wait_for_start(run, process, attempt, wait_for)
        wait_for_half_a_checkpoint(run, process)
        time.sleep(pause)
        os.kill(pids[rank], signal_number)
        verdicts.append(f"Worker {rank} (process {pids[rank]} on 127.0.0.1) {verdict}")
    _, error = process.communicate(timeout=300)
    assert process.returncode == 1, error
    assert "Traceback" not in error, error
    assert all(verdict in error for verdict in verdicts), error
    assert verdicts[-1] in error.splitlines()[-1]
    assert error.count("Starting the workers again") == 2
    assert len(events(run, "start")) == 3

    process = start(*command)
    _, error = process.communicate(timeout=300)
    assert process.returncode == 0, error
    torch.testing.assert_close(weights(run), weights(unbroken), atol=0, rtol=0)


def test_a_command_that_is_killed_at_any_moment_resumes_to_the_same_weights(shop, tmp_path, wait_for):
    run = tmp_path / "run"
    unbroken = start(shop, "--out", tmp_path / "unbroken", "--set=model.memory=false")
    command = shop, "--out", run, "--set=model.memory=false"
    faults = [(signal.SIGKILL, 0), (signal.SIGKILL, random.Random(0).uniform(0, 0.2)), (signal.SIGTERM, 0.05)]
    for attempt, (signal_number, pause) in enumerate(faults, 1):
        process = start(*command)
        wait_for_start(run, process, attempt, wait_for)
        wait_for_half_a_checkpoint(run, process)
        time.sleep(pause)
        process.send_signal(signal_number)
        _, error = process.communicate()
    assert process.returncode == 130
    assert f"Stopped at step {read_state(Run(run)).step}." in error

    process = start(*command)
    wait_for(lambda: (run / "caught-up" / "checkpoints").exists() or process.poll() is not None)
    process.kill()
    process.communicate()
    for process in (start(*command), unbroken):
        _, error = process.communicate()
        assert process.returncode == 0, error
    for model in (".", "caught-up"):
        wanted = weights(tmp_path / "unbroken" / model)
        torch.testing.assert_close(weights(run / model), wanted, atol=0, rtol=0)


def test_a_full_disk_costs_no_checkpoint(isolated, trained, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    after = tmp_path / "after"
    step = read_state(Run(trained)).step
    assert step != STEPS
    train = shlex.join([*DISTGROW, "train", f"{disk}/run/data", f"--out={disk}/run", *LONG])
    script = f"""
        mount -t tmpfs -o size=20m small {disk} && cp -r {trained} {disk}/run
        cat /dev/zero > {disk}/filler; truncate -s -300K {disk}/filler
        {train} --set=train.max_steps=9999; echo "status $?"
        cp -r {disk}/run {after}
    """
    command = [*isolated, "unshare", "--mount", "sh", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "status 2\n"
    assert "Traceback" not in done.stderr
    message = done.stderr.splitlines()[-1]
    assert "No space left" in message
    assert f"checkpoint of step {step} is unharmed" in message
    assert len(list(after.glob("checkpoints/step-*"))) == len(list(trained.glob("checkpoints/step-*")))
    torch.testing.assert_close(weights(after), weights(trained), atol=0, rtol=0)
