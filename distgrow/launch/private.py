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
    environment = dict(os.environ)
    environment.pop("RAY_ADDRESS", None)
    environment.setdefault("PYTHONUSERBASE", os.path.expanduser("~/.local"))  # it would follow HOME
    if environment.get("PYTHONPATH"):  # Ray's processes have another working folder
        folders = environment["PYTHONPATH"].split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders))
    environment |= {
        "HOME": str(home),
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",  # turning them off still posts once
        "RAY_AUTH_MODE": "token",  # other users of this machine reach loopback too
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TRAIN_METRICS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # the workers share this interpreter
    }
    if loopback:
        interface = "lo0" if sys.platform == "darwin" else "lo"
        environment |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds loopback, and looks for no LAN address
            "GLOO_SOCKET_IFNAME": interface,
            "NCCL_SOCKET_IFNAME": interface,
        }
    return environment


def kill_descendants(pid: int) -> None:
    """End every process under `pid`, and wait until they are gone."""
    while descendants := _living_descendants(pid):  # one may have started another meanwhile
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        while any(map(_is_alive, descendants)):
            psutil.wait_procs(descendants, timeout=0.01)


def _living_descendants(pid: int) -> list[psutil.Process]:
    try:
        descendants = psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []
    return [process for process in descendants if _is_alive(process)]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
