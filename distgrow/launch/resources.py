"""Fit a job to a cluster that the user runs, or say at once that it does not fit."""

import math
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

import ray

from distgrow.errors import UserError
from distgrow.launch.job import Cluster, WorkerSpec
from distgrow.storage.uris import redacted

_CPU_WORKERS_PER_NODE = 4  # by default; each then takes several threads


@dataclass(frozen=True)
class _Node:
    """The resources of one machine of the cluster."""

    cpus: int
    gpus: int
    memory_bytes: float

    def capacity(self, device: str, threads: int) -> int:
        """How many workers it holds."""
        by_cpus = self.cpus // threads
        return min(by_cpus, self.gpus) if device == "cuda" else by_cpus


def _nodes() -> list[_Node]:
    nodes = []
    for node in ray.nodes():
        if node["Alive"]:
            resources = node["Resources"]
            memory_bytes = resources.get("memory", 0) + resources.get("object_store_memory", 0)
            nodes.append(_Node(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), memory_bytes))
    return nodes


def connect(address: str) -> None:
    """Make this process a driver of the user's cluster."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if url.scheme == "ray":
            raise UserError("Ray Train cannot run over ray://. Use `ray job submit`, or --address on a node.")
        if url.port is not None:  # Ray itself would retry for many minutes
            socket.create_connection((url.hostname, url.port), timeout=10).close()
        ray.init(address=address)
    except (OSError, ValueError) as error:
        raise UserError(redacted(f"Cannot reach a Ray cluster at {address}: {error}", [address])) from None


def cluster_worker_spec(cluster: Cluster, workers: tuple[int, int] | None, device: str) -> WorkerSpec:
    """The workers that the cluster gives, for the (least, most) that the user asks for or by default."""
    nodes = _nodes()
    gpus = sum(node.gpus for node in nodes)
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    if workers is None:
        least = most = _default_workers(nodes, device)
    else:
        least, most = workers
    if device == "cuda":
        _require(least, "GPU", gpus)
    _require(least, "CPU", sum(node.cpus for node in nodes))
    threads = _threads_per_worker(nodes, device, most)
    return WorkerSpec(least, most, device, threads, _bytes_per_worker(nodes, device, threads, least))


def _default_workers(nodes: list[_Node], device: str) -> int:
    if device == "cuda":
        count = sum(node.gpus for node in nodes)
    else:
        count = sum(min(node.cpus, _CPU_WORKERS_PER_NODE) for node in nodes)
    return max(1, count)


def _require(workers: int, resource: str, available: int) -> None:
    if workers > available:
        raise UserError(
            f"{workers} workers need {workers} {resource}s, but the cluster can give at most {available}."
        )


def _threads_per_worker(nodes: list[_Node], device: str, workers: int) -> int:
    """The most CPUs that each of these workers can have, out of those that are free now."""
    free_cpus = int(ray.available_resources().get("CPU", 0))
    for threads in range(free_cpus // workers, 1, -1):
        if sum(node.capacity(device, threads) for node in nodes) >= workers:
            return threads
    return 1


def _bytes_per_worker(nodes: list[_Node], device: str, threads: int, workers: int) -> float:
    """The smallest worker's memory under the best placement, so that only a hopeless job is refused."""
    shares = []  # what each worker on a node has, when there are 1, 2, 3... of them
    for node in nodes:
        for count in range(1, node.capacity(device, threads) + 1):
            shares.append(node.memory_bytes / count)
    shares.sort(reverse=True)
    return shares[workers - 1] if len(shares) >= workers else math.inf


def totals(cluster: Cluster) -> dict[str, float]:
    """The cluster's `CPU`s, `GPU`s and bytes of `memory`, and the `cores` of its largest node."""
    nodes = _nodes()
    return {
        "CPU": sum(node.cpus for node in nodes),
        "GPU": sum(node.gpus for node in nodes),
        "memory": sum(node.memory_bytes for node in nodes),
        "cores": max(1, *(node.cpus for node in nodes)),
    }


def last_line(error: BaseException) -> str:
    """The gist of an error whose text may hold a whole traceback, as Ray's do."""
    text = str(error).strip() or repr(error)
    return text.splitlines()[-1]
