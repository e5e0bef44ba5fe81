"""Items that are held out of training, and known only by the words of their names."""

import re
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import distgrow

SEEDS, HELD_OUT, WIDTH = range(3), 0.15, 256


def _word_vectors(names: pd.Series) -> np.ndarray:
    """TF-IDF, with each word hashed to a random direction."""
    words = [set(re.findall(r"[a-z]+", name.lower())) for name in names]
    counts = pd.Series([word for each in words for word in each]).value_counts()
    way = {
        word: np.log(len(words) / count) * np.random.default_rng(zlib.crc32(word.encode())).normal(size=WIDTH)
        for word, count in counts.items()
    }
    vectors = np.stack([sum((way[word] for word in each), np.zeros(WIDTH)) for each in words])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _one(log: pd.DataFrame, vectors: pd.Series, seed: int) -> dict[str, float]:
    cold = np.random.default_rng(seed).choice(vectors.index, round(HELD_OUT * len(vectors)), replace=False)
    warm, is_cold = log[~log.item.isin(cold)], log.item.isin(cold).to_numpy()
    before = {n: warm[(warm.user == log.user[n]) & (warm.index < n)].tail(50) for n in log.index[is_cold]}
    before = {n: events for n, events in before.items() if len(events)}
    history, wanted = pd.concat(events.assign(user=n) for n, events in before.items()), log.item[list(before)]

    def hit_rate(model: Any, k: int, **limits: Any) -> float:
        lists = model.recommend(history=history, k=k, **limits).to_pandas()
        return float((lists.item_id.to_numpy() == wanted[lists.user_id].to_numpy()).sum() / len(wanted))

    with tempfile.TemporaryDirectory() as folder:
        given = pd.DataFrame({"item": vectors.index, "vector": vectors.to_numpy()})
        model = distgrow.train(warm, f"{folder}/with", {"seed": seed}, item_vectors=given)
        distgrow.train(warm, f"{folder}/without", {"seed": seed})
        found = {name: distgrow.evaluate(f"{folder}/{name}")["ndcg@10"] for name in ("with", "without")}
        found |= {"among": hit_rate(model, 10, items=cold), "open": hit_rate(model, 20)}
    tastes = np.stack(
        [np.average(np.stack(vectors[e.item]), 0, 0.7 ** np.arange(len(e))[::-1]) for e in before.values()]
    )
    likest = cold[np.argsort(-tastes @ np.stack(vectors[cold]).T)[:, :10]]
    return found | {
        "likeness": float((likest == wanted.to_numpy()[:, None]).any(1).mean()),
        "chance": 10 / len(cold),
        "events": len(wanted),
    }


def measure(data: Path) -> dict[str, float]:
    columns = {"CustomerID": "user", "StockCode": "item", "InvoiceDate": "time", "Description": "name"}
    log = (
        pd.read_csv(data / "raw/online-retail-iso.csv", dtype=str)[list(columns)]
        .rename(columns=columns)
        .dropna()
    )
    log, names = (
        log.sort_values("time", kind="stable").reset_index(drop=True),
        log.groupby("item")["name"].first(),
    )
    vectors = pd.Series(list(_word_vectors(names)), names.index)
    return pd.DataFrame([_one(log.drop(columns="name"), vectors, seed) for seed in SEEDS]).mean().to_dict()
