"""Training the recommender on a log of events."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distgrow.catalog.team import Team
from distgrow.config import Settings, chosen
from distgrow.data import prepared
from distgrow.data.batches import Batches
from distgrow.data.prepared import Prepared
from distgrow.data.split import SAMPLED_USERS, cases, make_split
from distgrow.errors import UserError
from distgrow.evaluation import metrics
from distgrow.messages import logger
from distgrow.model.network import Network
from distgrow.recommendation.ranking import Ranker
from distgrow.run import checkpoint, tensors
from distgrow.run.folder import RECOMMENDER, Run
from distgrow.scratch import release_memory, reuse_memory
from distgrow.training import catalog, continuing, defaults, memory, planning
from distgrow.training.pace import validation_interval


class Events:
    """With a `parent`, the data is the join of its data and newer events."""

    kind = RECOMMENDER
    sizes: defaults.Sizes | None = None

    def __init__(self, data: Prepared, parent: Run | None = None) -> None:
        self.data, self._parent, self.fingerprint = data, parent, data.fingerprint
        self.parent = checkpoint.identity(parent) if parent else None

    def settle(self, changes: Mapping[str, Any], stored: Settings | None) -> Settings:
        asked, data = Settings().updated(changes), self.data
        if data.new is not None and self._parent is None and stored is None:
            raise UserError("This is the data of a run that continued another. Give its log, and --from.")
        if "data.split" not in changes and "part" in data.events.column_names:
            asked = asked.updated({"data.split": "given"})
        elif "data.split" not in changes and asked.data.split_at is not None:
            asked = asked.updated({"data.split": "time"})
        self.split = make_split(data, asked)
        self.sizes = defaults.Sizes.of(self.split.training(data), len(data.items))
        return defaults.resolve(
            asked, self.split.learned(data), len(data.items), stored, data.new is not None
        )

    def store(self, run: Run) -> None:
        if not prepared.is_prepared(run.data_folder):
            self.data.save(run.data_folder)
        if not run.split_file.exists():
            tensors.write(run.split_file, self.split.arrays())

    def hand_over(self, run: Run) -> None:
        del self.data, self.split  # the run's own copy is memory-mapped
        release_memory()
        reuse_memory()
        settings = run.settings.data
        logger.info(
            "Split: %s, with seen items %s.", settings.split, "kept" if settings.keep_seen else "dropped"
        )
        if catalog.lacks_catalog(run):
            if self._parent:
                continuing.inherit(run, self._parent)
            elif self.sizes and planning.is_small(self.sizes, run.settings):
                catalog.partition(run, Team())


class Validation:
    def __init__(self, run: Run, network: Network, steps_per_epoch: int = 1) -> None:
        self._cases = cases(run.data, np.sort(run.validation_order()[: 2 * SAMPLED_USERS]))
        self._ranker, self._drop_seen = Ranker(network), not run.settings.data.keep_seen
        self.interval = validation_interval(
            steps_per_epoch, chosen(run.settings.train.batch), len(self._cases[1])
        )

    def __call__(self) -> dict[str, float]:
        return metrics.means(metrics.model_ranks(self._ranker, *self._cases, self._drop_seen))


@dataclass
class EventCourse:
    run: Run
    watched: str = "ndcg@10"

    def prepare(self, team: Team) -> None:
        if team.first(lambda: catalog.lacks_catalog(self.run)):
            catalog.partition(self.run, team)

    def batches(self) -> Batches:
        return self.run.batches()

    def network(self, team: Team) -> Network:
        return Network(self.run.settings, self.run.tree, team)

    def initialise(self, network: Network) -> None:
        if self.run.data.new is None:
            network.initialise(self.run.starting_vectors)
        else:
            checkpoint.fill_from(self.run.start_record, self.run.start, network)

    def validation(self, network: Network, steps_per_epoch: int) -> Validation:
        return Validation(self.run, network, steps_per_epoch)

    def lacks_ending(self) -> bool:
        return memory.lacks_memory(self.run)

    def end(self, team: Team) -> None:
        memory.add_memory(self.run, team)

    def score(self, best: dict[str, float]) -> float:
        judged = self.run.remembered()  # on more events, with the memory and without
        return float(
            max(
                (judged[name][self.watched] for name in ("mixture", "network") if name in judged),
                default=best[self.watched],
            )
        )
