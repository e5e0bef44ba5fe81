"""The rescorer's files in a run folder: counts, similar items, the gates, and a manifest that names them.

The manifest is written last, so a run has a rescorer once it has the manifest.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from distgrow.data.histories import Histories
from distgrow.data.prepared import Prepared
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.sharded import ShardedEmbedding
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.tree import Tree
from distgrow.rescoring.content import Content
from distgrow.rescoring.gate import Gate
from distgrow.rescoring.recipe import Recipe
from distgrow.rescoring.rescored import RescoredModel
from distgrow.rescoring.shortlist import Sources
from distgrow.rescoring.statistics import Trending
from distgrow.rescoring.transitions import TransitionChunk, Transitions, counted
from distgrow.storage import files, tensors
from distgrow.storage.migrations.runs import rescorer_manifest
from distgrow.storage.run_folder import RunFolder

_GATE = "gate.safetensors"
_REPEATS = "repeats.safetensors"
_SIMILAR = "similar.safetensors"
_RESIDENT_BYTES = 64 << 20  # larger counts are left to the page cache between requests


def is_whole(run: RunFolder) -> bool:
    """Whether the run has a rescorer, with no file missing or damaged."""
    return tensors.is_whole(run.memory, run.rescorer_record.name)


def write_counts(
    run: RunFolder, tree: Tree, training: Histories, recipe: Recipe, now: float | None, comm: Communicator
) -> dict[str, Any]:
    """Each worker counts and writes for its own rows. Returns the manifest of a rescorer with those files."""
    trending = Trending()

    def write_shard() -> tensors.Checksums:
        row_start, row_end = tree.shard_offsets(comm.world_size)[comm.rank : comm.rank + 2].tolist()
        checksums: tensors.Checksums = {}
        for chunk in counted(tree, row_start, row_end, training, recipe, now):
            checksums |= tensors.write(
                tensors.piece(run.memory, chunk.row_start, chunk.row_end), chunk.arrays()
            )
            if recipe.trends and chunk.statistics is not None:
                trending.add(tree.item[chunk.row_start : chunk.row_end], chunk.statistics)
            del chunk  # before the next is counted
        return checksums

    manifest = tensors.record_of(comm.run_on_all(write_shard))
    trending_items = Trending.merged(comm.run_on_all(lambda: trending.leaders))
    return manifest | {"recipe": asdict(recipe), "now": now, "trending": trending_items}


def write_similar(run: RunFolder, similar: np.ndarray) -> tensors.Checksums:
    return tensors.write(run.memory / _SIMILAR, {"items": similar})


def read_similar(run: RunFolder) -> np.ndarray:
    return tensors.Mapped(run.memory / _SIMILAR, private=run.private).arrays()["items"]


def read_recipe(manifest: Mapping[str, Any]) -> Recipe:
    recipe = Recipe(**manifest["recipe"])
    return replace(recipe, type_weights=tuple((code, weight) for code, weight in recipe.type_weights))


def write_repeats(run: RunFolder, repeats: Gate) -> tensors.Checksums:
    return tensors.write(run.memory / _REPEATS, repeats.state_dict())


def read_repeats(run: RunFolder, manifest: Mapping[str, Any]) -> Gate | None:
    return read_gate(run, _REPEATS) if _REPEATS in manifest["checksums"] else None


def read_gate(run: RunFolder, name: str = _GATE) -> Gate:
    stored = tensors.Mapped(run.memory / name)
    gate = Gate(inputs=stored["weight"].shape[1], units=len(stored["out"]))
    tensors.fill(gate.state_dict(), stored)
    return gate


def open_sources(
    run: RunFolder, manifest: dict[str, Any], table: ShardedEmbedding, data: Prepared
) -> Sources:
    recipe = read_recipe(manifest)
    trending = np.array(manifest["trending"], np.int64) if recipe.trends else None
    content = None
    if recipe.content and data.content is not None:
        content = Content(data.content, data.attributes, read_similar(run))
    counts = _open_counts(run, manifest, table)
    return Sources(recipe, counts, manifest["now"], trending, content, read_repeats(run, manifest))


def _open_counts(run: RunFolder, manifest: dict[str, Any], table: ShardedEmbedding) -> Transitions:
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


def load(run: RunFolder, network: RetrievalModel, data: Prepared) -> RescoredModel:
    """The run's network with its stored rescorer."""
    sources = open_sources(run, rescorer_manifest(run.rescorer_record), network.table, data)
    skips_cold_items = data.content is not None and sources.content is None
    return RescoredModel(network, sources, read_gate(run), skips_cold_items)
