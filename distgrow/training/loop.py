"""The training function. One worker or many, CPU or GPU, every worker runs this."""

import math
import time
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from distgrow.catalog.team import Team
from distgrow.config import chosen
from distgrow.data.batches import Batches
from distgrow.data.split import SAMPLED_USERS, cases
from distgrow.errors import Diverged
from distgrow.evaluation import metrics
from distgrow.model.network import Network
from distgrow.recommendation.ranking import Ranker
from distgrow.run import checkpoint
from distgrow.run.folder import Run
from distgrow.training.pace import Pace, planned_steps, validation_interval
from distgrow.training.step import Stepper, reuse_memory

REPORT_STEPS = 10  # between looks at the loss: in between, the host never waits for a GPU
CHECKPOINT_SECONDS = 600
GATE_EVENTS = 24_000  # the most that the memory's gate learns from


def batches_of(run: Run) -> Batches:
    model, train = run.settings.model, run.settings.train
    return Batches(
        run.split.training(run.data), chosen(model.history), chosen(train.batch), run.settings.seed
    )


def resumed_pace(run: Run, batches: Batches) -> Pace:
    state, settings = checkpoint.read_state(run), run.settings.train
    planned = planned_steps(settings, batches.steps_per_epoch)
    if planned != state.planned or not settings.patience:  # a new length earns new patience
        state.planned, state.cooling_from, state.stale = planned, None, 0
    return Pace(state, settings.patience)


def train(run: Run, team: Team) -> dict[str, Any]:
    """Train, or go on training, until the end or a request to stop. Returns the state reached."""
    reuse_memory()
    return _Loop(run, team).go()


class _Loop:
    def __init__(self, run: Run, team: Team) -> None:
        self.run, self.team, self.batches = run, team, batches_of(run)
        self.pace = resumed_pace(run, self.batches)
        self.state, self.network = self.pace.state, Network(run.settings, run.tree, team)
        self.stepper = Stepper(self.network, deepspeed=team.size > 1)
        if self.state.step:
            checkpoint.load(run, self.state.step, self.network, self.stepper.optimizer.state)
        else:
            with run.starting_vectors() as vectors:
                self.network.initialise(vectors)
        self.validation = np.random.default_rng(run.settings.seed).permutation(run.split.valid)
        sample = self.validation[: 2 * SAMPLED_USERS]
        self.cases, self.ranker = cases(run.data, np.sort(sample)), Ranker(self.network)
        self.interval = validation_interval(
            self.batches.steps_per_epoch, chosen(run.settings.train.batch), len(sample)
        )
        self.saved_at = time.monotonic()

    def report(self, event: str, **values: Any) -> None:
        if self.team.rank == 0:
            self.run.report(event, step=self.state.step, time=time.time(), **values)

    def go(self) -> dict[str, Any]:
        state, stopping = self.state, False
        self.report("start", workers=self.team.size, device=self.team.device.type, end=self.pace.end)
        while state.step < self.pace.end and not stopping:
            validation = min(self.pace.end, (state.step // self.interval + 1) * self.interval)
            stopping, overdue = self.advance(min(REPORT_STEPS, validation - state.step))
            if state.step == validation or stopping or overdue:
                self.check_weights()
                if state.step == validation:
                    self.validate()
                checkpoint.save(self.run, state, self.network, self.stepper.optimizer.state)
                self.saved_at = time.monotonic()
                self.report("checkpoint")
        finished = state.step >= self.pace.end
        if finished and checkpoint.lacks_memory(self.run):
            self.remember()
        return asdict(state) | {"finished": finished}

    def remember(self) -> None:
        from distgrow.run import memory
        from distgrow.training.memory import remember

        run, step, began = self.run, checkpoint.delivered_step(self.run), time.perf_counter()
        if step != self.state.step:
            checkpoint.load(run, step, self.network)
        held_out = cases(run.data, self.validation[:GATE_EVENTS])
        mixture, record = remember(self.network, run.split.training(run.data), *held_out)
        memory.save(run, mixture, record | {"step": step})
        self.report("memory", **record, seconds=time.perf_counter() - began)

    def advance(self, steps: int) -> tuple[bool, bool]:
        """Returns what all workers agree on: whether to stop, and whether a checkpoint is overdue."""
        state, team, began, targets = self.state, self.team, time.perf_counter(), 0
        total = torch.zeros((), device=team.device)
        for _ in range(steps):
            batch = self.batches.batch(state.step, team.rank, team.size)
            total += self.stepper.step(batch, self.pace.rate())
            state.step, targets = state.step + 1, targets + batch.targets
        flags = self.run.stop_request.exists(), time.monotonic() - self.saved_at > CHECKPOINT_SECONDS
        loss, stopping, overdue = team.sum(torch.tensor([total.item() / targets, *flags])).tolist()
        if not math.isfinite(loss):
            raise self.diverged("The loss")
        seconds = time.perf_counter() - began
        state.targets, state.seconds = state.targets + targets, state.seconds + seconds
        epoch = state.step / self.batches.steps_per_epoch
        self.report(
            "progress",
            end=self.pace.end,
            epoch=epoch,
            loss=loss,
            steps=steps,
            targets=targets,
            seconds=seconds,
        )
        return stopping > 0, overdue > 0

    def check_weights(self) -> None:
        tensors = [*self.network.parameters(), *self.network.sharded_state().values()]
        if self.team.sum(torch.tensor([float(not all(t.sum().isfinite() for t in tensors))])):
            raise self.diverged("A weight")

    def diverged(self, what: str) -> Diverged:
        saved = checkpoint.read_state(self.run).step
        kept = f"The checkpoint of step {saved:,} is unharmed." if saved else "Nothing was checkpointed."
        return Diverged(
            f"{what} became NaN or infinite by step {self.state.step:,}. {kept} "
            "Lower train.lr or train.table_lr, and train into a new folder."
        )

    def validate(self) -> None:
        began = time.perf_counter()
        ranks = metrics.model_ranks(self.ranker, *self.cases, drop_seen=not self.run.settings.data.keep_seen)
        figures = metrics.means(ranks)
        self.pace.validated(figures)
        self.report("validation", metrics=figures, seconds=time.perf_counter() - began)
