"""Bring up a Ray cluster of several nodes on one Linux machine, and run a command on its head.

    python cluster/local_nodes.py --nodes 2 -- distgrow train events.parquet --out run --address auto

Each node has its own network, processes, /dev/shm and temporary folder. The nodes reach each other and
nothing else, and they end with this process. It needs iproute2, and root or user namespaces.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from distgrow.launch.private import private_environment

RAY = Path(sys.executable).with_name("ray")
HEAD = "10.77.0.1"
_USER = ["--user"] if os.geteuid() else []


class Nodes:
    def __init__(self, scratch: Path, cpus: int, environment: dict[str, str]) -> None:
        self._scratch, self._cpus, self._own = scratch, cpus, scratch / "t"
        self._own.mkdir()
        self.environment = private_environment(scratch, loopback=False) | environment
        self.environment |= {"TMPDIR": str(self._own), "RAY_TMPDIR": str(self._own)}
        bridge = "ip link add switch type bridge && ip link set switch up"
        self._switch = _held(["unshare", "--net", *(["--map-root-user"] if _USER else [])], bridge)
        self._on_switch = [
            "nsenter",
            f"--target={self._switch.pid}",
            "--net",
            *_USER,
            "--preserve-credentials",
        ]
        self._holders: list[subprocess.Popen[bytes]] = []
        self._started: list[subprocess.Popen[bytes]] = []

    def _pid(self, node: int) -> int:
        return psutil.Process(self._holders[node].pid).children()[0].pid

    def on(self, node: int) -> list[str]:
        """The prefix that runs a command on a node. The head is node 0."""
        spaces = "--net", "--mount", "--pid", *_USER, "--preserve-credentials"
        return ["nsenter", f"--target={self._pid(node)}", *spaces, f"--wd={Path.cwd()}"]

    def start(self, *command: Any, node: int = 0, **options: Any) -> subprocess.Popen[Any]:
        self._started.append(subprocess.Popen([*self.on(node), *command], env=self.environment, **options))
        return self._started[-1]

    def add(self) -> int:
        node = len(self._holders)
        address, log = f"10.77.0.{node + 1}", self._scratch / f"node-{node}.log"
        apart = "unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"
        mounts = f"mount -t tmpfs own /dev/shm && mount -t tmpfs own {self._own}"
        self._holders.append(_held([*self._on_switch, *apart], mounts))
        cable = f"ip link add port{node} up master switch type veth peer name eth0 netns {self._pid(node)}"
        subprocess.run([*self._on_switch, *cable.split()], check=True)
        card = f"ip link set lo up && ip address add {address}/24 dev eth0 && ip link set eth0 up"
        subprocess.run([*self.on(node), "sh", "-c", card], check=True)
        role = f"--address={HEAD}:6379" if node else "--head"
        size = f"--num-cpus={self._cpus}", "--num-gpus=0", "--object-store-memory=200000000"
        with log.open("w") as out:
            command = RAY, "start", role, "--block", f"--node-ip-address={address}", *size
            ray = self.start(*command, node=node, stdout=out, stderr=out)
        while "Ray runtime started" not in log.read_text():
            if ray.poll() is not None:
                raise RuntimeError(f"Node {node} did not start:\n{log.read_text()}")
            time.sleep(0.1)
        return node

    def kill(self, node: int) -> None:
        """As a power cut would."""
        self._holders[node].kill()
        self._holders[node].communicate()

    def close(self) -> None:
        for process in (*self._holders, self._switch):
            process.kill()
        for process in (*self._holders, self._switch, *self._started):
            process.wait()


def _held(prefix: list[str], setup: str) -> subprocess.Popen[bytes]:
    """A process that keeps its namespaces alive until its stdin closes."""
    script = f"{setup} && echo up && read -r"
    holder = subprocess.Popen([*prefix, "bash", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    if holder.stdout is None or holder.stdout.readline() != b"up\n":
        raise RuntimeError("Cannot make Linux namespaces here.")
    return holder


@contextlib.contextmanager
def local_nodes(count: int, cpus: int = 1, **environment: str) -> Iterator[Nodes]:
    with (
        tempfile.TemporaryDirectory(prefix="dg-", dir="/tmp") as scratch,
        contextlib.closing(Nodes(Path(scratch), cpus, environment)) as nodes,
    ):
        for _ in range(count):
            nodes.add()
        yield nodes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="of each node")
    parser.add_argument("command", nargs="*", default=["bash"], help="default: a shell")
    args = parser.parse_args()
    with local_nodes(args.nodes, args.cpus) as nodes:
        return nodes.start(*args.command).wait()


if __name__ == "__main__":
    sys.exit(main())
