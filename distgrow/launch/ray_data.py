"""Prepare a log on a cluster: Ray Data runs the tasks, and their tables pass through shared storage."""

import pickle
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distgrow.data import preparing, sources
from distgrow.data.executor import Executor, Result, Task
from distgrow.data.request import ReadRequest
from distgrow.errors import UserError
from distgrow.launch.job import Cluster
from distgrow.messages import logger
from distgrow.storage import files
from distgrow.storage.files import Location


def prepare(cluster: Cluster, request: ReadRequest, out: Location) -> dict[str, Any]:
    """Prepare a log into `out`, and return its summary. This runs in the driver process."""
    ray.data.DataContext.get_current().enable_progress_bars = False
    inputs = _input_files(request)
    scratch = files.scratch_near(out)
    shared = files.beside(out, f".{out.name}-{uuid.uuid4().hex[:8]}{files.UNFINISHED}")
    probe = shared / "probe.json"
    try:
        files.write_json(probe, {})
        if _seen_by_all_nodes([probe, *inputs]):
            logger.info("Preparing on Ray Data, with %d CPUs.", ray.cluster_resources().get("CPU", 0))
            executor = Executor(scratch, _map_on_ray_data, shared)
        else:
            logger.warning("Not every node sees the log and %s, so this machine prepares it alone.", out)
            executor = Executor(scratch)
        return preparing.keep(preparing.prepare(request, executor), out)
    finally:
        files.remove(shared)


def _input_files(request: ReadRequest) -> list[Location]:
    found = [source for log in request.logs.values() for source in sources.find(log)]
    return list(dict.fromkeys(source.location for source in found if source.location is not None))


def _seen_by_all_nodes(locations: list[Location]) -> bool:
    @ray.remote(num_cpus=0)
    def all_exist() -> bool:
        return all(location.exists() for location in locations)

    answers = []
    for node in ray.nodes():
        if node["Alive"]:
            on_node = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            answers.append(all_exist.options(scheduling_strategy=on_node).remote())
    return all(ray.get(answers))


def _map_on_ray_data(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """A `ParallelMap`. Tasks and results are small records, which travel as one pickle a row."""

    def run_row(row: dict[str, Any]) -> dict[str, Any]:
        outcome: Result | UserError
        try:
            outcome = work(pickle.loads(row["task"]))
        except UserError as error:  # Ray would wrap it, and print a traceback
            outcome = error
        return {"number": row["number"], "outcome": pickle.dumps(outcome)}

    rows = [{"number": number, "task": pickle.dumps(task)} for number, task in enumerate(tasks)]
    dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
    done = dataset.map(run_row, scheduling_strategy="SPREAD").take_all()
    results = []
    for row in sorted(done, key=lambda row: row["number"]):
        outcome = pickle.loads(row["outcome"])
        if isinstance(outcome, UserError):
            raise outcome
        results.append(outcome)
    return results
