"""A Ray cluster that contacts nothing beyond this machine. Whatever starts Ray locally goes through here."""

import contextlib
import os
import secrets
import sys
from pathlib import Path

import psutil


def private_environment(scratch: Path, loopback: bool = True) -> dict[str, str]:
    """The environment for a process that will start Ray. It must be in place before `import ray`.

    Nodes that are to find each other cannot keep to `loopback`, so they need a network with no way out.
    """
    home = scratch / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # without it, Ray probes cloud metadata addresses
    confined = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds loopback, and skips the search for a LAN address
        **dict.fromkeys(
            ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo"
        ),
    }
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    return inherited | {
        "HOME": str(home),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local")),
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",  # turning them off still posts once
        **(confined if loopback else {}),
        "RAY_AUTH_MODE": "token",  # other users of this machine reach loopback too
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TRAIN_METRICS_ENABLED": "0",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # the workers share this interpreter
    }


def kill_descendants(pid: int) -> None:
    """End every process under `pid`, and wait until they are gone."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while family := [p for p in psutil.Process(pid).children(recursive=True) if _alive(p)]:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            while any(map(_alive, family)):
                psutil.wait_procs(family, timeout=0.01)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
