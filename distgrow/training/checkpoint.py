"""Checkpoints. Each worker writes its own rows; a checkpoint exists once its `state.json` does."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

from torch import Tensor

from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.errors import Damaged, UserError
from distgrow.messages import logger
from distgrow.storage import files, locks, tensors
from distgrow.storage.files import Location
from distgrow.storage.migrations import weights as migrated
from distgrow.storage.migrations.runs import rows_manifest
from distgrow.storage.run_folder import RunFolder

_STATE = "state.json"
SHARDS = "shards.json"
DENSE = "dense.safetensors"
_OPTIMIZER = "optimizer.safetensors"
COOLING = 0.15  # an early stop first lets the rate fall to zero, over this share of the steps so far
AnyRun = TypeVar("AnyRun", bound=RunFolder)


class Sharded(Protocol):
    """A model with dense weights, and rows of which each worker holds a shard."""

    @property
    def table(self) -> ShardedEmbedding: ...

    def state_dict(self) -> dict[str, Any]: ...

    def sharded_state(self) -> dict[str, Tensor]: ...


@dataclass
class State:
    """Where training stands. With the checkpoint of `step` it is all that a resumed run needs."""

    step: int = 0
    targets: int = 0
    seconds: float = 0.0  # of training alone
    planned: int = 0  # steps
    cooling_from: int | None = None  # the step at which validation stopped improving
    stale: int = 0  # validations since the trend was at its peak
    trend: float = 0.0  # a running mean of validation NDCG@10
    peak: float = 0.0  # of the trend
    best_step: int | None = None
    best: dict[str, float] = field(default_factory=dict)  # validation metrics at `best_step`

    @property
    def end(self) -> int:
        """The step at which training will end."""
        if self.cooling_from is None:
            return self.planned
        return min(self.planned, math.ceil(self.cooling_from * (1 + COOLING)))


def folder_of(run: RunFolder, step: int) -> Location:
    return run.checkpoints / f"step-{step:09d}"


def states(run: RunFolder) -> list[State]:
    """The states of the finished checkpoints, the latest first."""
    found = {}
    damage = None
    for folder in (run.checkpoints, *files.entries(run.checkpoints, "step-*")):
        try:
            if (folder / _STATE).exists():
                state = State(**files.read_json(folder / _STATE))
                found[state.step] = state
        except Damaged as error:
            damage = error
            logger.warning("%s", error)
    if damage and not found:
        raise damage
    return [found[step] for step in sorted(found, reverse=True)]


def read_state(run: RunFolder) -> State:
    return next(iter(states(run)), State())


def save(run: RunFolder, state: State, network: Sharded, optimizer: dict[str, Tensor], before: State) -> None:
    """Write a checkpoint. Every worker must call this.

    `before` is the state of the previous checkpoint. That one and the best are kept, and the rest removed.
    """
    folder = folder_of(run, state.step)
    table = network.table
    comm = table.comm

    def write() -> tensors.Checksums:
        locks.check(run.lock_folder, run.token)
        written = tensors.write_rows(folder, table.row_start, network.sharded_state())
        if comm.rank == 0:
            written |= tensors.write(folder / DENSE, network.state_dict())
            written |= tensors.write(folder / _OPTIMIZER, optimizer)
        return written

    def commit(written: list[tensors.Checksums]) -> None:
        locks.check(run.lock_folder, run.token)
        files.write_json(folder / SHARDS, tensors.record_of(written))
        write_state(run, state)
        keep_only(run, state.step, state.best_step, before.step, before.best_step)

    try:
        written = comm.run_on_all(write)
        comm.run_on_rank0(partial(commit, written))
    except (UserError, OSError) as error:
        with suppress(OSError, UserError):
            locks.check(run.lock_folder, run.token)
            if comm.rank == 0 and not (folder / _STATE).exists():
                files.remove(folder)
        kept = f"The checkpoint of step {before.step:,} is unharmed, and the" if before.step else "The"
        raise UserError(f"{str(error).rstrip('.')}. {kept} same command resumes the run.") from error


def write_state(run: RunFolder, state: State) -> None:
    for where in (folder_of(run, state.step), run.checkpoints):
        files.write_json(where / _STATE, asdict(state))


def keep_only(run: RunFolder, *steps: int | None) -> None:
    kept = {folder_of(run, step) for step in steps if step}
    for other in set(files.entries(run.checkpoints, "step-*")) - kept:
        files.remove(other / _STATE)  # first, so that half a checkpoint never looks whole
        files.remove(other)


def go_back_to(run: RunFolder, state: State) -> None:
    """Drop what lies beyond a checkpoint: damaged ones, and one that a crash left unfinished."""
    locks.check(run.lock_folder, run.token)
    if read_state(run).step != state.step:
        files.write_json(run.checkpoints / _STATE, asdict(state))
    begun = (int(folder.name.removeprefix("step-")) for folder in run.checkpoints.glob("step-*"))
    keep_only(run, *(step for step in begun if step <= state.step))


def _fill(run: RunFolder, step: int, network: Sharded, optimizer: dict[str, Tensor] | None) -> None:
    fill_from(folder_of(run, step) / SHARDS, folder_of(run, step), network, optimizer)


def dense_weights(folder: Location, manifest: Location) -> dict[str, Tensor]:
    stored = tensors.Mapped(folder / DENSE, rows_manifest(manifest)["checksums"])
    return migrated.dense_weights(stored, manifest)


def fill_from(
    manifest: Location, folder: Location, network: Sharded, optimizer: dict[str, Tensor] | None = None
) -> None:
    record = rows_manifest(manifest)
    table = network.table
    tensors.fill(network.state_dict(), dense_weights(folder, manifest))
    if optimizer is not None:
        stored_state = tensors.Mapped(folder / _OPTIMIZER, record["checksums"])
        tensors.fill(
            optimizer, migrated.optimizer_state(stored_state, tensors.Mapped(folder / DENSE), manifest)
        )
    for first, stored in tensors.read_rows(folder, record, table.row_start, table.row_end):
        for name, tensor in network.sharded_state().items():
            start = first - table.row_start
            tensor[start : start + len(stored[name])] = stored[name]


def load(
    run: RunFolder,
    steps: Iterable[int],
    network: Sharded,
    optimizer: dict[str, Tensor] | None = None,
    warn: Callable[[str], None] = logger.warning,
) -> int:
    """Fill a network, however it is sharded, from the first of these checkpoints that is whole.

    Returns the step of that checkpoint.
    """
    damage: list[Damaged] = []
    for step in dict.fromkeys(steps):
        try:
            network.table.comm.run_on_all(partial(_fill, run, step, network, optimizer))
        except Damaged as error:
            damage.append(error)
            continue
        for problem in damage:
            warn(f"{problem} The checkpoint of step {step:,} is used instead.")
        return step
    raise damage[0]


def is_whole(run: RunFolder, step: int) -> bool:
    return tensors.is_whole(folder_of(run, step), SHARDS)


def identity(run: RunFolder) -> str:
    """A hash of the run's model. It is the same wherever the run is moved."""
    step = delivered_steps(run)[0]
    shards = folder_of(run, step) / SHARDS
    with suppress(Damaged):
        files.read_json(shards)  # refuses a newer format, which would pass for another model
    weights = shards.read_bytes() if shards.is_file() else b""  # their checksums
    return hashlib.sha256(f"{run.fingerprint} {run.settings.seed} {step}".encode() + weights).hexdigest()


def tested_identity(run: RunFolder) -> str:
    """A hash of all that catching up starts from: the run's model, with its rescorer."""
    rescorer = json.dumps(run.rescorer_report().get("checksums"), sort_keys=True)
    return hashlib.sha256(f"{identity(run)} {rescorer}".encode()).hexdigest()


def has_caught_up(run: RunFolder) -> bool:
    """Whether the run has a finished model that goes on from its present one to the held-out events."""
    if not run.settings.data.catch_up or not run.catch_up_record.is_file():
        return False
    record = files.read_json(run.catch_up_record)
    return bool(record["finished"] and record["tested"] == tested_identity(run))


def unfinished_because(run: RunFolder) -> str | None:
    """Why a run's model is not yet the one that its training will deliver."""
    delivered = delivered_steps(run)[0]
    state = read_state(run)
    if state.step < state.end:
        return f"has trained {state.step:,} of its {state.end:,} steps"
    if run.wants_rescorer and run.rescorer_report().get("step") != delivered:
        return "has yet to get its transition memory"
    if run.settings.data.catch_up and run.shared is None and not has_caught_up(run):
        return "has yet to learn its held-out events"
    return None


def require_finished(run: AnyRun, unfinished: bool = False) -> AnyRun:
    """With `unfinished`, a run that was stopped or is still training is taken too, with a warning."""
    reason = unfinished_because(run)
    if reason is None:
        return run
    if not unfinished:
        raise UserError(
            f"{run.path} is unfinished: it {reason}. Its training command resumes it. "
            "To use it as it is, give --unfinished."
        )
    logger.warning("%s is unfinished: it %s.", run.path, reason)
    return run


def delivered_steps(run: RunFolder) -> list[int]:
    """The checkpoint that is the run's model (the best on validation, or else the latest), then the rest."""
    found = states(run)
    if not found:
        raise UserError(f"{run.path} has no checkpoint yet. Run its `distgrow train` command again.")
    return [found[0].best_step or found[0].step, *(state.step for state in found)]
