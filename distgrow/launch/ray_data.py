"""Prepare a log on a cluster: Ray Data runs the tasks, and their tables pass through shared storage."""

import pickle
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distgrow.data import preparing, sources
from distgrow.errors import UserError
from distgrow.launch.job import Cluster
from distgrow.messages import logger
from distgrow.storage import files


def _on_ray_data(work: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
    def do(row: dict[str, Any]) -> dict[str, Any]:
        try:
            outcome = work(pickle.loads(row["task"])[0])
        except UserError as error:
            outcome = error
        return {"number": row["number"], "outcome": pickle.dumps(outcome)}

    rows = [{"number": number, "task": pickle.dumps([task])} for number, task in enumerate(tasks)]
    done = ray.data.from_items(rows, override_num_blocks=len(rows)).map(do, scheduling_strategy="SPREAD")
    outcomes = [
        pickle.loads(row["outcome"]) for row in sorted(done.take_all(), key=lambda row: row["number"])
    ]
    for mistake in (outcome for outcome in outcomes if isinstance(outcome, UserError)):
        raise mistake
    return outcomes


def _seen_by_all(locations: list[files.Location]) -> bool:
    look = ray.remote(num_cpus=0)(lambda: all(location.exists() for location in locations))
    nodes = [
        NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes() if node["Alive"]
    ]
    return all(ray.get([look.options(scheduling_strategy=node).remote() for node in nodes]))


def prepare(cluster: Cluster, request: preparing.ReadRequest, out: files.Location) -> dict[str, Any]:
    ray.data.DataContext.get_current().enable_progress_bars = False
    shared = files.beside(out, f".{out.name}-{uuid.uuid4().hex[:8]}{files.UNFINISHED}")
    inputs = [s.location for log in request.logs.values() for s in sources.find(log) if s.location]
    try:
        files.write_json(shared / "probe.json", {})
        executor = preparing.Executor(files.scratch_near(out))
        if _seen_by_all([shared / "probe.json", *dict.fromkeys(inputs)]):
            executor = preparing.Executor(executor.folder, _on_ray_data, shared)
            logger.info("Preparing on Ray Data, with %d CPUs.", ray.cluster_resources().get("CPU", 0))
        else:
            logger.warning("Not every node sees the log and %s, so this machine prepares it alone.", out)
        return preparing.keep(preparing.prepare(request, executor), out)
    finally:
        files.remove(shared)
