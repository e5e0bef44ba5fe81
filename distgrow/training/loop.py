"""The training function. One worker or many, CPU or GPU, every worker runs this."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from distgrow.catalog.team import Team
from distgrow.config import chosen
from distgrow.data.batches import Batches
from distgrow.errors import Diverged
from distgrow.model.network import Network
from distgrow.run import checkpoint
from distgrow.run.checkpoint import State
from distgrow.run.folder import Run
from distgrow.scratch import peak_bytes, release_memory, reuse_memory
from distgrow.training.catalog import lacks_catalog, partition
from distgrow.training.memory import add_memory, lacks_memory
from distgrow.training.pace import Pace, planned_steps, validation_interval
from distgrow.training.step import Stepper
from distgrow.training.validation import Validation

REPORT_STEPS = 10  # between looks at the loss: in between, the host never waits for a GPU
ASKING_SECONDS = 2  # between questions that leave the machine: is a stop asked for, has a node had notice?


def resumed_pace(run: Run, state: State, batches: Batches) -> Pace:
    settings = run.settings.train
    planned = planned_steps(settings, batches.steps_per_epoch)
    if planned != state.planned or not settings.patience:  # a new length earns new patience
        state = replace(state, planned=planned, cooling_from=None, stale=0)
    return Pace(replace(state), settings.patience)


def finished_state(run: Run) -> dict[str, Any] | None:
    """Of a run that has nothing left to do or to repair."""
    pace = resumed_pace(run, checkpoint.read_state(run), run.batches())
    done = pace.state.step >= pace.end and checkpoint.is_whole(run, pace.state.step) and not lacks_memory(run)
    return asdict(pace.state) if done else None


def train(run: Run, team: Team, trained: Callable[[], None] | None = None) -> dict[str, Any]:
    """Train, or go on training, until the end or a request to stop. Returns the state reached.

    `trained` is called once the network has finished, before it gets its memory.
    """
    if team.first(lambda: lacks_catalog(run)):
        partition(run, team)
    release_memory()
    reuse_memory()
    loop = _Loop(run, team)
    state, usage = loop.go(), loop.usage
    del loop.network.table.shard, loop  # DeepSpeed may hold on to the network
    if state["finished"] and trained:
        trained()
    if state["finished"] and team.first(lambda: lacks_memory(run)):
        add_memory(run, team)
    workers = team.each(lambda: usage | {"peak_bytes": peak_bytes()})
    if team.rank == 0:
        run.journal.add("usage", workers=workers)
    return state


class _Loop:
    def __init__(self, run: Run, team: Team) -> None:
        self.run, self.team, self.batches = run, team, run.batches()
        self.network = Network(run.settings, run.tree, team)
        self.stepper = Stepper(self.network, deepspeed=team.size > 1)
        self.saved = self.restore()
        self.pace = resumed_pace(run, self.saved, self.batches)
        self.state, self.validation = self.pace.state, Validation(run, self.network)
        self.interval = validation_interval(
            self.batches.steps_per_epoch, chosen(run.settings.train.batch), len(self.validation)
        )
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
            warn = lambda text: self.report("warning", text=text)  # noqa: E731
            state = found[checkpoint.load(run, found, self.network, self.stepper.optimizer.state, warn)]
        else:
            state = State()
            inherited = partial(checkpoint.fill_from, run.start_record, run.start, self.network)
            team.each(
                partial(self.network.initialise, run.starting_vectors) if run.data.new is None else inherited
            )
        team.first(lambda: checkpoint.go_back_to(run, state))
        return state

    def report(self, event: str, **values: Any) -> None:
        if self.team.rank == 0:
            self.run.journal.add(event, **values)

    def go(self) -> dict[str, Any]:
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
        while state.step < self.pace.end and not stopping:
            validation = min(self.pace.end, (state.step // self.interval + 1) * self.interval)
            stopping, overdue = self.advance(min(REPORT_STEPS, validation - state.step))
            if state.step == validation or stopping or overdue:
                self.check_weights()
                if state.step == validation:
                    self.validate()
                checkpoint.save(self.run, state, self.network, self.stepper.optimizer.state, self.saved)
                self.saved, self.saved_at = replace(state), time.monotonic()
                self.report("checkpoint", step=state.step)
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

    def validate(self) -> None:
        began = time.perf_counter()
        figures = self.validation()
        self.pace.validated(figures)
        self.report(
            "validation",
            step=self.state.step,
            planned=self.state.planned,
            metrics=figures,
            seconds=time.perf_counter() - began,
        )
