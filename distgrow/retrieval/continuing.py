"""Start a run from another one's weights, on a log that has gained events and items."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from distgrow.config import DECLARED
from distgrow.data import ids
from distgrow.distributed.communicator import Communicator
from distgrow.embedding.sharded import INITIAL_SCALE
from distgrow.errors import UserError
from distgrow.partition import growth
from distgrow.partition.cooccurrence import event_counts
from distgrow.retrieval.run import Run
from distgrow.storage import files, tensors
from distgrow.storage.migrations.runs import rows_manifest
from distgrow.training import checkpoint

# What the weights' meaning does not depend on.
_FREE = (
    "seed",
    "data.",
    "train.",
    "table.",
    "model.dropout",
    "model.memory",
    "fading.guidance",
    "fading.steps",
    "fading.ranking",
)
_CHOSEN_ANEW = ("data.split", "data.split_at", "train.batch", "train.epochs", "train.max_steps")


def inherited(parent: Run, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The parent's settings under the user's, but for those that follow from the amount of new data."""
    theirs, asked = parent.settings.flat(), parent.settings.updated(changes).flat()
    for key in (key for key in changes if asked[key] != theirs[key] and not key.startswith(_FREE)):
        raise UserError(
            f"{key} is {theirs[key]} in {parent.path}, and a run that goes on from it must keep that."
        )
    anew = {*_CHOSEN_ANEW, *(["data.keep_seen"] if "data.split" in changes else [])}
    return {key: theirs[key] for key in DECLARED if key not in anew} | dict(changes)


def inherit(run: Run, parent: Run) -> None:
    """Write the grown tree, and in `start` the parent's checkpoint with rows for the new items."""
    data, old = run.data, parent.tree
    number = ids.IdIndex(data.item_ids).find(parent.data.item_ids)
    counts, cluster = (
        event_counts(run.split.training(data), len(data.items), Communicator()),
        np.full(len(data.items), -1),
    )
    cluster[number] = old.group[old.row]
    cluster = growth.placed(cluster, run.split.learned(data), counts, data.vectors, old)
    tree, source = growth.grown(old, number, cluster, counts)
    step = next(
        (step for step in checkpoint.delivered_steps(parent) if checkpoint.is_whole(parent, step)), None
    )
    if step is None:
        raise UserError(f"Every checkpoint of {parent.path} is damaged.")
    folder, written = checkpoint.folder_of(parent, step), tensors.Checksums()
    kept, generator = np.flatnonzero(source >= 0), torch.Generator().manual_seed(run.settings.seed)
    for first, stored in tensors.read_rows(folder, rows_manifest(folder / checkpoint.SHARDS), 0, len(kept)):
        last = first + len(stored["weight"])
        low, high = (int(kept[first]) if first else 0), int(kept[last]) if last < len(kept) else len(source)
        rows, fresh = (
            torch.from_numpy(source[low:high].astype(np.int64)),
            torch.from_numpy(source[low:high] < 0),
        )
        # A new row is a copy of the row before it, which has the right μ, and then forgets the rest.
        piece = {name: x[(rows.cummax(0).values - first).clamp_min(0)] for name, x in stored.items()}
        noise = torch.randn(int(fresh.sum()), piece["weight"].shape[1], generator=generator) * INITIAL_SCALE
        piece["weight"][fresh] = noise.to(piece["weight"].dtype)
        piece["moment"].mul_(~fresh)
        written |= tensors.write(tensors.piece(run.start, low, high), piece)
    written |= tensors.write(
        run.start / checkpoint.DENSE, checkpoint.dense_weights(folder, folder / checkpoint.SHARDS)
    )
    tensors.write(run.tree_file, tree.arrays())
    files.write_json(run.start_record, tensors.record_of([written]))
    run.event_log.add(
        "grown", items=len(data.items) - len(number), events=int(data.events["new"].to_numpy().sum())
    )
