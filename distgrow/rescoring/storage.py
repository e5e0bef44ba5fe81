"""The rescorer's files in a run folder: chunks of counts, the gate, and a manifest that names them.

The manifest is written last, so a run has a rescorer once it has the manifest.
"""

from collections.abc import Mapping
from typing import Any

from distgrow.data.histories import Histories
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.rescoring.gate import Gate
from distgrow.rescoring.rescored import RescoredModel
from distgrow.rescoring.transitions import TransitionChunk, Transitions, counted
from distgrow.storage import files, tensors
from distgrow.storage.migrations.runs import rows_manifest
from distgrow.storage.run_folder import RunFolder

_GATE = "gate.safetensors"
_RESIDENT_BYTES = 64 << 20  # larger counts are left to the page cache between requests


def is_whole(run: RunFolder) -> bool:
    """Whether the run has a rescorer, with no file missing or damaged."""
    return tensors.is_whole(run.memory, run.rescorer_record.name)


def write_counts(run: RunFolder, tree: Tree, training: Histories, comm: Communicator) -> dict[str, Any]:
    """Each worker counts and writes the neighbours of its own rows. Returns a manifest of all the files."""

    def write_shard() -> tensors.Checksums:
        row_start, row_end = tree.shard_offsets(comm.world_size)[comm.rank : comm.rank + 2].tolist()
        checksums: tensors.Checksums = {}
        for chunk in counted(tree, row_start, row_end, training):
            checksums |= _write_chunk(run, chunk)
            del chunk  # before the next is counted
        return checksums

    return tensors.record_of(comm.run_on_all(write_shard))


def _write_chunk(run: RunFolder, chunk: TransitionChunk) -> tensors.Checksums:
    location = tensors.piece(run.memory, chunk.row_start, chunk.row_end)
    return tensors.write(location, {"offsets": chunk.offsets, "entries": chunk.entries, "late": chunk.late})


def open_counts(run: RunFolder, manifest: dict[str, Any], table: ShardedEmbedding) -> Transitions:
    """Map the counts of the table's shard. They may have been written by another number of workers."""
    chunks = []
    mapped_files = []
    for row_start, _, mapped in tensors.pieces(
        run.memory, manifest, table.row_start, table.row_end, run.private
    ):
        chunks.append(TransitionChunk(row_start, **mapped.arrays()))
        mapped_files.append(mapped)

    def release_pages() -> None:
        for mapped in mapped_files:
            mapped.release()

    is_large = sum(chunk.entries.nbytes for chunk in chunks) > _RESIDENT_BYTES
    return Transitions(table, chunks, release_pages if is_large else None)


def commit(run: RunFolder, manifest: dict[str, Any], gate: Gate, report: Mapping[str, object]) -> None:
    """Write the gate, then the manifest of `write_counts` with the `report`, and remove any older counts."""
    checksums = manifest["checksums"] | tensors.write(run.memory / _GATE, gate.state_dict())
    files.write_json(run.rescorer_record, {**report, **manifest, "checksums": checksums})
    for location in files.entries(run.memory, "rows-*"):
        if location.name not in checksums:
            files.remove(location)


def load(run: RunFolder, network: RetrievalModel, has_item_vectors: bool) -> RescoredModel:
    """The run's network with its stored rescorer."""
    gate = Gate()
    tensors.fill(gate.state_dict(), tensors.Mapped(run.memory / _GATE))
    transitions = open_counts(run, rows_manifest(run.rescorer_record), network.table)
    return RescoredModel(network, transitions, gate, has_item_vectors)
