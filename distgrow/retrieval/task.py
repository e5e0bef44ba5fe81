"""Training the recommender on a log of events."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distgrow.config import RequestedSettings, Settings, requested
from distgrow.data import describing, prepared
from distgrow.data.batches import Batches
from distgrow.data.prepared import Prepared
from distgrow.data.sizes import Sizes
from distgrow.data.split import SAMPLED_USERS, make_split
from distgrow.distributed.communicator import Communicator
from distgrow.errors import UserError
from distgrow.host_memory import release_memory, reuse_memory
from distgrow.messages import logger
from distgrow.model.custom_encoder import check_encoder
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.retrieval import continuing, defaults, partitioning, planning, rescorer
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK
from distgrow.storage import tensors
from distgrow.storage.run_folder import RECOMMENDER, RunFolder
from distgrow.training import checkpoint
from distgrow.training.schedule import validation_interval
from distgrow.training.unused_settings import warn_of_unused

_VALIDATED_VISITS = 2 * SAMPLED_USERS  # the most that are ranked at each validation during training


class EventDataModule:
    """A recommender's `DataModule`: a prepared log, and its split.

    With a `parent`, the run continues that one, and the log is the parent's joined with newer events.
    `scratch` is a folder for working files.
    """

    kind = RECOMMENDER
    sizes: Sizes | None = None
    fingerprint = ""  # known once the settings say what ties are

    def __init__(self, data: Prepared, parent: Run | None = None, scratch: Path | None = None) -> None:
        self.data = data
        self._scratch = scratch
        self.parent = checkpoint.identity(parent) if parent else None
        self._parent_run = parent

    def resolve_settings(self, changes: Mapping[str, Any], stored: Settings | None) -> Settings:
        asked = defaults.with_ties(self._requested(changes), stored)
        describing.check_target_types(self.data, asked.data.target_types)
        data = describing.with_sorted_baskets(describing.described(self.data, asked.data), self._scratch)
        self.data = data
        self.fingerprint = data.fingerprint
        is_continued = data.new is not None
        if is_continued and self._parent_run is None and stored is None:
            raise UserError("This is the data of a run that continued another. Give its log, and --from.")
        self.split = make_split(data, asked)
        self.sizes = Sizes.of(self.split.training(data), len(data.items), data.content)
        holds_out_end = asked.data.split == "default" and self.split.cut is not None
        learned = self.split.learned(data)
        settings = defaults.resolve(asked, learned, len(data.items), stored, is_continued, holds_out_end)
        check_encoder(settings.model)

        inherited = self._parent_run.settings if self._parent_run else None
        choices = defaults.choose(asked, self.sizes)
        warn_of_unused(settings, defaults.unused_settings(settings), choices, earlier=[stored, inherited])
        return settings

    def _requested(self, changes: Mapping[str, Any]) -> RequestedSettings:
        """Where the user names no split, held-out files or a moment to split at imply one."""
        notes = self.data.notes
        noted = {"data.ties": notes["ties"], "data.target_types": notes["target_types"]}
        asked = requested({key: value for key, value in noted.items() if value is not None} | dict(changes))
        if "data.split" in changes:
            return asked
        if "part" in self.data.events.column_names:
            return asked.updated({"data.split": "given"})
        if asked.data.split_at is not None:
            return asked.updated({"data.split": "time"})
        return asked

    def store(self, run: RunFolder) -> None:
        if not prepared.is_prepared(run.data_folder):
            self.data.save(run.data_folder)
        if not run.split_file.exists():
            tensors.write(run.split_file, self.split.arrays())

    def release(self, folder: RunFolder) -> None:
        """Let go of the data. While the workers start, grow the parent's catalog or partition a small one."""
        run = Run(folder.path, folder.token, folder.shared)
        del self.data, self.split  # the run's own copy is memory-mapped
        release_memory()
        reuse_memory()
        seen_items = "kept" if run.settings.data.keep_seen else "dropped"
        logger.info("Split: %s, with seen items %s.", run.settings.data.split, seen_items)
        if run.settings.data.split == "default":
            logger.info(_what_is_held_out(run))
        if not partitioning.lacks_catalog(run):
            return
        if self._parent_run:
            continuing.inherit(run, self._parent_run)
        elif self.sizes and planning.is_small(self.sizes, run.settings):
            partitioning.partition(run, Communicator())


def _what_is_held_out(run: Run) -> str:
    if run.settings.data.holdout == "end":
        later_events = int((run.data.offsets[1:] - run.split.train_stop).sum())
        return f"The log's end is held out: its last {later_events:,} events."
    if run.data.schema.has_clock:
        return "Some users' last visits are held out, wherever in time they lie, and not the log's end."
    return "The log has no real times, so some users' last events are held out, and not the log's end."


class RetrievalValidator:
    """A recommender's `Validator`: the network's metrics on a sample of the validation events."""

    def __init__(self, run: Run, network: RetrievalModel, steps_per_epoch: int = 1) -> None:
        self._questions = run.validation_questions()[:_VALIDATED_VISITS]
        self._top_k = TopK(network)
        self._drop_seen = not run.settings.data.keep_seen
        self.interval = validation_interval(steps_per_epoch, run.settings.train.batch, len(self._questions))

    def __call__(self) -> dict[str, float]:
        return metrics.means(metrics.model_hits(self._top_k, self._questions, self._drop_seen))


@dataclass
class RetrievalTask:
    """A recommender's `Task`: partition the catalog, train the network, and then add the rescorer."""

    run: Run
    watched: str = metrics.HEADLINE

    def prepare(self, comm: Communicator) -> None:
        if comm.run_on_rank0(lambda: partitioning.lacks_catalog(self.run)):
            partitioning.partition(self.run, comm)

    def batches(self) -> Batches:
        return self.run.batches()

    def network(self, comm: Communicator) -> RetrievalModel:
        return RetrievalModel(self.run.settings, self.run.tree, comm, self.run.known_items())

    def initialise(self, network: RetrievalModel) -> None:
        is_continued = self.run.data.new is not None
        if is_continued:
            checkpoint.fill_from(self.run.start_record, self.run.start, network)
        else:
            network.initialise(self.run.starting_vectors)

    def validation(self, network: RetrievalModel, steps_per_epoch: int) -> RetrievalValidator:
        return RetrievalValidator(self.run, network, steps_per_epoch)

    def needs_finalize(self) -> bool:
        return rescorer.lacks_rescorer(self.run)

    def end(self, comm: Communicator) -> None:
        rescorer.add_rescorer(self.run, comm)

    def score(self, best: dict[str, float]) -> float:
        # Where the rescorer was judged, the model was scored on more events, with the rescorer and without.
        report = self.run.rescorer_report()
        if "mixture" not in report:
            return best[self.watched]
        return float(max(report["mixture"][self.watched], report["network"][self.watched]))
