"""A run's transition memory on disk. It exists once `memory.json` names its shards."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from distgrow import files
from distgrow.data.arrays import offsets_of
from distgrow.memory.gate import Gate
from distgrow.memory.mixture import Mixture
from distgrow.memory.transitions import Transitions
from distgrow.model.network import Network
from distgrow.run.checkpoint import fill, shard_path, write
from distgrow.run.folder import Run, damage_named


def _gate(run: Run) -> Path:
    return run.memory / "gate.safetensors"


def save(run: Run, mixture: Mixture, record: dict[str, Any]) -> None:
    """Every worker calls this. The first one's gate and record are kept."""
    transitions, table, team = mixture.transitions, mixture.network.table, mixture.network.team
    run.memory.mkdir(exist_ok=True)
    arrays = {"offsets": transitions.offsets, "entries": transitions.entries}
    arrays["late"] = transitions.late[table.low : table.high]
    if table.low < table.high:
        write(
            shard_path(run.memory, table.low, table.high), {n: torch.from_numpy(a) for n, a in arrays.items()}
        )
    team.wait()
    if team.rank == 0:
        write(_gate(run), mixture.gate.state_dict())
        files.write_json(run.memory_record, record | {"cuts": table.cuts.tolist()})
        current = {shard_path(run.memory, *rows) for rows in itertools.pairwise(table.cuts)}
        for stale in set(run.memory.glob("rows-*")) - current:
            stale.unlink()
    team.wait()


def load(run: Run, network: Network) -> Mixture:
    """The network may be sharded otherwise than the one that was saved."""
    table, gate, late = network.table, Gate(), []
    sizes, entries = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for low, high in itertools.pairwise(sorted(set(files.read_json(run.memory_record)["cuts"]))):
        path, (first, last) = (
            shard_path(run.memory, low, high),
            np.clip([table.low, table.high], low, high) - low,
        )
        with damage_named(path), safetensors.safe_open(path, "np") as file:
            offsets = file.get_slice("offsets")[int(first) : int(last) + 1]
            sizes.append(np.diff(offsets))
            if offsets[0] < offsets[-1]:
                entries.append(file.get_slice("entries")[int(offsets[0]) : int(offsets[-1])])
            late.append(file.get_tensor("late"))
    fill(_gate(run), gate.state_dict())
    offsets = offsets_of(np.concatenate(sizes))
    return Mixture(network, Transitions(table, offsets, np.concatenate(entries), np.concatenate(late)), gate)
