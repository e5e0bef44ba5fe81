"""Fit a job to a cluster that the user runs, or say at once that it can never fit."""

import os
import socket
from urllib.parse import urlsplit

import ray

from distgrow.errors import UserError
from distgrow.launch.job import Job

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
        raise UserError(f"Cannot reach a Ray cluster at {address}: {error}") from error


def fit_to_cluster(workers: int | None, device: str) -> tuple[int, str, int]:
    """The number of workers, their device, and the CPUs of each."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    now = {kind: sum(int(node.get(kind, 0)) for node in nodes) for kind in ("CPU", "GPU")}
    scalable = ray._private.state.state.get_max_resources_from_cluster_config() or {}
    ever = {kind: max(count, scalable.get(kind, 0)) for kind, count in now.items()}
    if device == "auto":
        device = "cuda" if ever["GPU"] else "cpu"
    if workers is None:
        on_cpus = sum(min(int(node.get("CPU", 0)), _CPU_WORKERS_A_NODE) for node in nodes)
        workers = max(1, now["GPU"] if device == "cuda" else on_cpus)
    for kind in ("GPU", "CPU") if device == "cuda" else ("CPU",):
        if workers > ever[kind]:
            raise UserError(
                f"{workers} workers need {workers} {kind}s, but the cluster can give at most {ever[kind]}."
            )

    def fitting(cpus: int) -> int:
        by_gpus = [int(node.get("GPU", 0)) if device == "cuda" else workers for node in nodes]
        return sum(
            min(int(node.get("CPU", 0)) // cpus, most) for node, most in zip(nodes, by_gpus, strict=True)
        )

    free = int(ray.available_resources().get("CPU", 0)) // workers
    return workers, device, max((cpus for cpus in range(1, free + 1) if fitting(cpus) >= workers), default=1)


def storage(job: Job) -> str:
    """Where Ray Train may keep its own notes. Every node must reach it."""
    return os.path.join(job.scratch if job.address is None else job.run, ".ray")
