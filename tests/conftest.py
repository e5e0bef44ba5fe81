import os
import shutil
import subprocess
import time
from pathlib import Path

import hypothesis
import pyarrow.parquet as pq
import pytest
import torch

import distgrow
from distgrow import cli
from distgrow.data.synthetic import shop_log

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Processes that share cores, as pytest's own do, crawl if their idle threads spin.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Ray's workers import the functions that tests hand them.
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    path = tmp_path_factory.mktemp("shop") / "events.parquet"
    pq.write_table(shop_log(users=1200, items=300), path)
    return path


@pytest.fixture(scope="session")
def trained(shop, tmp_path_factory):
    """A finished run, which tests must leave as it is."""
    path = tmp_path_factory.mktemp("trained") / "run"
    distgrow.train(shop, path, {"train.epochs": 8, "data.keep_seen": False}, workers=1)
    return path


@pytest.fixture(scope="module")
def isolated():
    """A prefix that runs a command in a network namespace which has only loopback, so no way out."""
    user = [] if os.geteuid() == 0 else ["--user"]
    unshare = ["unshare", "--net", *(["--map-root-user"] if user else [])]
    if (
        not all(map(shutil.which, ("unshare", "nsenter", "ip")))
        or subprocess.run([*unshare, "true"]).returncode
    ):
        assert not os.environ.get("CI"), "CI must be able to make network namespaces"
        pytest.skip("needs Linux network namespaces and iproute2")
    script = "ip link set lo up && echo up && exec cat"
    with subprocess.Popen(
        [*unshare, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"up\n"
        yield ["nsenter", "--target", str(holder.pid), "--net", *user, "--preserve-credentials"]


@pytest.fixture(scope="session")
def minio():
    """The program. It is only ever started in a network namespace that has no way out."""
    if not shutil.which("minio"):
        assert not os.environ.get("CI"), "CI must have MinIO"
        pytest.skip("needs MinIO's server")
    return shutil.which("minio")


@pytest.fixture
def command(capsys):
    """Run the command line in this process: (status, stdout, stderr)."""

    def run(*arguments):
        return cli.run([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def wait_for():
    def wait(condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.1)

    return wait
