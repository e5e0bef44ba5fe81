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
from distgrow.rerank.storage import ListFacts, StoredLists
from distgrow.rerank.vocabulary import Vocabulary
from distgrow.storage.run_folder import RERANKER, RunFolder
from distgrow.training import checkpoint
from distgrow.training.unused_settings import warn_of_unused

_LEAST_INTERVAL = 20  # steps between validations


class ListDataModule:
    """A reranker's `DataModule`: a table of logged lists, and its split.

    A first `stage` gives the items' starting rows, and whatever of scores and histories is not given.
    """

    kind = RERANKER
    sizes: Sizes | None = None

    def __init__(self, table: pa.Table, history: Prepared | None, stage: FirstStage | None) -> None:
        self.parent = checkpoint.identity(stage.run) if stage else None
        self.fingerprint = _fingerprint(table, history, stage)
        self._table = table
        self._stage = stage
        self._has_users = "user" in table.column_names
        self._given_history = history
        self._history = history
        if history is None and stage is not None and self._has_users:
            self._history = stage.data

    @property
    def _scoring_stage(self) -> FirstStage | None:
        """The first stage, if the lists have no scores of their own."""
        return None if "score" in self._table.column_names else self._stage

    def resolve_settings(self, changes: Mapping[str, Any], stored: Settings | None) -> Settings:
        asked = requested(changes)
        self._lists = self._read_lists(asked.rerank.positive)
        self._seed = asked.seed
        self._training, _ = self._lists.split(asked.rerank.split, asked.seed)
        choices = defaults.choose(asked, self._training)
        settings = filled(asked, choices, stored)
        warn_of_unused(settings, defaults.unused_settings(), choices, earlier=[stored])
        return settings

    def store(self, run: RunFolder) -> None:
        stored = StoredLists(run.data_folder)
        if stored.manifest.exists():
            return
        lists = self._lists
        vocabulary = Vocabulary.of(self._training)
        start = _starting_vectors(self._stage, vocabulary) if self._stage else None
        facts = ListFacts(
            seed=self._seed,
            candidates=int(lists.size.max()),
            users=self._has_users,
            timed=_has_timed_history(lists),
        )
        stage = self._scoring_stage
        if stage is None:
            stored.save(self._table, vocabulary, self._history, None, start, facts)
            return
        assert lists.score is not None and lists.source is not None
        scored_table = self._table.append_column("score", [lists.score[np.argsort(lists.source)]])
        # The copy of the first stage holds its events, so only a history from elsewhere is stored.
        stored.save(scored_table, vocabulary, self._given_history, stage.run, start, facts)

    def release(self, folder: RunFolder) -> None:
        del self._lists, self._training, self._table, self._stage

    def _read_lists(self, least_positive: float | None) -> Lists:
        lists = Lists.of(self._table, self._history, least_positive)
        columns = ", ".join(self._table.column_names)
        logger.info(f"Read {len(lists):,} lists of {lists.size.sum():,} candidates, with {columns}.")
        stage = self._scoring_stage
        if stage is None:
            return lists
        lists = replace(lists, score=stage_scores(stage, lists))
        stage_is_older = _has_timed_history(lists) and _ends_before(stage.data, self._table["time"])
        if self._has_users and not stage_is_older:
            logger.warning(
                "If the first stage has learned these lists' own clicks, its scores give them away. "
                "Train it on earlier events."
            )
        return lists


def _fingerprint(table: pa.Table, history: Prepared | None, stage: FirstStage | None) -> str:
    """A hash of all that training reads. Runs store it, so its recipe must not change."""
    of_history = history.fingerprint if history else None
    of_stage = (stage.run.fingerprint, stage.step) if stage else None
    digest = hashlib.sha256(repr((of_history, of_stage)).encode())
    for name in table.column_names:
        hash_texts(digest, table[name])
    return digest.hexdigest()


def _has_timed_history(lists: Lists) -> bool:
    return lists.earlier is not None and lists.earlier.timed


def _ends_before(log: Prepared, list_times: pa.ChunkedArray) -> bool:
    """Whether the log is known to have no event later than the first list."""
    if "time" not in log.events.column_names:
        return False
    event_seconds = clocks.seconds(log.time)
    list_seconds = clocks.seconds(list_times)
    if event_seconds is not None and list_seconds is not None:
        return bool(event_seconds.max() <= list_seconds.min())
    if event_seconds is None and list_seconds is None:  # both are plain numbers
        return bool(clocks.floats(log.time).max() <= clocks.floats(list_times).min())
    return False


def _starting_vectors(stage: FirstStage, vocabulary: Vocabulary) -> Tensor | None:
    """The first stage's vectors of the items that it knows, as `Vocabulary.starting_vectors` gives them."""
    item_ids = vocabulary.known["item"]
    stage_items = stage.items.find(item_ids)
    is_known = stage_items >= 0
    logger.info(f"The first stage knows {is_known.sum():,} of the {len(item_ids):,} items.")
    if not is_known.any():
        return None
    with torch.no_grad():
        vectors = stage.embed(stage_items[is_known])
    return vocabulary.starting_vectors(item_ids.filter(is_known), vectors).half()


@dataclass
class _RerankValidator:
    """A reranker's `Validator`, on the held-out lists."""

    network: DCDRModel
    inputs: Inputs
    interval: int

    def __call__(self) -> dict[str, float]:
        return ordering.validate(self.network, self.inputs)


@dataclass
class RerankTask:
    """A reranker's `Task`: train the encoder, the evaluator and the denoiser together."""

    settings: Settings
    training: Lists
    held_out: Lists
    vocabulary: Vocabulary
    start: Tensor | None = None  # the vectors that the table starts from
    watched: str = ordering.WATCHED

    @staticmethod
    def of(run: RunFolder) -> "RerankTask":
        stored = StoredLists(run.data_folder)
        settings = run.settings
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
        """Nothing follows the last step."""

    def score(self, best: dict[str, float]) -> float:
        return best[metrics.HEADLINE]
