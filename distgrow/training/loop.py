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

from distgrow.catalog.team import Team
from distgrow.errors import Diverged
from distgrow.run import checkpoint
from distgrow.run.checkpoint import State
from distgrow.run.folder import Run
from distgrow.scratch import peak_bytes, release_memory, reuse_memory
from distgrow.training.course import Course, course_of
from distgrow.training.pace import Pace, planned_steps
from distgrow.training.step import Stepper

REPORT_STEPS = 10  # between looks at the loss: in between, the host never waits for a GPU
ASKING_SECONDS = 2  # between questions that leave the machine: is a stop asked for, has a node had notice?


def resumed_pace(run: Run, state: State, steps_per_epoch: int) -> Pace:
    settings = run.settings.train
    planned = planned_steps(settings, steps_per_epoch)
    if planned != state.planned or not settings.patience:  # a new length earns new patience
        state = replace(state, planned=planned, cooling_from=None, stale=0)
    return Pace(replace(state), settings.patience)


def finished_state(run: Run) -> dict[str, Any] | None:
    """Of a run that has nothing left to do or to repair."""
    course = course_of(run)
    stored = checkpoint.read_state(run)
    pace = resumed_pace(run, stored, course.batches().steps_per_epoch)
    done = stored.step >= max(stored.end, pace.end) and checkpoint.is_whole(run, stored.step)
    return asdict(pace.state) if done and not course.lacks_ending() else None


def train(
    run: Run,
    team: Team,
    course: Course | None = None,
    trained: Callable[[], None] | None = None,
    glimpses: Sequence[int] = (),
) -> dict[str, Any]:
    """Train, or go on training, until the end or a request to stop. Returns the state reached.

    `trained` is called once the network has finished, before the course ends. At the `glimpses`, in percent
    of the steps, a validation score is reported that decides nothing.
    """
    course = course or course_of(run)
    course.prepare(team)
    release_memory()
    reuse_memory()
    loop = _Loop(run, team, course)
    state, usage = loop.go(glimpses), loop.usage
    del loop.network.table.shard, loop  # DeepSpeed may hold on to the network
    if state["finished"] and trained:
        trained()
    if state["finished"] and team.first(course.lacks_ending):
        course.end(team)
    workers = team.each(lambda: usage | {"peak_bytes": peak_bytes()})
    if team.rank == 0:
        run.journal.add("usage", workers=workers)
    return state


class _Loop:
    def __init__(self, run: Run, team: Team, course: Course) -> None:
        self.run, self.team, self.course, self.batches = run, team, course, course.batches()
        self.network = course.network(team)
        self.stepper = Stepper(self.network, deepspeed=team.size > 1)
        self.saved = self.restore()
        self.pace = resumed_pace(run, self.saved, self.batches.steps_per_epoch)
        self.state, self.validation = (
            self.pace.state,
            course.validation(self.network, self.batches.steps_per_epoch),
        )
        self.interval = self.validation.interval
        self.saved_at = self.asked_at = time.monotonic()
        self.warned, self.started = False, self.state.step
        table = self.network.table
        self.usage = {"rows": table.high - table.low, "targets": 0, "cpu_seconds": 0.0, "sent_bytes": 0}

    def restore(self) -> State:
        run, team = self.run, self.team
        found = {
            each["step"]: State(**each)
            for each in team.first(lambda: list(map(asdict, checkpoint.states(run))))
        }
        if found:
            state = found[checkpoint.load(run, found, self.network, self.stepper.optimizer.state, self.warn)]
        else:
            state = State()
            team.each(partial(self.course.initialise, self.network))
        team.first(lambda: checkpoint.go_back_to(run, state))
        return state

    def report(self, event: str, **values: Any) -> None:
        if self.team.rank == 0:
            self.run.journal.add(event, **values)

    def warn(self, text: str) -> None:
        self.report("warning", text=text)

    def go(self, glimpses: Sequence[int]) -> dict[str, Any]:
        state, stopping, team = self.state, False, self.team
        pids, hosts = zip(*team.each(lambda: (os.getpid(), self.run.host)), strict=True)
        self.report(
            "start",
            step=state.step,
            workers=team.size,
            device=team.device.type,
            end=self.pace.end,
            pids=pids,
            hosts=hosts,
        )
        looks = {-(-state.planned * percent // 100) for percent in glimpses}
        while state.step < self.pace.end and not stopping:
            validation = min(self.pace.end, (state.step // self.interval + 1) * self.interval)
            pause = min([validation, *(look for look in looks if look > state.step)])
            stopping, overdue = self.advance(min(REPORT_STEPS, pause - state.step))
            if state.step in looks - {validation}:
                self.check_weights()
                self.validate("glimpse")
            if state.step == validation or stopping or overdue:
                self.check_weights()
                if state.step == validation:
                    self.validate()
                checkpoint.save(self.run, state, self.network, self.stepper.optimizer.state, self.saved)
                self.saved, self.saved_at = replace(state), time.monotonic()
                self.report("checkpoint", step=state.step)
        if state != self.saved:  # it was shortened to the steps that it had taken already
            team.first(lambda: checkpoint.write_state(self.run, state))
        return asdict(state) | {"finished": state.step >= self.pace.end}

    def agreed(self, loss: float) -> tuple[float, bool, bool]:
        """The loss over all workers, whether to stop, and whether a checkpoint is due."""
        run, now = self.run, time.monotonic()
        asking = now - self.asked_at > ASKING_SECONDS
        stop = False
        with suppress(OSError):  # training outlasts an outage of the storage
            stop = (
                self.team.rank == 0 and (asking or isinstance(run.path, Path)) and run.stop_request.exists()
            )
        flags = stop or run.terminated(), now - self.saved_at > run.settings.train.checkpoint_seconds, asking
        loss, stopping, overdue, asking = self.team.sum(torch.tensor([loss, *flags])).tolist()
        if asking:
            self.asked_at, warned, self.warned = now, self.warned, run.preempted()
            overdue += self.warned and not warned
        return loss, stopping > 0, overdue > 0

    def advance(self, steps: int) -> tuple[bool, bool]:
        """Returns what all workers agree on: whether to stop, and whether a checkpoint is overdue."""
        state, team, began, targets = self.state, self.team, time.perf_counter(), 0
        total, cpu, sent = torch.zeros((), device=team.device), time.process_time(), team.meter.sent
        for _ in range(steps):
            batch = self.batches.batch(state.step, team.rank, team.size)
            total += self.stepper.step(batch, self.pace.rate())
            state.step, targets = state.step + 1, targets + batch.targets
        loss, stopping, overdue = self.agreed(total.item() / targets)
        if state.step > self.started + REPORT_STEPS:  # the first steps load kernels
            self.usage["targets"] += targets
            self.usage["cpu_seconds"] += time.process_time() - cpu
            self.usage["sent_bytes"] += team.meter.sent - sent
        if not math.isfinite(loss):
            raise self.diverged("The loss")
        seconds = time.perf_counter() - began
        state.targets, state.seconds = state.targets + targets, state.seconds + seconds
        epoch = state.step / self.batches.steps_per_epoch
        self.report(
            "progress",
            step=state.step,
            end=self.pace.end,
            epoch=epoch,
            loss=loss,
            steps=steps,
            targets=targets,
            seconds=seconds,
        )
        return stopping, overdue

    def check_weights(self) -> None:
        tensors = [*self.network.parameters(), *self.network.sharded_state().values()]
        if self.team.sum(torch.tensor([float(not all(t.sum().isfinite() for t in tensors))])):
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
        if event == "validation":
            self.pace.validated(figures, self.course.watched)
        self.report(
            event,
            step=self.state.step,
            planned=self.state.planned,
            metrics=figures,
            score=figures[self.course.watched],
            seconds=time.perf_counter() - began,
        )
