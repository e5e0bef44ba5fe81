"""The training function. One worker or many, CPU or GPU, every worker runs this."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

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

REPORT_STEPS = 10  # between looks at the loss: in between, the host never waits for a GPU
ASKING_SECONDS = 2  # between questions that leave the machine: is a stop asked for, has a node had notice?


def resumed_schedule(run: RunFolder, state: State, steps_per_epoch: int) -> Schedule:
    settings = run.settings.train
    planned = planned_steps(settings, steps_per_epoch)
    if planned != state.planned or not settings.patience:  # a new length earns new patience
        state = replace(state, planned=planned, cooling_from=None, stale=0)
    return Schedule(replace(state), settings.patience)


def finished_state(run: RunFolder, task: Task) -> dict[str, Any] | None:
    """Of a run that has nothing left to do or to repair."""
    stored = checkpoint.read_state(run)
    schedule = resumed_schedule(run, stored, task.batches().steps_per_epoch)
    done = stored.step >= max(stored.end, schedule.end) and checkpoint.is_whole(run, stored.step)
    return asdict(schedule.state) if done and not task.needs_finalize() else None


def train(
    run: RunFolder,
    comm: Communicator,
    task: Task,
    context: WorkerContext,
    trained: Callable[[], None] | None = None,
    extra_validations: Sequence[int] = (),
) -> dict[str, Any]:
    """Train, or go on training, until the end or a request to stop. Returns the state reached.

    `trained` is called once the network has finished, before the task is finalized. At the
    `extra_validations`, in percent of the steps, a validation score is reported that decides nothing.
    """
    task.prepare(comm)
    release_memory()
    reuse_memory()
    loop = _Loop(run, comm, task, context)
    state, usage = loop.go(extra_validations), loop.usage
    del loop.network.table.shard, loop  # DeepSpeed may hold on to the network
    if state["finished"] and trained:
        trained()
    if state["finished"] and comm.run_on_rank0(task.needs_finalize):
        task.end(comm)
    workers = comm.run_on_all(lambda: usage | {"peak_bytes": peak_bytes()})
    if comm.rank == 0:
        run.event_log.add("usage", workers=workers)
    return state


class _Loop:
    def __init__(self, run: RunFolder, comm: Communicator, task: Task, context: WorkerContext) -> None:
        self.context = context
        self.run, self.comm, self.task, self.batches = run, comm, task, task.batches()
        self.network = task.network(comm)
        optimizer_state = initial_state(self.network)
        self.saved = self.restore(optimizer_state)
        deepspeed = comm.world_size > 1 or run.settings.train.deepspeed is not None
        self.train_step = TrainStep(self.network, deepspeed, optimizer_state)
        self.schedule = resumed_schedule(run, self.saved, self.batches.steps_per_epoch)
        self.state, self.validation = (
            self.schedule.state,
            task.validation(self.network, self.batches.steps_per_epoch),
        )
        self.interval = self.validation.interval
        self.saved_at = self.asked_at = time.monotonic()
        self.warned, self.started = False, self.state.step
        table = self.network.table
        self.usage = {
            "rows": table.row_end - table.row_start,
            "targets": 0,
            "cpu_seconds": 0.0,
            "sent_bytes": 0,
        }

    def restore(self, optimizer_state: OptimizerState) -> State:
        run, comm = self.run, self.comm
        found = {
            each["step"]: State(**each)
            for each in comm.run_on_rank0(lambda: list(map(asdict, checkpoint.states(run))))
        }
        if found:
            state = found[checkpoint.load(run, found, self.network, optimizer_state, self.warn)]
        else:
            state = State()
            comm.run_on_all(partial(self.task.initialise, self.network))
        comm.run_on_rank0(lambda: checkpoint.go_back_to(run, state))
        return state

    def report(self, event: str, **values: Any) -> None:
        if self.comm.rank == 0:
            self.run.event_log.add(event, **values)

    def warn(self, text: str) -> None:
        self.report("warning", text=text)

    def go(self, extra_validations: Sequence[int]) -> dict[str, Any]:
        state, stopping, comm = self.state, False, self.comm
        pids, hosts = zip(*comm.run_on_all(lambda: (os.getpid(), self.context.host)), strict=True)
        self.report(
            "start",
            step=state.step,
            workers=comm.world_size,
            device=comm.device.type,
            end=self.schedule.end,
            pids=pids,
            hosts=hosts,
        )
        looks = {-(-state.planned * percent // 100) for percent in extra_validations}
        while state.step < self.schedule.end and not stopping:
            validation = min(self.schedule.end, (state.step // self.interval + 1) * self.interval)
            pause = min([validation, *(look for look in looks if look > state.step)])
            stopping, overdue = self.advance(min(REPORT_STEPS, pause - state.step))
            if state.step in looks - {validation}:
                self.check_weights()
                self.validate("glimpse")
            if state.step == validation or stopping or overdue:
                self.check_weights()
                if state.step == validation:
                    self.validate()
                checkpoint.save(
                    self.run, state, self.network, self.train_step.optimizer.state_dict(), self.saved
                )
                self.saved, self.saved_at = replace(state), time.monotonic()
                self.report("checkpoint", step=state.step)
        if state != self.saved:  # it was shortened to the steps that it had taken already
            comm.run_on_rank0(lambda: checkpoint.write_state(self.run, state))
        return asdict(state) | {"finished": state.step >= self.schedule.end}

    def agreed(self, loss: float) -> tuple[float, bool, bool]:
        """The loss over all workers, whether to stop, and whether a checkpoint is due."""
        run, now = self.run, time.monotonic()
        asking = now - self.asked_at > ASKING_SECONDS
        stop = False
        with suppress(OSError):  # training outlasts an outage of the storage
            stop = (
                self.comm.rank == 0 and (asking or isinstance(run.path, Path)) and run.stop_request.exists()
            )
        flags = (
            stop or self.context.terminated(),
            now - self.saved_at > run.settings.train.checkpoint_seconds,
            asking,
        )
        loss, stopping, overdue, asking = self.comm.all_reduce(torch.tensor([loss, *flags])).tolist()
        if asking:
            self.asked_at, warned, self.warned = now, self.warned, self.context.preempted()
            overdue += self.warned and not warned
        return loss, stopping > 0, overdue > 0

    def advance(self, steps: int) -> tuple[bool, bool]:
        """Returns what all workers agree on: whether to stop, and whether a checkpoint is overdue."""
        state, comm, began, targets = self.state, self.comm, time.perf_counter(), 0
        total, cpu, sent = torch.zeros((), device=comm.device), time.process_time(), comm.meter.sent
        for _ in range(steps):
            batch = self.batches.batch(state.step, comm.rank, comm.world_size)
            total += self.train_step.step(batch, self.schedule.rate())
            state.step, targets = state.step + 1, targets + batch.targets
        loss, stopping, overdue = self.agreed(total.item() / targets)
        if state.step > self.started + REPORT_STEPS:  # the first steps load kernels
            self.usage["targets"] += targets
            self.usage["cpu_seconds"] += time.process_time() - cpu
            self.usage["sent_bytes"] += comm.meter.sent - sent
        if not math.isfinite(loss):
            raise self.diverged("The loss")
        seconds = time.perf_counter() - began
        state.targets, state.seconds = state.targets + targets, state.seconds + seconds
        epoch = state.step / self.batches.steps_per_epoch
        self.report(
            "progress",
            step=state.step,
            end=self.schedule.end,
            epoch=epoch,
            loss=loss,
            steps=steps,
            targets=targets,
            seconds=seconds,
        )
        return stopping, overdue

    def check_weights(self) -> None:
        tensors = [*self.network.parameters(), *self.network.sharded_state().values()]
        if self.comm.all_reduce(torch.tensor([float(not all(t.sum().isfinite() for t in tensors))])):
            raise self.diverged("A weight")

    def diverged(self, what: str) -> Diverged:
        saved = self.saved.step
        kept = f"The checkpoint of step {saved:,} is unharmed." if saved else "Nothing was checkpointed."
        return Diverged(
            f"{what} became NaN or infinite by step {self.state.step:,}. {kept} "
            "Lower train.lr or train.table_lr, and train into a new folder."
        )

    def validate(self, event: str = "validation") -> None:
        began = time.perf_counter()
        figures = self.validation()
        percent = 100 * self.state.step / self.state.planned
        score = figures[self.task.watched]
        self.context.report(figures | {"step": self.state.step, "percent": percent, "score": score})
        if event == "validation":
            self.schedule.validated(figures, self.task.watched)
        self.report(
            event,
            step=self.state.step,
            planned=self.state.planned,
            metrics=figures,
            score=figures[self.task.watched],
            seconds=time.perf_counter() - began,
        )
