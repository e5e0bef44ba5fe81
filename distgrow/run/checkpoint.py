"""Checkpoints. Each worker writes its own rows; a checkpoint exists once `state.json` names it."""

from __future__ import annotations

import itertools
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from distgrow import files
from distgrow.errors import UserError
from distgrow.model.network import Network
from distgrow.run.folder import Run, damage_named

_STRETCH = 1 << 16  # rows read at a time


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


def _folder(run: Run, step: int) -> Path:
    return run.checkpoints / f"step-{step:09d}"


def shard_path(folder: Path, low: int, high: int) -> Path:
    return folder / f"rows-{low}-{high}.safetensors"


def read_state(run: Run) -> State:
    path = run.checkpoints / "state.json"
    return State(**files.read_json(path)) if path.exists() else State()


def write(path: Path, tensors: dict[str, Tensor]) -> None:
    with files.atomic(path) as draft:
        safetensors.torch.save_file(
            {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, draft
        )
        draft.chmod(path.parent.stat().st_mode & 0o666)  # safetensors would leave it to its owner alone


def save(run: Run, state: State, network: Network, optimizer: dict[str, Tensor]) -> None:
    """Every worker calls this. The latest and the best checkpoint are kept."""
    team, table, folder = network.team, network.table, _folder(run, state.step)
    folder.mkdir(parents=True, exist_ok=True)
    if table.low < table.high:
        write(shard_path(folder, table.low, table.high), network.sharded_state())
    if team.rank == 0:
        write(folder / "dense.safetensors", network.state_dict())
        write(folder / "optimizer.safetensors", optimizer)
        files.write_json(folder / "shards.json", {"cuts": table.cuts.tolist()})
    team.wait()
    if team.rank == 0:
        files.write_json(run.checkpoints / "state.json", asdict(state))
        for other in run.checkpoints.glob("step-*"):
            if other not in (folder, _folder(run, state.best_step or state.step)):
                shutil.rmtree(other)
    team.wait()


def load(run: Run, step: int, network: Network, optimizer: dict[str, Tensor] | None = None) -> None:
    """Fill a network, which may be sharded otherwise than the one that was saved."""
    folder, table = _folder(run, step), network.table
    fill(folder / "dense.safetensors", network.state_dict())
    if optimizer is not None:
        fill(folder / "optimizer.safetensors", optimizer)
    for low, high in itertools.pairwise(files.read_json(folder / "shards.json")["cuts"]):
        first, last = max(low, table.low), min(high, table.high)
        for at in range(first, last, _STRETCH):
            end, path = min(last, at + _STRETCH), shard_path(folder, low, high)
            with damage_named(path), safetensors.safe_open(path, "pt") as file:
                for name, tensor in network.sharded_state().items():
                    tensor[at - table.low : end - table.low] = file.get_slice(name)[at - low : end - low]


def fill(path: Path, tensors: dict[str, Tensor]) -> None:
    with damage_named(path), safetensors.safe_open(path, "pt") as file:
        for name, tensor in tensors.items():
            tensor.copy_(file.get_tensor(name))


def lacks_memory(run: Run) -> bool:
    """Whether the delivered checkpoint has yet to get the memory that the settings ask for."""
    return run.settings.model.memory and run.remembered().get("step") != delivered_step(run)


def delivered_step(run: Run) -> int:
    """The checkpoint that `evaluate` and `recommend` use: the best on validation, or else the latest."""
    state = read_state(run)
    if not state.step:
        raise UserError(f"{run.path} has no checkpoint yet. Run its `distgrow train` command again.")
    return state.best_step or state.step
