"""Cold items: those that are held out of training, and known only by the words of their names."""

import re
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

import distgrow

SEEDS = range(3)
COLD_SHARE = 0.15
WIDTH = 256  # of the items' vectors
HISTORY = 50
RECENCY = 0.7  # the weight of an event in the cosine baseline, relative to the next one


def _word_vectors(names: pd.Series) -> np.ndarray:
    """[items, WIDTH] unit TF-IDF vectors, with each word hashed to a random direction."""
    words_of_items = [set(re.findall(r"[a-z]+", name.lower())) for name in names]
    counts = pd.Series([word for words in words_of_items for word in words]).value_counts()
    of_word = {}
    for word, count in counts.items():
        direction = np.random.default_rng(zlib.crc32(word.encode())).normal(size=WIDTH)
        of_word[word] = np.log(len(names) / count) * direction
    vectors = np.zeros((len(names), WIDTH))
    for vector, words in zip(vectors, words_of_items, strict=True):
        for word in words:
            vector += of_word[word]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _histories(cold_events: pd.DataFrame, warm_events: pd.DataFrame) -> dict[int, pd.DataFrame]:
    """The buyer's earlier warm events, by the row of each cold event that has any."""
    histories = {}
    for row, user in cold_events.user.items():
        earlier = warm_events[(warm_events.user == user) & (warm_events.index < row)]
        if len(earlier):
            histories[row] = earlier.tail(HISTORY)
    return histories


def _cosine_hit_rate(
    histories: dict[int, pd.DataFrame], targets: pd.Series, vectors: pd.Series, cold: np.ndarray
) -> float:
    """HR@10 among the cold items, ranked by their cosine with a weighted mean of each history."""
    means = []
    for events in histories.values():
        age = np.arange(len(events))[::-1]
        means.append(np.average(np.stack(vectors[events.item]), axis=0, weights=RECENCY**age))
    scores = np.stack(means) @ np.stack(vectors[cold]).T
    top = cold[np.argsort(-scores)[:, :10]]
    return float((top == targets.to_numpy()[:, None]).any(1).mean())


def _measure_seed(log: pd.DataFrame, vectors: pd.Series, seed: int) -> dict[str, float]:
    cold = np.random.default_rng(seed).choice(vectors.index, round(COLD_SHARE * len(vectors)), replace=False)
    is_cold = log.item.isin(cold)
    warm_events = log[~is_cold]
    histories = _histories(log[is_cold], warm_events)
    targets = log.item[list(histories)]
    # Each cold event is asked about under its own row number, as if that were a user.
    requests = pd.concat(events.assign(user=row) for row, events in histories.items())

    def hit_rate(lists: pd.DataFrame) -> float:
        is_hit = lists.item_id.to_numpy() == targets[lists.user_id].to_numpy()
        return float(is_hit.sum() / len(targets))

    item_vectors = pd.DataFrame({"item": vectors.index, "vector": vectors.to_numpy()})
    with tempfile.TemporaryDirectory() as folder:
        # The cosine reads an invoice's rows in their order, so the model gets that too.
        settings = {"seed": seed, "data.ties": "order"}
        model = distgrow.train(warm_events, f"{folder}/with", settings, item_vectors=item_vectors)
        distgrow.train(warm_events, f"{folder}/without", settings)
        return {
            "with": distgrow.evaluate(f"{folder}/with")["ndcg@10"],
            "without": distgrow.evaluate(f"{folder}/without")["ndcg@10"],
            "among": hit_rate(model.recommend(history=requests, k=10, items=cold).to_pandas()),
            "open": hit_rate(model.recommend(history=requests, k=20).to_pandas()),
            "likeness": _cosine_hit_rate(histories, targets, vectors, cold),
            "chance": 10 / len(cold),
            "events": len(targets),
        }


def measure(data: Path) -> dict[str, float]:
    """The means over the seeds."""
    columns = {"CustomerID": "user", "StockCode": "item", "InvoiceDate": "time", "Description": "name"}
    log = pd.read_csv(data / "raw" / "online-retail-iso.csv", dtype=str, usecols=list(columns))
    log = log.rename(columns=columns).dropna()
    names = log.groupby("item")["name"].first()
    vectors = pd.Series(list(_word_vectors(names)), names.index)
    events = log.drop(columns="name").sort_values("time", kind="stable").reset_index(drop=True)
    return pd.DataFrame([_measure_seed(events, vectors, seed) for seed in SEEDS]).mean().to_dict()
