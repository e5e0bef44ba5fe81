"""RecTools' SASRec, eSASRec (the same with LiGR layers and sampled softmax) and HSTU, as a contestant."""

from functools import partial

import numpy as np
import pandas as pd
import pytorch_lightning as lightning
import torch
import torch.nn.functional as F
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import HSTUModel, SASRecModel
from rectools.models.nn.item_net import IdEmbeddingsItemNet
from rectools.models.nn.transformers.lightning import TransformerLightningModule
from rectools.models.nn.transformers.ligr import LiGRLayers

from benchmarks.peers.protocol import K, Run, read_events
from benchmarks.peers.ranking import Catalog, left_pad, top_items
from benchmarks.peers.training import (
    COMMON_DEFAULTS,
    ClockHooks,
    prepare_process,
    trainer_options,
    training_windows,
)

DEFAULTS = COMMON_DEFAULTS | {"model": "sasrec", "loss": "sampled_softmax", "negatives": 128}
MODELS = {
    "sasrec": SASRecModel,
    "esasrec": partial(SASRecModel, transformer_layers_type=LiGRLayers),
    # It scores by cosine, at its paper's temperature. The times here are row numbers, so it gets none.
    "hstu": partial(HSTUModel, relative_time_attention=False, lightning_module_kwargs={"logits_t": 0.05}),
}


class Clock(ClockHooks, lightning.Callback):
    """The Lightning callback that reports each step to the contest's clock."""


class FusedAdamModule(TransformerLightningModule):
    """RecTools' own optimizer, in one pass over the item table instead of several."""

    def configure_optimizers(self) -> torch.optim.Adam:
        return torch.optim.Adam(self.torch_model.parameters(), self.lr, self.adam_betas, fused=True)


def make_dataset(users: np.ndarray, items: np.ndarray) -> Dataset:
    """Build a dataset whose times are the row numbers, so that no sort can reorder equal timestamps."""
    times = np.arange(len(users)).astype("datetime64[ns]")
    columns = {Columns.User: users, Columns.Item: items, Columns.Weight: 1.0, Columns.Datetime: times}
    return Dataset.construct(pd.DataFrame(columns))


class Contestant:
    """One of RecTools' models, trained and scored by the rules of `protocol`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        settings = run.settings
        self.model = MODELS[settings["model"]](
            n_factors=settings["dim"],
            n_blocks=settings["blocks"],
            n_heads=settings["heads"],
            session_max_len=settings["history"],
            dropout_rate=settings["dropout"],
            loss=settings["loss"],
            n_negatives=settings["negatives"],
            lr=settings["lr"],
            batch_size=settings["batch_size"],
            item_net_block_types=(IdEmbeddingsItemNet,),
            dataloader_num_workers=0 if settings["device"] == "cpu" else 2,
            lightning_module_type=FusedAdamModule if settings["fused_adam"] else TransformerLightningModule,
            get_trainer_func=self.make_trainer,
        )

    def make_trainer(self) -> lightning.Trainer:
        clock = Clock(self.run, self.recommend, lambda batch: int(batch["y"].count_nonzero()))
        return lightning.Trainer(callbacks=[clock], **trainer_options(self.run.settings))

    def fit(self) -> None:
        users, items = read_events(self.run.task, "train")
        rows = training_windows(users, self.run.settings)
        self.model.fit(make_dataset(np.nonzero(rows >= 0)[0], items[rows[rows >= 0]]))

    @torch.no_grad()
    def recommend(self, histories: list[np.ndarray]) -> np.ndarray:
        network = self.model.torch_model.eval()
        table = network.item_model.get_all_embeddings()  # Row 0 is the padding.

        def encode(rows: list[np.ndarray]) -> torch.Tensor:
            sessions = left_pad(rows, self.run.settings["history"], -1) + 1
            return network.encode_sessions({"x": sessions.to(table.device)}, table)[:, -1].float().cpu()

        catalog = Catalog(self.model.data_preparator.get_known_item_ids().astype(np.int64))
        scored = F.normalize(table) if self.run.settings["model"] == "hstu" else table
        return top_items(histories, catalog, scored[1:].cpu(), encode)

    def public_recommend(self, histories: list[np.ndarray]) -> np.ndarray:
        users = np.arange(len(histories))
        dataset = make_dataset(users.repeat([len(items) for items in histories]), np.concatenate(histories))
        found = self.model.recommend(users, dataset, K, filter_viewed=True, on_unsupported_targets="ignore")
        top = np.full((len(users), K), -1)
        top[found[Columns.User].to_numpy(int), found[Columns.Rank] - 1] = found[Columns.Item]
        return top


def main() -> None:
    run = Run.from_command_line(DEFAULTS)
    prepare_process(run.settings)
    contestant = Contestant(run)
    contestant.fit()
    run.finish(contestant.recommend, contestant.public_recommend)


if __name__ == "__main__":
    main()
