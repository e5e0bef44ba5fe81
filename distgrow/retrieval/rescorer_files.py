"""A run's transition memory on disk. It exists once `memory.json` names its pieces."""

from typing import Any

from distgrow.distributed.communicator import Communicator
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.rescoring.gate import Gate
from distgrow.rescoring.rescored import RescoredModel
from distgrow.rescoring.transitions import Piece, Transitions, counted
from distgrow.retrieval.run import Run
from distgrow.storage import files, tensors
from distgrow.storage.migrations.runs import rows_manifest

_GATE = "gate.safetensors"
_RESIDENT_BYTES = 64 << 20  # a larger memory is left to the page cache between requests


def count(run: Run, comm: Communicator) -> dict[str, Any]:
    """Each worker counts and writes the neighbours of its own rows. Returns a record of the files."""

    def write() -> tensors.Checksums:
        low, high = run.tree.shard_offsets(comm.world_size)[comm.rank : comm.rank + 2].tolist()
        written: tensors.Checksums = {}
        for each in counted(run.tree, low, high, run.split.training(run.data)):
            arrays = {"offsets": each.offsets, "entries": each.entries, "late": each.late}
            written |= tensors.write(tensors.piece(run.memory, each.low, each.low + len(each.late)), arrays)
            del each, arrays  # before the next is counted
        return written

    return tensors.record_of(comm.run_on_all(write))


def transitions(run: Run, record: dict[str, Any], table: ShardedEmbedding) -> Transitions:
    """The table may be sharded otherwise than the one that they were counted for."""
    stored = list(tensors.pieces(run.memory, record, table.row_start, table.row_end, run.private))

    def release() -> None:
        for _, _, mapped in stored:
            mapped.release()

    pieces = [Piece(first, **mapped.arrays()) for first, _, mapped in stored]
    large = sum(each.entries.nbytes for each in pieces) > _RESIDENT_BYTES
    return Transitions(table, pieces, release if large else None)


def commit(run: Run, gate: Gate, record: dict[str, Any]) -> None:
    record["checksums"] |= tensors.write(run.memory / _GATE, gate.state_dict())
    files.write_json(run.rescorer_record, record)
    for stale in files.entries(run.memory, "rows-*"):
        if stale.name not in record["checksums"]:
            files.remove(stale)


def load(run: Run, network: RetrievalModel) -> RescoredModel:
    gate = Gate()
    tensors.fill(gate.state_dict(), tensors.Mapped(run.memory / _GATE))
    counts = transitions(run, rows_manifest(run.rescorer_record), network.table)
    return RescoredModel(network, counts, gate, run.data.vectors is not None)
