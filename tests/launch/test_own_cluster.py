"""A cluster that distgrow did not start: `--address`, and `ray job submit`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import distgrow
from distgrow.launch.private import kill_descendants, private_environment

DISTGROW = [sys.executable, "-m", "distgrow"]
RAY = Path(sys.executable).with_name("ray")


@pytest.fixture(scope="module")
def beside_cluster(isolated, wait_for):
    with tempfile.TemporaryDirectory(prefix="dg-", dir="/tmp") as scratch:
        environment, log = private_environment(Path(scratch)), Path(scratch) / "head.log"
        options = ["--head", "--block", "--num-cpus=2", "--num-gpus=0", "--object-store-memory=100000000"]
        with log.open("w") as out:
            head = subprocess.Popen(
                [*isolated, RAY, "start", *options], env=environment, stdout=out, stderr=out
            )

        def run(*command):
            return subprocess.run(
                [*isolated, *command], env=environment, capture_output=True, text=True, timeout=240
            )

        try:
            wait_for(lambda: "Ray runtime started" in log.read_text())
            yield run
        finally:
            kill_descendants(head.pid)
            head.kill()
            head.wait()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--address", "auto", "--workers", "3"],
            "3 workers need 3 CPUs, but the cluster can give at most 2",
        ),
        (
            ["--address", "127.0.0.1:6379", "--set", "train.device=cuda"],
            "GPUs, but the cluster can give at most 0",
        ),
        (["--address", "127.0.0.1:9"], "Cannot reach a Ray cluster at 127.0.0.1:9"),
    ],
)
def test_a_job_that_can_never_start_is_refused(beside_cluster, shop, tmp_path, options, message):
    done = beside_cluster(*DISTGROW, "train", shop, "--out", tmp_path / "run", *options)
    assert done.returncode == 2 and message in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


def test_a_submitted_job_trains_on_its_cluster_and_sharded_metrics_equal_local_ones(
    beside_cluster, shop, tmp_path
):
    out = tmp_path / "run"
    train = [*DISTGROW, "train", shop, "--out", out, "--set", "train.epochs=3"]
    done = beside_cluster(RAY, "job", "submit", "--address", "http://127.0.0.1:8265", "--", *train)
    assert done.returncode == 0 and "Training on 2 CPU workers" in done.stdout, done.stdout + done.stderr
    assert "Connecting to existing Ray cluster" in (out / "train.log").read_text()
    sharded = beside_cluster(*DISTGROW, "evaluate", out, "--json", "--address", "auto", "--workers", "2")
    assert json.loads(sharded.stdout) == distgrow.evaluate(out, workers=1)
