import fcntl
import os
import subprocess

import pytest

from tests.launch.commands import DISTGROW, LONG, ONE_THREAD


@pytest.fixture(scope="session")
def unbroken(shop, tmp_path_factory):
    """A run on two workers in which nothing goes wrong. Pytest's processes share one."""
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent
    path = base / "unbroken"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = [*DISTGROW, "train", shop, "--out", path, "--workers=2", *LONG]
        subprocess.run(command, env=ONE_THREAD, check=True)  # which does nothing to a finished run
    return path
