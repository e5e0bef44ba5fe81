import fcntl
import os
import shutil
import subprocess

import pytest

from tests.launch.commands import DISTGROW, LONG, ONE_THREAD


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


@pytest.fixture(scope="session")
def unbroken(shop, tmp_path_factory):
    """What two workers reach when nothing goes wrong. Pytest's processes share one."""
    own = tmp_path_factory.getbasetemp()
    path = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "unbroken"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = [*DISTGROW, "train", shop, "--out", path, "--workers=2", *LONG]
        subprocess.run(command, env=ONE_THREAD, check=True)  # which does nothing to a finished run
    return path
