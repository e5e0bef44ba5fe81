"""RecTools' SASRec and HSTU as peers. This module runs in RecTools' own environment."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytorch_lightning as lightning
import torch
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import HSTUModel, SASRecModel
from rectools.models.nn.item_net import CatFeaturesItemNet, IdEmbeddingsItemNet

from benchmarks.forward.catalog import Catalog, popular_events, recency_weights
from benchmarks.forward.item_features import item_features
from benchmarks.forward.questions import Lists, Questions
from benchmarks.forward.rectools_training import Budget, SoftmaxModule, as_scored
from benchmarks.forward.search import measure_peer
from benchmarks.peers.protocol import Settings
from benchmarks.peers.rectools_models import FusedAdamModule
from benchmarks.peers.training import prepare_process, trainer_options, training_windows
from benchmarks.suite import save_result

MODELS = {"sasrec": SASRecModel, "hstu": HSTUModel}


def stamps(events: pd.DataFrame, owner: str, settings: Settings) -> pd.Series:
    """Each event's time, or with `lagged` that of the event before it.

    HSTU reads the time of the event that it predicts, and a question gives it only the history's last time.
    Lagged times train it on just that.
    """
    times = events["timestamp"].astype("datetime64[ns]")
    if settings.get("lagged"):
        return times.groupby(events[owner]).shift().fillna(times)
    return times


def training_set(questions: Questions, settings: Settings) -> Dataset:
    """The chosen events, with each long history cut into several, since RecTools learns only the ends."""
    events = popular_events(questions, settings)
    columns = {
        Columns.Item: events["item_id"],
        Columns.Weight: recency_weights(questions, events, settings),
        Columns.Datetime: stamps(events, "user_id", settings),
    }
    rows = training_windows(events["user_id"].to_numpy(), settings | {"windows": True})
    interactions = pd.DataFrame(columns).iloc[rows[rows >= 0]].reset_index(drop=True)
    interactions[Columns.User] = np.nonzero(rows >= 0)[0]
    features = item_features(questions, interactions[Columns.Item], settings["features"])
    if features is None:
        return Dataset.construct(interactions)
    names = features["feature"].unique()
    return Dataset.construct(interactions, item_features_df=features, cat_item_features=names)


def question_batch(
    histories: pd.DataFrame, count: int, table_rows: np.ndarray, settings: Settings
) -> dict[str, torch.Tensor]:
    """The ends of the histories as RecTools' `recommend` collates them, padded on the left."""
    length = settings["history"]
    events = histories.assign(
        stamp=stamps(histories, "question", settings),
        place=length - 1 - histories.groupby("question").cumcount(ascending=False),
    )
    events = events[events["place"] >= 0]
    items = np.zeros((count, length), np.int64)
    items[events["question"], events["place"]] = table_rows[events["column"]]
    times = np.zeros((count, length + 1), "datetime64[s]")
    times[events["question"], events["place"]] = events["stamp"]
    last_times = events.groupby("question")["timestamp"].last()
    times[last_times.index, length] = last_times  # in place of the visit's own time
    return {"x": torch.from_numpy(items), "unix_ts": torch.from_numpy(times.astype(np.int64))}


def loss_options(settings: Settings) -> Settings:
    """The model's arguments for RecTools' own `loss`, if one is named, and else for `SoftmaxModule`."""
    temperature = {"logits_t": settings["temperature"]}
    if "loss" in settings:
        return {
            "loss": settings["loss"],
            "n_negatives": settings["negatives"],
            "lightning_module_type": FusedAdamModule,
            "lightning_module_kwargs": temperature,
        }
    return {
        "lightning_module_type": SoftmaxModule,
        "lightning_module_kwargs": temperature | {"negatives": settings["negatives"]},
    }


class Contestant:
    """One fit of one of RecTools' networks, and its lists at each check."""

    def __init__(self, name: str, questions: Questions, settings: Settings) -> None:
        self.questions = questions
        self.settings = settings
        self.results: list[tuple[Settings, Lists]] = []
        self.dataset = training_set(questions, settings)
        self.catalog = Catalog(questions, self.dataset.item_id_map.external_ids)
        item_nets = [IdEmbeddingsItemNet]
        if self.dataset.item_features is not None:
            item_nets.append(CatFeaturesItemNet)
        self.model = MODELS[name](
            n_factors=settings["dim"],
            n_blocks=settings["blocks"],
            n_heads=settings["heads"],
            session_max_len=settings["history"],
            dropout_rate=settings["dropout"],
            lr=settings["lr"],
            batch_size=settings["batch_size"],
            item_net_block_types=item_nets,
            similarity_module_kwargs={"distance": settings["distance"]},
            pos_encoding_kwargs={"use_scale_factor": True} if settings.get("scaled") else None,
            get_trainer_func=self.make_trainer,
            **loss_options(settings),
        )

    def make_trainer(self) -> lightning.Trainer:
        options = trainer_options({"device": "cpu", "bf16": False})
        return lightning.Trainer(callbacks=[Budget(self.settings, self.check)], **options)

    @torch.no_grad()
    def check(self, epochs: float) -> None:
        network = self.model.torch_model.eval()
        table = network.item_model.get_all_embeddings()
        table_rows = self.model.data_preparator.item_id_map.convert_to_internal(self.catalog.items)
        batch = question_batch(self.catalog.histories, len(self.questions), table_rows, self.settings)
        item_vectors = as_scored(network, table[table_rows])

        def score(part: slice) -> torch.Tensor:
            sessions = {name: values[part] for name, values in batch.items()}
            return network.encode_sessions(sessions, table)[:, -1] @ item_vectors.T

        self.results += self.catalog.lists(score, self.settings | {"epochs": epochs})


def fit_and_list(name: str, questions: Questions, settings: Settings) -> list[tuple[Settings, Lists]]:
    prepare_process({"reuse_memory": True})
    contestant = Contestant(name, questions, settings)
    contestant.model.fit(contestant.dataset)
    return contestant.results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("task")
    parser.add_argument("cut")
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    questions = Questions(args.task, args.cut, args.data, args.work)
    result = measure_peer(args.model, partial(fit_and_list, args.model), questions)
    save_result(args.model, questions.results, result)


if __name__ == "__main__":
    main()
