"""A cluster that distgrow did not start: nodes in separate namespaces, which share only the run's storage."""

import os
import re
import subprocess

import pytest
import torch

from cluster.local_nodes import HEAD, RAY, local_nodes
from distgrow.retrieval.run import Run
from distgrow.training.checkpoint import read_state
from tests.launch.commands import DISTGROW, LONG, NETWORK, STEPS, events, weights

pytestmark = pytest.mark.slow

# A dead node is noticed in seconds, not in a minute.
QUICK = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "3",
    "RAY_health_check_timeout_ms": "4000",
}
DASHBOARD = "--address=http://127.0.0.1:8265"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(scope="module")
def nodes(isolated):
    with local_nodes(2, **QUICK, PATH=f"{RAY.parent}:{os.environ['PATH']}") as cluster:
        yield cluster


def finish(process, status=0):
    """The stdout and stderr of a process that must end with this status, and with no traceback."""
    out, error = process.communicate(timeout=300)
    assert process.returncode == status, out + error
    assert "Traceback" not in out + error, out + error
    return out, error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--address=auto", "--workers=3:4"], "3 workers need 3 CPUs, but the cluster can give at most 2"),
        ([f"--address={HEAD}:6379", "--set=train.device=cuda"], "GPUs, but the cluster can give at most 0"),
        (["--address=127.0.0.1:9"], "Cannot reach a Ray cluster at 127.0.0.1:9"),
    ],
)
def test_a_job_that_can_never_start_is_refused(nodes, shop, tmp_path, options, message):
    job = nodes.start(*DISTGROW, "train", shop, "--out", tmp_path / "run", *options, **PIPES)
    _, error = finish(job, status=2)
    assert message in error.splitlines()[-1]
    assert not Run(tmp_path / "run").manifest.exists()


def test_a_failed_command_fails_its_job(nodes, tmp_path):
    command = [*DISTGROW, "train", "none.csv", "--out", tmp_path]
    job = nodes.start(RAY, "job", "submit", DASHBOARD, "--", *command, **PIPES)
    out, _ = finish(job, status=1)
    assert "No file was found at none.csv" in out
    assert "failed" in out


def test_a_submitted_job_outlives_a_node_and_gives_the_single_node_result(
    nodes, shop, unbroken, tmp_path, wait_for
):
    run = tmp_path / "run"
    submit = RAY, "job", "submit", DASHBOARD, "--runtime-env=jobs/runtime-env.yaml", "--"
    job = nodes.start(*submit, *DISTGROW, "train", shop, "--out", run, *LONG, *NETWORK, **PIPES)
    wait_for(lambda: read_state(Run(run)).step > 30 or job.poll() is not None)
    nodes.kill(1)
    nodes.add()
    out, _ = finish(job)
    assert out.count("Training on 2 CPU workers") == 2
    assert re.search(r"Worker \d \(process \d+ on 10\.77\.0\.2\) died", out)
    assert "Starting the workers again" in out
    hosts = [set(start["hosts"]) for start in events(run, "start")]
    assert hosts == [{HEAD, "10.77.0.2"}, {HEAD, "10.77.0.3"}]
    torch.testing.assert_close(weights(run), weights(unbroken), atol=0, rtol=0)


def test_an_elastic_job_goes_on_with_the_nodes_that_are_left(nodes, shop, unbroken, tmp_path, wait_for):
    run = tmp_path / "run"
    job = nodes.start(
        *DISTGROW, "train", shop, "--out", run, "--address=auto", "--workers=1:2", *LONG, *NETWORK, **PIPES
    )
    wait_for(lambda: read_state(Run(run)).step > 30 or job.poll() is not None)
    nodes.kill(2)
    finish(job)
    first, second = events(run, "start")
    assert (first["workers"], second["workers"]) == (2, 1)
    assert second["step"] > 30
    found = read_state(Run(run))
    wanted = read_state(Run(unbroken))
    assert (found.step, found.targets) == (STEPS, wanted.targets)
    assert found.best["ndcg@10"] == pytest.approx(wanted.best["ndcg@10"], rel=0.05)
