"""Training the recommender on a log of events."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distgrow.config import Settings, requested
from distgrow.data import prepared
from distgrow.data.batches import Batches
from distgrow.data.prepared import Prepared
from distgrow.data.sizes import Sizes
from distgrow.data.split import SAMPLED_USERS, cases, make_split
from distgrow.distributed.communicator import Communicator
from distgrow.errors import UserError
from distgrow.host_memory import release_memory, reuse_memory
from distgrow.messages import logger
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.retrieval import continuing, defaults, partitioning, planning, rescorer
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK
from distgrow.storage import tensors
from distgrow.storage.run_folder import RECOMMENDER, RunFolder
from distgrow.training import checkpoint
from distgrow.training.schedule import validation_interval


class EventDataModule:
    """With a `parent`, the data is the join of its data and newer events."""

    kind = RECOMMENDER
    sizes: Sizes | None = None

    def __init__(self, data: Prepared, parent: Run | None = None) -> None:
        self.data, self._parent, self.fingerprint = data, parent, data.fingerprint
        self.parent = checkpoint.identity(parent) if parent else None

    def resolve_settings(self, changes: Mapping[str, Any], stored: Settings | None) -> Settings:
        asked, data = requested(changes), self.data
        if data.new is not None and self._parent is None and stored is None:
            raise UserError("This is the data of a run that continued another. Give its log, and --from.")
        if "data.split" not in changes and "part" in data.events.column_names:
            asked = asked.updated({"data.split": "given"})
        elif "data.split" not in changes and asked.data.split_at is not None:
            asked = asked.updated({"data.split": "time"})
        self.split = make_split(data, asked)
        self.sizes = Sizes.of(self.split.training(data), len(data.items))
        return defaults.resolve(
            asked, self.split.learned(data), len(data.items), stored, data.new is not None
        )

    def store(self, run: RunFolder) -> None:
        if not prepared.is_prepared(run.data_folder):
            self.data.save(run.data_folder)
        if not run.split_file.exists():
            tensors.write(run.split_file, self.split.arrays())

    def release(self, folder: RunFolder) -> None:
        run = Run(folder.path, folder.token, folder.shared)
        del self.data, self.split  # the run's own copy is memory-mapped
        release_memory()
        reuse_memory()
        settings = run.settings.data
        logger.info(
            "Split: %s, with seen items %s.", settings.split, "kept" if settings.keep_seen else "dropped"
        )
        if partitioning.lacks_catalog(run):
            if self._parent:
                continuing.inherit(run, self._parent)
            elif self.sizes and planning.is_small(self.sizes, run.settings):
                partitioning.partition(run, Communicator())


class RetrievalValidator:
    def __init__(self, run: Run, network: RetrievalModel, steps_per_epoch: int = 1) -> None:
        self._cases = cases(run.data, np.sort(run.validation_order()[: 2 * SAMPLED_USERS]))
        self._ranker, self._drop_seen = TopK(network), not run.settings.data.keep_seen
        self.interval = validation_interval(steps_per_epoch, run.settings.train.batch, len(self._cases[1]))

    def __call__(self) -> dict[str, float]:
        return metrics.means(metrics.model_ranks(self._ranker, *self._cases, self._drop_seen))


@dataclass
class RetrievalTask:
    run: Run
    watched: str = "ndcg@10"

    def prepare(self, comm: Communicator) -> None:
        if comm.run_on_rank0(lambda: partitioning.lacks_catalog(self.run)):
            partitioning.partition(self.run, comm)

    def batches(self) -> Batches:
        return self.run.batches()

    def network(self, comm: Communicator) -> RetrievalModel:
        return RetrievalModel(self.run.settings, self.run.tree, comm)

    def initialise(self, network: RetrievalModel) -> None:
        if self.run.data.new is None:
            network.initialise(self.run.starting_vectors)
        else:
            checkpoint.fill_from(self.run.start_record, self.run.start, network)

    def validation(self, network: RetrievalModel, steps_per_epoch: int) -> RetrievalValidator:
        return RetrievalValidator(self.run, network, steps_per_epoch)

    def needs_finalize(self) -> bool:
        return rescorer.lacks_rescorer(self.run)

    def end(self, comm: Communicator) -> None:
        rescorer.add_rescorer(self.run, comm)

    def score(self, best: dict[str, float]) -> float:
        judged = self.run.rescorer_report()  # on more events, with the memory and without
        return float(
            max(
                (judged[name][self.watched] for name in ("mixture", "network") if name in judged),
                default=best[self.watched],
            )
        )
