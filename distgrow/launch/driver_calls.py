"""The functions that a caller passes to `DriverClient.call`.

Each imports its module only when it runs, in the driver process, so that the caller never imports Ray.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from distgrow.launch.job import Cluster, Job, WorkerSpec

if TYPE_CHECKING:
    from distgrow.data.request import ReadRequest
    from distgrow.storage.files import Location


def fit(cluster: Cluster, job: Job) -> Any:
    from distgrow.launch import ray_train

    return ray_train.fit(cluster, job)


def prepare(cluster: Cluster, request: ReadRequest, out: Location) -> dict[str, Any]:
    from distgrow.launch import ray_data

    return ray_data.prepare(cluster, request, out)


def cluster_worker_spec(cluster: Cluster, workers: tuple[int, int] | None, device: str) -> WorkerSpec:
    from distgrow.launch import resources

    return resources.cluster_worker_spec(cluster, workers, device)


def cluster_totals(cluster: Cluster) -> dict[str, float]:
    from distgrow.launch import resources

    return resources.totals(cluster)
