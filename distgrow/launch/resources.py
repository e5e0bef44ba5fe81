"""Fit a job to a cluster that the user runs, or say at once that it can never fit."""

import math
import socket
from urllib.parse import urlsplit

import ray

from distgrow.errors import UserError
from distgrow.launch.job import Cluster, WorkerSpec
from distgrow.storage.uris import redacted

_CPU_WORKERS_A_NODE = 4  # by default; each then takes several threads


def connect(address: str) -> None:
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
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    now = {kind: sum(int(node.get(kind, 0)) for node in nodes) for kind in ("CPU", "GPU")}
    scalable = ray._private.state.state.get_max_resources_from_cluster_config() or {}
    ever = {kind: max(count, scalable.get(kind, 0)) for kind, count in now.items()}
    if device == "auto":
        device = "cuda" if ever["GPU"] else "cpu"
    on_cpus = sum(min(int(node.get("CPU", 0)), _CPU_WORKERS_A_NODE) for node in nodes)
    least, most = workers or [max(1, now["GPU"] if device == "cuda" else on_cpus)] * 2
    for kind in ("GPU", "CPU") if device == "cuda" else ("CPU",):
        if least > ever[kind]:
            raise UserError(
                f"{least} workers need {least} {kind}s, but the cluster can give at most {ever[kind]}."
            )

    def room(cpus: int) -> list[int]:
        by_gpus = [int(node.get("GPU", 0)) if device == "cuda" else most for node in nodes]
        return [min(int(node.get("CPU", 0)) // cpus, gpus) for node, gpus in zip(nodes, by_gpus, strict=True)]

    free = int(ray.available_resources().get("CPU", 0)) // most
    threads = max((cpus for cpus in range(1, free + 1) if sum(room(cpus)) >= most), default=1)
    # A job is refused only if no placement could hold it, so the roomiest nodes count.
    sizes = [
        (node.get("memory", 0) + node.get("object_store_memory", 0), n)
        for node, n in zip(nodes, room(threads), strict=True)
    ]
    shares = sorted(
        (size / (n + 1) for size, workers_there in sizes for n in range(workers_there)), reverse=True
    )
    known = len(shares) >= least and ever == now
    return WorkerSpec(least, most, device, threads, shares[least - 1] if known else math.inf)


def totals(cluster: Cluster) -> dict[str, float]:
    """What the cluster has or may get, and the `cores` of its largest node."""
    now, scalable = (
        ray.cluster_resources(),
        ray._private.state.state.get_max_resources_from_cluster_config() or {},
    )
    ever = {kind: max(now.get(kind, 0), min(scalable.get(kind, 0), 10**6)) for kind in ("CPU", "GPU")}
    memory = (now["memory"] + now["object_store_memory"]) * (1 if ever["CPU"] == now.get("CPU") else math.inf)
    return ever | {"memory": memory, "cores": max(node["Resources"].get("CPU", 1) for node in ray.nodes())}


def last_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[-1]
