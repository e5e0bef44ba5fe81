"""The training loop. One worker or many, CPU or GPU, every worker runs this."""

import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch

from distgrow.distributed.communicator import Communicator
from distgrow.errors import Diverged
from distgrow.host_memory import peak_bytes, release_memory, reuse_memory
from distgrow.storage.run_folder import RunFolder
from distgrow.training import checkpoint
from distgrow.training.checkpoint import State
from distgrow.training.context import WorkerContext
from distgrow.training.optimizer import OptimizerState, initial_state
from distgrow.training.schedule import Schedule, planned_steps
from distgrow.training.step import TrainStep
from distgrow.training.task import Task

_SYNC_STEPS = 10  # between looks at the loss: in between, the host never waits for a GPU
_POLL_SECONDS = 2  # between questions that leave the machine: is a stop requested, has a node had notice?


class TrainResult(TypedDict):
    """Where training has got to."""

    finished: bool  # or else it was stopped, and can be resumed
    step: int
    planned: int  # steps; a run that stopped early has taken fewer
    targets: int
    seconds: float  # of training alone
    best_step: int | None
    best: dict[str, float]  # the validation metrics at `best_step`


def train(
    run: RunFolder,
    comm: Communicator,
    task: Task,
    context: WorkerContext,
    trained: Callable[[], None] | None = None,
    extra_validations: Sequence[int] = (),
) -> TrainResult:
    """Train from the run's latest checkpoint, if it has one, until the end or a request to stop.

    `trained` is called after the last step, before the task is finalized. `extra_validations` are points
    of the run, in percent of its steps, at which a score is reported that changes nothing in training.
    """
    task.prepare(comm)
    release_memory()
    reuse_memory()
    loop = _Loop(run, comm, task, context)
    loop.train(extra_validations)
    result = _result(loop.state)
    usage = asdict(loop.usage)
    del loop.network.table.shard  # to free it for what follows, though DeepSpeed may hold on to the network
    del loop
    if result["finished"]:
        if trained is not None:
            trained()
        if comm.run_on_rank0(task.needs_finalize):
            task.end(comm)
        if comm.rank == 0 and result["best"]:
            run.event_log.add(
                "end", step=result["step"], best_step=result["best_step"], metrics=result["best"]
            )
    usages = comm.run_on_all(lambda: usage | {"peak_bytes": peak_bytes()})
    if comm.rank == 0:
        run.event_log.add("usage", workers=usages)
    return result


def finished_result(run: RunFolder, task: Task) -> TrainResult | None:
    """The result of a run that has nothing left to do or to repair, and None for any other."""
    stored = checkpoint.read_state(run)
    schedule = _resumed_schedule(run, stored, task.batches().steps_per_epoch)
    if stored.step < max(stored.end, schedule.end):
        return None
    if not checkpoint.is_whole(run, stored.step) or task.needs_finalize():
        return None
    return _result(schedule.state)


def _result(state: State) -> TrainResult:
    return TrainResult(
        finished=state.step >= state.end,
        step=state.step,
        planned=state.planned,
        targets=state.targets,
        seconds=state.seconds,
        best_step=state.best_step,
        best=state.best,
    )


def _resumed_schedule(run: RunFolder, stored: State, steps_per_epoch: int) -> Schedule:
    """The schedule under the run's present settings, on a copy of the stored state."""
    settings = run.settings.train
    planned = planned_steps(settings, steps_per_epoch)
    state = replace(stored, planned=planned)
    if planned != stored.planned or not settings.patience:  # early stopping begins anew
        state.cooling_from = None
        state.stale = 0
    return Schedule(state, settings.patience)


@dataclass
class _Usage:
    """A worker's share of the table and of the work, for the benchmarks."""

    rows: int
    targets: int = 0
    cpu_seconds: float = 0.0
    sent_bytes: int = 0


class _Decision(NamedTuple):
    """What all workers do after a few steps."""

    stop: bool
    save: bool


class _Loop:
    """One worker's training of a network: steps, validations and checkpoints."""

    def __init__(self, run: RunFolder, comm: Communicator, task: Task, context: WorkerContext) -> None:
        self.run = run
        self.comm = comm
        self.task = task
        self.context = context
        self.batches = task.batches()
        self.network = task.network(comm)
        optimizer_state = initial_state(self.network)
        self.saved_state = self.restore(optimizer_state)
        use_deepspeed = comm.world_size > 1 or run.settings.train.deepspeed is not None
        self.train_step = TrainStep(self.network, use_deepspeed, optimizer_state)
        self.schedule = _resumed_schedule(run, self.saved_state, self.batches.steps_per_epoch)
        self.state = self.schedule.state
        self.validator = task.validation(self.network, self.batches.steps_per_epoch)
        self.first_step = self.state.step
        self.loss = math.nan  # the mean for a target, over the latest steps of all workers
        self.saved_at = time.monotonic()
        self.polled_at = time.monotonic()
        self.had_preemption_notice = False
        self.usage = _Usage(rows=self.network.table.row_end - self.network.table.row_start)

    def restore(self, optimizer_state: OptimizerState) -> State:
        """Fill the network and the optimizer's state from the latest whole checkpoint, or start afresh."""
        run = self.run
        records = self.comm.run_on_rank0(lambda: [asdict(state) for state in checkpoint.states(run)])
        states = {record["step"]: State(**record) for record in records}
        if states:
            step = checkpoint.load(run, states, self.network, optimizer_state, self.warn)
            state = states[step]
        else:
            self.comm.run_on_all(partial(self.task.initialise, self.network))
            state = State()
        self.comm.run_on_rank0(lambda: checkpoint.go_back_to(run, state))
        return state

    def train(self, extra_validations: Sequence[int]) -> None:
        state = self.state
        self.log_start()
        extra_steps = {math.ceil(state.planned * percent / 100) for percent in extra_validations}
        while state.step < self.schedule.end:
            validation_step = self.next_validation_step()
            extra_steps_ahead = [step for step in extra_steps if step > state.step]
            pause = min(state.step + _SYNC_STEPS, validation_step, *extra_steps_ahead)
            decision = self.advance(pause - state.step)
            is_validation = state.step == validation_step
            is_extra_validation = state.step in extra_steps and not is_validation
            is_checkpoint = is_validation or decision.stop or decision.save
            if is_checkpoint or is_extra_validation:
                self.check_weights()
            if is_validation and self.validator is not None:
                self.schedule.validated(self.validate("validation"), self.task.watched)
            if is_extra_validation:
                self.validate("glimpse")  # the event's stored name
            if is_checkpoint:
                self.save()
            self.context.on_idle()
            if decision.stop:
                break
        if state != self.saved_state:  # the run was shortened to the steps that it had taken already
            self.comm.run_on_rank0(lambda: checkpoint.write_state(self.run, state))

    def next_validation_step(self) -> int:
        if self.validator is None:
            return self.schedule.end
        interval = self.validator.interval
        next_multiple = (self.state.step // interval + 1) * interval
        return min(next_multiple, self.schedule.end)

    def advance(self, steps: int) -> _Decision:
        """Take a few steps, and then agree with the other workers on what follows."""
        state = self.state
        comm = self.comm
        began = time.perf_counter()
        cpu_seconds_before = time.process_time()
        sent_before = comm.meter.sent
        summed_loss = torch.zeros((), device=comm.device)
        targets = 0  # of all workers
        for _ in range(steps):
            batch = self.batches.batch(state.step, comm.rank, comm.world_size)
            summed_loss += self.train_step.step(batch, self.schedule.rate())
            state.step += 1
            targets += batch.targets
        self.loss, decision = self.synchronize(summed_loss.item() / targets)
        if not math.isfinite(self.loss):
            raise self.diverged("The loss")
        if state.step > self.first_step + _SYNC_STEPS:  # the first steps load kernels
            self.usage.targets += targets
            self.usage.cpu_seconds += time.process_time() - cpu_seconds_before
            self.usage.sent_bytes += comm.meter.sent - sent_before
        seconds = time.perf_counter() - began
        state.targets += targets
        state.seconds += seconds
        self.log(
            "progress",
            step=state.step,
            end=self.schedule.end,
            epoch=state.step / self.batches.steps_per_epoch,
            loss=self.loss,
            steps=steps,
            targets=targets,
            seconds=seconds,
        )
        return decision

    def synchronize(self, own_loss: float) -> tuple[float, _Decision]:
        """The sum of the workers' losses, and their decision. What any one of them wants, all do.

        The workers' clocks differ, so they vote on what is due, in the loss's own all-reduce.
        """
        now = time.monotonic()
        wants_poll = now - self.polled_at > _POLL_SECONDS
        wants_stop = self.sees_stop_request(wants_poll) or self.context.terminated()
        wants_save = now - self.saved_at > self.run.settings.train.checkpoint_seconds
        sums = self.comm.all_reduce(torch.tensor([own_loss, wants_stop, wants_save, wants_poll]))
        loss, stop_votes, save_votes, poll_votes = sums.tolist()
        is_new_notice = False
        if poll_votes > 0:
            self.polled_at = now
            has_notice = self.context.preempted()
            is_new_notice = has_notice and not self.had_preemption_notice
            self.had_preemption_notice = has_notice
        return loss, _Decision(stop=stop_votes > 0, save=save_votes > 0 or is_new_notice)

    def sees_stop_request(self, may_poll: bool) -> bool:
        """Only rank 0 looks for the file, and in object storage only when it `may_poll`."""
        is_local = isinstance(self.run.path, Path)
        if self.comm.rank != 0 or not (is_local or may_poll):
            return False
        try:
            return self.run.stop_request.exists()
        except OSError:  # training outlasts an outage of the storage
            return False

    def validate(self, event: str) -> dict[str, float]:
        """Score the validation data, and report the metrics to the launcher and to the run's log."""
        state = self.state
        began = time.perf_counter()
        assert self.validator is not None
        metrics = self.validator()
        seconds = time.perf_counter() - began
        score = metrics[self.task.watched]
        percent = 100 * state.step / state.planned
        self.log(event, step=state.step, planned=state.planned, metrics=metrics, score=score, seconds=seconds)
        self.context.report(
            metrics | {"loss": self.loss, "step": state.step, "percent": percent, "score": score}
        )
        return metrics

    def save(self) -> None:
        optimizer_state = self.train_step.optimizer.state_dict()
        checkpoint.save(self.run, self.state, self.network, optimizer_state, self.saved_state)
        self.saved_state = replace(self.state)
        self.saved_at = time.monotonic()
        self.log("checkpoint", step=self.state.step)

    def check_weights(self) -> None:
        """Raise on every worker if any has a weight that is not finite."""
        tensors = [*self.network.parameters(), *self.network.sharded_state().values()]
        has_diverged = not all(tensor.sum().isfinite() for tensor in tensors)
        diverged_workers = self.comm.all_reduce(torch.tensor([float(has_diverged)]))
        if diverged_workers.item() > 0:
            raise self.diverged("A weight")

    def diverged(self, what: str) -> Diverged:
        saved = self.saved_state.step
        kept = f"The checkpoint of step {saved:,} is unharmed." if saved else "Nothing was checkpointed."
        return Diverged(
            f"{what} became NaN or infinite by step {self.state.step:,}. {kept} "
            "Lower train.lr or train.table_lr, and train into a new folder."
        )

    def log(self, event: str, **values: Any) -> None:
        if self.comm.rank == 0:
            self.run.event_log.add(event, **values)

    def warn(self, text: str) -> None:
        self.log("warning", text=text)

    def log_start(self) -> None:
        processes = self.comm.run_on_all(lambda: (os.getpid(), self.context.host))
        self.log(
            "start",
            step=self.state.step,
            workers=self.comm.world_size,
            device=self.comm.device.type,
            end=self.schedule.end,
            pids=[pid for pid, _ in processes],
            hosts=[host for _, host in processes],
        )
