"""Start a run from another one's weights, on a log that has gained events and items."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgrow.config import changed_settings
from distgrow.data import ids
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.sharded import INITIAL_SCALE
from distgrow.errors import UserError
from distgrow.partition import growth
from distgrow.partition.cooccurrence import event_counts
from distgrow.partition.tree import Tree
from distgrow.retrieval.run import Run
from distgrow.storage import files, tensors
from distgrow.storage.files import Location
from distgrow.storage.migrations.runs import rows_manifest
from distgrow.training import checkpoint

# These follow from the new events, so the parent's values are not taken over.
_NOT_INHERITED = (
    "data.split",
    "data.split_at",
    "data.holdout",
    "data.catch_up",
    "train.batch",
    "train.epochs",
    "train.max_steps",
)


def inherited(parent: Run, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The parent's settings with the user's `changes`. A change that its weights depend on is refused."""
    parent_values = parent.settings.flat()
    refused = changed_settings(parent.settings, parent.settings.updated(changes), "continue")
    if refused:
        key = refused[0]
        raise UserError(
            f"{key} is {parent_values[key]} in {parent.path}, and a run that goes on from it must keep that."
        )
    not_inherited = set(_NOT_INHERITED)
    if "data.split" in changes:  # a split may fix whether seen items are kept
        not_inherited.add("data.keep_seen")
    kept = {key: value for key, value in parent_values.items() if key not in not_inherited}
    return kept | dict(changes)


def inherit(run: Run, parent: Run) -> None:
    """Start from the model that the parent delivered."""
    grow_from(run, parent.delivered)
    new_items = len(run.data.items) - len(parent.data.items)
    new_events = int(run.data.events["new"].to_numpy().sum())
    run.event_log.add("grown", items=new_items, events=new_events)


def grow_from(run: Run, parent: Run) -> None:
    """Write the run's tree and starting weights: the parent's, with rows for the new items."""
    tree, source_rows = _grow_tree(run, parent)
    folder = _whole_checkpoint(parent)
    checksums = _write_grown_table(run, folder, source_rows, len(parent.tree.item))
    dense_weights = checkpoint.dense_weights(folder, folder / checkpoint.SHARDS)
    checksums |= tensors.write(run.start / checkpoint.DENSE, dense_weights)
    tensors.write(run.tree_file, tree.arrays())
    files.write_json(run.start_record, tensors.record_of([checksums]))


def _grow_tree(run: Run, parent: Run) -> tuple[Tree, np.ndarray]:
    """The parent's tree with the new items in its clusters, and each row's row in the parent, or −1.

    An item that the parent had no event of, and that has some now, is placed anew.
    """
    data = run.data
    parent_items = np.arange(len(data.items))  # under their new numbers
    if data is not parent.data:
        parent_items = ids.IdIndex(data.item_ids).find(parent.data.item_ids)
    counts = event_counts(run.split.training(data), len(data.items), Communicator())
    was_cold = parent.tree.count[parent.tree.row] == 0
    tree, kept_rows = growth.without_items(parent.tree, was_cold & (counts[parent_items] > 0))

    item_rows = np.flatnonzero(tree.item >= 0)
    cluster = np.full(len(data.items), -1)
    cluster[parent_items[tree.item[item_rows]]] = tree.group[item_rows]
    cluster = growth.assign_new_items(cluster, run.learned(), counts, data.content, tree)
    grown, source_rows = growth.extend_tree(tree, parent_items, cluster, counts)
    return grown, np.where(source_rows >= 0, kept_rows[source_rows], -1)


def _whole_checkpoint(parent: Run) -> Location:
    """The folder of the parent's delivered checkpoint, or of the latest other one if that is damaged."""
    for step in checkpoint.delivered_steps(parent):
        if checkpoint.is_whole(parent, step):
            return checkpoint.folder_of(parent, step)
    raise UserError(f"Every checkpoint of {parent.path} is damaged.")


def _write_grown_table(
    run: Run, folder: Location, source_rows: np.ndarray, parent_rows: int
) -> tensors.Checksums:
    """Copy the table in a checkpoint's `folder`, a file at a time, with the new rows in between."""
    latest_source = np.maximum.accumulate(source_rows)
    manifest = rows_manifest(folder / checkpoint.SHARDS)
    generator = torch.Generator().manual_seed(run.settings.seed)
    checksums: tensors.Checksums = {}
    for parent_start, stored in tensors.read_rows(folder, manifest, 0, parent_rows):
        parent_end = parent_start + len(stored["weight"])
        row_start, row_end = np.searchsorted(latest_source, [parent_start, parent_end]).tolist()
        if row_start == row_end:
            continue
        chunk = _grow_chunk(stored, parent_start, source_rows[row_start:row_end], generator)
        checksums |= tensors.write(tensors.piece(run.start, row_start, row_end), chunk)
    return checksums


def _grow_chunk(
    stored: dict[str, Tensor], parent_start: int, source_rows: np.ndarray, generator: torch.Generator
) -> dict[str, Tensor]:
    """Each of the table's tensors for some rows, from the parent's rows that begin at `parent_start`."""
    sources = torch.from_numpy(source_rows.astype(np.int64))
    is_new = sources < 0
    # A new row starts as a copy of the row before it, whose fading weight μ suits its cluster.
    copied_rows = (sources.cummax(0).values - parent_start).clamp_min(0)
    chunk = {name: tensor[copied_rows] for name, tensor in stored.items()}
    weight = chunk["weight"]
    noise = torch.randn(int(is_new.sum()), weight.shape[1], generator=generator) * INITIAL_SCALE
    weight[is_new] = noise.to(weight.dtype)
    chunk["moment"][is_new] = 0
    return chunk
