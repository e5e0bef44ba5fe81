"""A run's transition memory on disk. It exists once `memory.json` names its pieces."""

from typing import Any

from distgrow import files
from distgrow.catalog.table import Table
from distgrow.catalog.team import Team
from distgrow.memory.gate import Gate
from distgrow.memory.mixture import Mixture
from distgrow.memory.transitions import Piece, Transitions, counted
from distgrow.model.network import Network
from distgrow.run import tensors
from distgrow.run.folder import Run

_GATE = "gate.safetensors"
_RESIDENT_BYTES = 64 << 20  # a larger memory is left to the page cache between requests


def count(run: Run, team: Team) -> dict[str, Any]:
    """Each worker counts and writes the neighbours of its own rows. Returns a record of the files."""

    def write() -> tensors.Checksums:
        low, high = run.tree.cuts(team.size)[team.rank : team.rank + 2].tolist()
        written: tensors.Checksums = {}
        for each in counted(run.tree, low, high, run.split.training(run.data)):
            arrays = {"offsets": each.offsets, "entries": each.entries, "late": each.late}
            written |= tensors.write(tensors.piece(run.memory, each.low, each.low + len(each.late)), arrays)
            del each, arrays  # before the next is counted
        return written

    return tensors.record_of(team.each(write))


def transitions(run: Run, record: dict[str, Any], table: Table) -> Transitions:
    """The table may be sharded otherwise than the one that they were counted for."""
    stored = list(tensors.pieces(run.memory, record, table.low, table.high, run.private))

    def release() -> None:
        for _, _, mapped in stored:
            mapped.release()

    pieces = [Piece(first, **mapped.arrays()) for first, _, mapped in stored]
    large = sum(each.entries.nbytes for each in pieces) > _RESIDENT_BYTES
    return Transitions(table, pieces, release if large else None)


def commit(run: Run, gate: Gate, record: dict[str, Any]) -> None:
    record["checksums"] |= tensors.write(run.memory / _GATE, gate.state_dict())
    files.write_json(run.memory_record, record)
    for stale in files.entries(run.memory, "rows-*"):
        if stale.name not in record["checksums"]:
            files.remove(stale)


def load(run: Run, network: Network) -> Mixture:
    gate = Gate()
    tensors.fill(run.memory / _GATE, gate.state_dict())
    counts = transitions(run, files.read_json(run.memory_record), network.table)
    return Mixture(network, counts, gate, run.data.vectors is not None)
