"""The work of several tests in one job of two workers, since a job's start costs more than any of them."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

import distgrow
from distgrow.errors import Interrupted
from distgrow.launch.worker_group import WorkerGroup, worker_group
from distgrow.retrieval import tasks
from distgrow.retrieval.evaluation.report import evaluate
from distgrow.retrieval.pipeline import Pipeline
from distgrow.retrieval.recommender import Recommender
from distgrow.retrieval.run import Run
from distgrow.training.context import WorkerContext
from tests import seeded
from tests.launch.commands import LONG_SETTINGS, NETWORK_SETTINGS
from tests.training import zero


def request():
    """Of new users, some of whose items the run does not know."""
    history = seeded.typed_baskets(seed=1).to_pandas().query("user_id < 20")
    history.loc[history.item_id % 10 == 9, "item_id"] += 1000
    return {"history": pa.table(history), "exclude": [1, 2], "k": 5}


def fill(folder, shop):
    """Leave in the folder a run under each name, and the other files that `_work` writes."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    trainers = {
        "unbroken": partial(distgrow.train, shop, settings=LONG_SETTINGS | NETWORK_SETTINGS, workers=1),
        "zero": partial(distgrow.train, shop, settings=zero.settings(folder, steps=5), workers=1),
        **{case: partial(seeded.train, case) for case in seeded.CASES},
    }
    # Each command stores its run, and is stopped before the first step.
    with mock.patch.object(WorkerGroup, "train", return_value={"finished": False, "step": 0}):
        for name, train in trainers.items():
            with suppress(Interrupted):
                train(folder / name)
    with worker_group(Run(folder / "unbroken"), 2, "cpu", None) as workers:
        workers(_work, folder=folder, names=list(trainers))


def _work(_, comm, folder, names):
    for name in names:
        tasks.train(Run(folder / name), comm, WorkerContext())
    zero.save_variants(folder, comm)

    run = Run(folder / "caught-up")
    report = evaluate(run, comm)
    lists = Recommender(Pipeline(run, comm=comm)).recommend(**request())
    if comm.rank == 0:
        (folder / "report.json").write_text(json.dumps(report))
        pq.write_table(lists, folder / "lists.parquet")
    comm.barrier()
