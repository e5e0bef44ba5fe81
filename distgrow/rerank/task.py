"""Training the reranker on logged lists."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distgrow.config import Settings, filled, requested
from distgrow.data import clocks
from distgrow.data.prepared import Prepared, hash_texts
from distgrow.data.sizes import Sizes
from distgrow.distributed.communicator import Communicator
from distgrow.messages import logger
from distgrow.rerank import defaults, metrics, ordering
from distgrow.rerank.batches import ListBatches
from distgrow.rerank.first_stage import FirstStage
from distgrow.rerank.inputs import Inputs
from distgrow.rerank.lists import Lists
from distgrow.rerank.model import DCDRModel
from distgrow.rerank.reranker import stage_scores
from distgrow.rerank.storage import StoredLists
from distgrow.rerank.vocabulary import Vocabulary
from distgrow.storage.run_folder import RERANKER, RunFolder
from distgrow.training import checkpoint

_LEAST_INTERVAL = 20  # steps between validations


class ListDataModule:
    """A first `stage` gives the items' starting rows, and the scores and histories that are not given."""

    kind = RERANKER
    sizes: Sizes | None = None

    def __init__(self, table: pa.Table, history: Prepared | None, stage: FirstStage | None) -> None:
        self._table, self._given_history, self._stage = table, history, stage
        self.parent = checkpoint.identity(stage.run) if stage else None
        self._users, self._scoring = (
            "user" in table.column_names,
            stage is not None and "score" not in table.column_names,
        )
        self._history = history or (stage.data if stage and self._users else None)
        digest = hashlib.sha256(
            repr((history and history.fingerprint, stage and (stage.run.fingerprint, stage.step))).encode()
        )
        for name in table.column_names:
            hash_texts(digest, table[name])
        self.fingerprint = digest.hexdigest()

    def resolve_settings(self, changes: Mapping[str, Any], stored: Settings | None) -> Settings:
        asked = requested(changes)
        lists = Lists.of(self._table, self._history, asked.rerank.positive)
        logger.info(
            f"Read {len(lists):,} lists of {lists.size.sum():,} candidates, "
            f"with {', '.join(self._table.column_names)}."
        )
        if self._stage and self._scoring:
            lists = replace(lists, score=stage_scores(self._stage, lists))
            if self._users and not (lists.earlier and lists.earlier.timed and self._is_earlier(self._stage)):
                logger.warning(
                    "If the first stage has learned these lists' own clicks, its scores give them away. "
                    "Train it on earlier events."
                )
        self._lists, self._seed = lists, asked.seed
        self._training = lists.split(asked.rerank.split, asked.seed)[0]
        return filled(asked, defaults.choose(asked, self._training), stored)

    def _is_earlier(self, stage: FirstStage) -> bool:
        data = stage.data
        if "time" not in data.events.column_names:
            return False
        last, first = (clocks.seconds(times) for times in (data.time, self._table["time"]))
        if last is not None and first is not None:
            return bool(last.max() <= first.min())
        are_plain = last is None and first is None
        return are_plain and bool(clocks.floats(data.time).max() <= clocks.floats(self._table["time"]).min())

    def store(self, run: RunFolder) -> None:
        if (stored := StoredLists(run.data_folder)).manifest.exists():
            return
        vocabulary, stage, start, lists = Vocabulary.of(self._training), self._stage, None, self._lists
        if stage:
            found = stage.items.find(vocabulary.known["item"])
            if (found >= 0).any():
                with torch.no_grad():
                    vectors = stage.embed(found[found >= 0])
                start = vocabulary.starting_vectors(
                    vocabulary.known["item"].filter(found >= 0), vectors
                ).half()
            logger.info(f"The first stage knows {(found >= 0).sum():,} of the {len(found):,} items.")
        table = self._table
        if self._scoring and lists.score is not None and lists.source is not None:
            table = table.append_column("score", [lists.score[np.argsort(lists.source)]])
        facts = {
            "seed": self._seed,
            "candidates": int(lists.size.max()),
            "users": self._users,
            "timed": bool(lists.earlier and lists.earlier.timed),
        }
        own_history = self._given_history if self._scoring else self._history
        stored.save(
            table, vocabulary, own_history, stage.run if stage and self._scoring else None, start, facts
        )

    def release(self, folder: RunFolder) -> None:
        del self._lists, self._training, self._table, self._stage


@dataclass
class _RerankValidator:
    network: DCDRModel
    inputs: Inputs
    interval: int

    def __call__(self) -> dict[str, float]:
        return ordering.validate(self.network, self.inputs)


@dataclass
class RerankTask:
    settings: Settings
    training: Lists
    held_out: Lists
    vocabulary: Vocabulary
    start: Tensor | None = None
    watched: str = ordering.WATCHED

    @staticmethod
    def of(run: RunFolder) -> "RerankTask":
        stored, settings = StoredLists(run.data_folder), run.settings
        lists = Lists.of(stored.table, stored.history, settings.rerank.positive)
        training, held_out = lists.split(settings.rerank.split, stored.facts["seed"])
        return RerankTask(settings, training, held_out, stored.vocabulary, stored.start)

    def prepare(self, comm: Communicator) -> None:
        """Its table needs no partition."""

    def batches(self) -> ListBatches:
        return ListBatches(Inputs(self.training, self.vocabulary, self.settings), self.settings)

    def network(self, comm: Communicator) -> DCDRModel:
        return DCDRModel(self.settings, self.vocabulary.tree(len(self.training)), comm)

    def initialise(self, network: DCDRModel) -> None:
        network.initialise(self.start)

    def validation(self, network: DCDRModel, steps_per_epoch: int) -> _RerankValidator:
        inputs = Inputs(self.held_out, self.vocabulary, self.settings)
        return _RerankValidator(network, inputs, max(steps_per_epoch, _LEAST_INTERVAL))

    def needs_finalize(self) -> bool:
        return False

    def end(self, comm: Communicator) -> None:
        """Nothing follows."""

    def score(self, best: dict[str, float]) -> float:
        return best[metrics.HEADLINE]
