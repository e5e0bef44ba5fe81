"""After its test, a model learns the events that were held out, and its counts take them in."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distgrow.data.batches import Batches
from distgrow.distributed.communicator import Communicator
from distgrow.errors import Damaged
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.retrieval import continuing, defaults, rescorer
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.run import CaughtUpRun, Run
from distgrow.storage import files, locks, tensors
from distgrow.storage.event_log import EventLog
from distgrow.training import checkpoint, loop
from distgrow.training.context import WorkerContext


def lacks_catch_up(run: Run) -> bool:
    """Whether the settings ask for a model that has caught up, and the run has none that is whole."""
    if not run.settings.data.catch_up:
        return False
    caught_up = CaughtUpRun.of(run)
    try:
        if not checkpoint.has_caught_up(run):
            return True
        tensors.Mapped(caught_up.tree_file)
        has_weights = checkpoint.is_whole(caught_up, checkpoint.read_state(caught_up).step)
    except Damaged:
        return True
    return not has_weights or rescorer.lacks_rescorer(caught_up)


def catch_up(tested: Run, comm: Communicator, context: WorkerContext) -> bool:
    """Begin or resume. Every worker calls this. Returns False if they were stopped before the end."""
    run = CaughtUpRun.of(tested)
    run.settings = defaults.for_catching_up(tested.settings, run.learned())
    run.event_log = _QuietLog(tested.progress)
    comm.run_on_rank0(lambda: _begin(run))
    is_finished = loop.train(run, comm, _CatchUpTask(run), context)["finished"]
    if is_finished:
        comm.run_on_rank0(lambda: _finish(run))
    return is_finished


def _begin(run: CaughtUpRun) -> None:
    """What was begun from another model, or was finished and is damaged, goes."""
    tested = run.tested
    locks.check(run.lock_folder, run.token)
    record = {"tested": checkpoint.tested_identity(tested), "finished": False}
    stored = {}
    if tested.catch_up_record.is_file():
        with suppress(Damaged):
            stored = files.read_json(tested.catch_up_record)
    if not record.items() <= stored.items():
        files.remove(tested.catch_up_record)
        files.remove(run.path)
        continuing.grow_from(run, tested)
        files.write_json(tested.catch_up_record, record)
    held_out = int((run.data.offsets[1:] - tested.split.train_stop).sum())
    tested.event_log.add("catch-up", events=held_out)


def _finish(run: CaughtUpRun) -> None:
    locks.check(run.lock_folder, run.token)
    record = run.tested.catch_up_record
    files.write_json(record, files.read_json(record) | {"finished": True})
    files.remove(run.start)


class _QuietLog(EventLog):
    """The run's log, whose steps and metrics stay those of the tested model: it takes only warnings."""

    def add(self, event: str, **values: Any) -> None:
        if event == "warning":
            super().add(event, **values)


@dataclass
class _CatchUpTask:
    """A `Task` with nothing left to validate on."""

    run: CaughtUpRun
    watched: str = metrics.HEADLINE

    def prepare(self, comm: Communicator) -> None:
        pass

    def batches(self) -> Batches:
        return self.run.batches()

    def network(self, comm: Communicator) -> RetrievalModel:
        return RetrievalModel(self.run.settings, self.run.tree, comm)

    def initialise(self, network: RetrievalModel) -> None:
        checkpoint.fill_from(self.run.start_record, self.run.start, network)

    def validation(self, network: RetrievalModel, steps_per_epoch: int) -> None:
        return None

    def needs_finalize(self) -> bool:
        return rescorer.lacks_rescorer(self.run)

    def end(self, comm: Communicator) -> None:
        rescorer.carry_rescorer_over(self.run, comm)
