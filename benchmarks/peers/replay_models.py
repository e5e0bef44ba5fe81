"""RePlay's SASRec as a contestant, built from the blocks in `replay.nn`."""

from collections.abc import Iterator

import lightning
import numpy as np
import torch
from replay.data import FeatureHint, FeatureType
from replay.data.nn import TensorFeatureInfo, TensorSchema
from replay.nn.lightning import LightningModule
from replay.nn.lightning.callback import TorchTopItemsCallback
from replay.nn.lightning.optimizer import BaseOptimizerFactory
from replay.nn.lightning.postprocessor import SeenItemsFilter
from replay.nn.loss import CESampled, GroupedCESampled
from replay.nn.sequential import SasRec
from replay.nn.sequential.length_bucket import LengthBucketedQueryEncoder
from replay.nn.transform import GroupedUniformNegativeSamplingTransform
from replay.nn.transform.template import make_default_sasrec_transforms
from torch.utils.data import DataLoader

from benchmarks.peers.protocol import K, Run, Settings, read_events
from benchmarks.peers.ranking import Catalog, left_pad, top_items
from benchmarks.peers.training import (
    COMMON_DEFAULTS,
    ClockHooks,
    prepare_process,
    trainer_options,
    training_windows,
)

DEFAULTS = COMMON_DEFAULTS | {
    "negatives": 1024,  # Zero means the full softmax.
    "shared": True,  # One draw of negatives for the whole batch, or a uniform draw for each position.
    "popularity": 0.0,  # Draw negatives by their count to this power. RePlay has no log-Q correction.
    "bucket_size": 0,  # Encode so many sequences of like length at a time, to skip padding. Zero is off.
}
RECOMMEND_BATCH = 500  # Each batch copies the item table, so small batches are slow.


class Clock(ClockHooks, lightning.Callback):
    """The Lightning callback that reports each step to the contest's clock."""


class Adam(BaseOptimizerFactory):
    """RePlay's default optimizer, with the choice of one pass over the item table instead of several."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def create(self, parameters: Iterator[torch.nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(
            parameters, self.settings["lr"], (0.9, 0.98), fused=self.settings["fused_adam"]
        )


class Contestant:
    """RePlay's SASRec, trained and scored by the rules of `protocol`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        settings = run.settings
        users, items = read_events(run.task, "train")
        rows = training_windows(users, settings)
        ids, codes = np.unique(items[rows[rows >= 0]], return_inverse=True)
        self.catalog = Catalog(ids)
        self.padding = len(ids)
        self.windows = torch.full(rows.shape, self.padding)
        self.windows[torch.from_numpy(rows >= 0)] = torch.from_numpy(codes)

        feature = TensorFeatureInfo(
            "item_id",
            FeatureType.CATEGORICAL,
            is_seq=True,
            feature_hint=FeatureHint.ITEM_ID,
            cardinality=len(ids),
            padding_value=self.padding,
            embedding_dim=settings["dim"],
        )
        schema = TensorSchema([feature])
        self.transforms = make_default_sasrec_transforms(schema)
        self.model = SasRec.from_params(
            schema,
            embedding_dim=settings["dim"],
            num_heads=settings["heads"],
            num_blocks=settings["blocks"],
            max_sequence_length=settings["history"],
            dropout=settings["dropout"],
        )
        body = self.model.body
        if settings["bucket_size"]:
            body.encoder = LengthBucketedQueryEncoder(body.encoder, settings["bucket_size"])
        if settings["negatives"] and not settings["shared"]:
            self.model = SasRec(body, CESampled())
            self.transforms["train"].append(self.add_negatives)
        elif settings["negatives"]:
            # With one group this is CESampled, but it masks collisions by look-up, which is faster.
            size = settings["batch_size"]
            self.model = SasRec(body, GroupedCESampled(size, cardinality=len(ids)))
            weights = torch.from_numpy(np.bincount(codes)).float() ** settings["popularity"]
            sampler = GroupedUniformNegativeSamplingTransform(
                len(ids), settings["negatives"], size, sample_distribution=weights
            )
            self.transforms["train"].append(sampler)
        self.module = LightningModule(self.model, Adam(settings))

    def add_negatives(self, batch: dict) -> dict:
        """RePlay's loss takes negatives for each position, but none of its transforms draws them."""
        shape = (*batch["padding_mask"].shape, self.run.settings["negatives"])
        return batch | {"negative_labels": torch.randint(len(self.catalog.ids), shape)}

    def batch(self, sequences: torch.Tensor, stage: str) -> dict:
        batch = {"item_id": sequences, "item_id_mask": sequences != self.padding}
        for transform in self.transforms[stage]:
            batch = transform(batch)
        return batch

    def training_batch(self, indices: list[int]) -> dict:
        batch = self.batch(self.windows[indices], "train")
        # A user's first event follows only padding. No other contestant trains on it or counts it.
        batch["target_padding_mask"] &= batch["padding_mask"][:, :, None]
        return batch

    def inference_batch(self, rows: list[np.ndarray]) -> dict:
        return self.batch(left_pad(rows, self.run.settings["history"], self.padding), "predict")

    def fit(self) -> None:
        # Batches come from memory, which spares RePlay writing sequences to Parquet and reading them back.
        size = self.run.settings["batch_size"]
        loader = DataLoader(range(len(self.windows)), size, shuffle=True, collate_fn=self.training_batch)
        clock = Clock(self.run, self.recommend, lambda batch: int(batch["target_padding_mask"].sum()))
        lightning.Trainer(callbacks=[clock], **trainer_options(self.run.settings)).fit(self.module, loader)

    @torch.no_grad()
    def recommend(self, histories: list[np.ndarray]) -> np.ndarray:
        body = self.model.eval().body

        def encode(rows: list[np.ndarray]) -> torch.Tensor:
            return body(**self.inference_batch(rows))[:, -1]

        return top_items(histories, self.catalog, body.embedder.get_item_weights(), encode)

    def public_recommend(self, histories: list[np.ndarray]) -> np.ndarray:
        def collate(users: list[int]) -> dict:
            rows = [self.catalog.rows(histories[user]) for user in users]
            seen = left_pad(rows, max(map(len, rows)), self.padding)
            return self.inference_batch(rows) | {"user": torch.tensor(users), "seen_ids": seen}

        top = TorchTopItemsCallback(K, "user", [SeenItemsFilter(len(self.catalog.ids))])
        trainer = lightning.Trainer(callbacks=[top], **trainer_options(self.run.settings))
        loader = DataLoader(range(len(histories)), RECOMMEND_BATCH, collate_fn=collate)
        trainer.predict(self.module, loader, return_predictions=False)
        return self.catalog.ids[top.get_result()[1].numpy()]


def main() -> None:
    run = Run.from_command_line(DEFAULTS)
    prepare_process(run.settings)
    contestant = Contestant(run)
    contestant.fit()
    run.finish(contestant.recommend, contestant.public_recommend)


if __name__ == "__main__":
    main()
