import fcntl
import os
import shutil
import subprocess
import sys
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


# The files that take minutes, the longest first.
LONGEST = [
    "test_nodes.py",
    "test_sweeps.py",
    "test_cluster_commands.py",
    "test_private_cluster.py",
    "test_object_storage.py",
    "test_faults.py",
    "test_pages.py",
    "test_benchmark_commands.py",
    "test_buckets.py",
    "test_sharding.py",
]


def pytest_collection_modifyitems(items):
    """Files without slow tests go first, and compile the kernels that slow ones would time out on.

    The others follow from long to short, so that pytest's processes end together.
    """
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    places = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: (item.path in slow_files, places.get(item.path.name, len(places))))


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


@pytest.fixture(scope="session")
def on_two_workers(shop, tmp_path_factory):
    """The folder that `tests.launch.together` fills. Pytest's processes share one."""
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent
    folder = base / "two-workers"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "lists.parquet").exists():
            code = "import sys; from tests.launch.together import fill; fill(*sys.argv[1:])"
            environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            subprocess.run([sys.executable, "-c", code, folder, shop], env=environment, check=True)
    return folder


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
