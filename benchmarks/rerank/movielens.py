"""Lists from MovieLens 100K, first ordered by LambdaMART.

Global time cuts the ratings into the first stage's, the reranker's and the test's. In each part a user's
ratings are cut into chronological chunks, which are shuffled before LambdaMART orders them.
"""

from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa

from distgrow.data.preparing import ReadRequest, prepare
from distgrow.rerank.lists import Lists

LENGTH = 10
LIKED = 4  # the least rating that is positive
CUTS = (0.3, 0.8)  # shares of the ratings
_FOLDS = 5
_PRIOR = 5  # imagined ratings at the overall mean


def _chunked(ratings: pd.DataFrame) -> pd.DataFrame:
    """Each user's ratings as full lists, shuffled within each list."""
    chunk = ratings.groupby("user").cumcount() // LENGTH
    lists = ratings.assign(list=ratings.groupby(["user", chunk]).ngroup())
    lists = lists[lists.groupby("list")["item"].transform("size") == LENGTH]
    return lists.sample(frac=1, random_state=0).sort_values("list", kind="stable")


def _features(lists: pd.DataFrame, known: pd.DataFrame) -> pd.DataFrame:
    """Each item's and user's count, and smoothed mean rating and share of positives, in `known`."""
    columns = {}
    for role in ("item", "user"):
        groups = known.groupby(role)
        count = lists[role].map(groups.size()).fillna(0)
        columns[f"{role}_count"] = count
        for value in ("rating", "feedback"):
            total = lists[role].map(groups[value].sum()).fillna(0)
            columns[f"{role}_{value}"] = (total + _PRIOR * known[value].mean()) / (count + _PRIOR)
    return pd.DataFrame(columns)


def _lambdamart(ratings: pd.DataFrame) -> lightgbm.Booster:
    """A list's features come from other folds, so that they do not hold its own labels."""
    lists = _chunked(ratings)
    fold = lists["list"] % _FOLDS
    parts = [_features(part, ratings.drop(part.index)) for _, part in lists.groupby(fold)]
    features = pd.concat(parts).loc[lists.index]

    def dataset(rows: pd.Series) -> lightgbm.Dataset:
        sizes = np.full(rows.sum() // LENGTH, LENGTH)
        return lightgbm.Dataset(features[rows], lists["feedback"][rows], group=sizes)

    options = {
        "objective": "lambdarank",
        "num_leaves": 7,
        "learning_rate": 0.05,
        "eval_at": [10],
        "min_data_in_leaf": 100,
        "num_threads": 1,
        "verbose": -1,
    }
    stopping = lightgbm.early_stopping(50, verbose=False)
    return lightgbm.train(options, dataset(fold > 0), 500, [dataset(fold == 0)], callbacks=[stopping])


def load(data: Path) -> tuple[Lists, Lists]:
    """The lists to train on, and those to test."""
    ratings = pd.read_parquet(data / "raw" / "ml-100k.parquet")
    ratings.columns = ["user", "item", "rating", "time"]
    ratings["feedback"] = (ratings["rating"] >= LIKED).astype(int)
    ratings = ratings.sort_values("time", kind="stable")
    period = np.searchsorted(ratings["time"].quantile(CUTS), ratings["time"])
    first_stage = ratings[period == 0]
    ranker = _lambdamart(first_stage)
    liked = ratings[ratings["feedback"] > 0]
    history = prepare(ReadRequest(liked[["user", "item", "time"]]))

    def ordered(some_ratings: pd.DataFrame) -> Lists:
        lists = _chunked(some_ratings)
        lists["score"] = ranker.predict(_features(lists, first_stage))
        lists["position"] = lists.groupby("list")["score"].rank(method="first", ascending=False)
        return Lists.of(pa.Table.from_pandas(lists), history)

    return ordered(ratings[period == 1]), ordered(ratings[period == 2])
