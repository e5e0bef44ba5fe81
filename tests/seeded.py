"""Short runs whose results differ by rounding at most, between processors and between numbers of workers."""

import numpy as np
import pyarrow as pa

import distgrow
from benchmarks.rerank.generated import World
from distgrow.data.synthetic import AISLE, basket_log, shop_log

# Neither k-means nor bf16, whose rounding differs between processors.
_COMMON = {"train.max_steps": 60, "train.precision": "fp32", "train.device": "cpu"}
_RECOMMENDER = _COMMON | {"fading.partition": "random", "model.convolution": 2}
# The network alone on users' last events, as the first release trained it.
_RELEASED = _RECOMMENDER | {
    "data.ties": "order",
    "data.holdout": "last",
    "data.catch_up": False,
    "model.event_features": False,
    "model.memory": False,
}
# The network learns so little that validation keeps the rescorer.
_CAUGHT_UP = _RECOMMENDER | {
    "data.target_types": "buy",
    "train.max_steps": 30,
    "train.lr": 3e-4,
    "train.table_lr": 0.01,
}
CASES = {
    "consistent": _RELEASED,
    "ratio": _RELEASED | {"model.head": "ratio", "fading.kind": "adaptive"},
    # Its search turns rounding into other lists after some forty steps.
    "reranker": _COMMON | {"model.dim": 16, "train.max_steps": 30},
    "caught-up": _CAUGHT_UP,
    "caught-up-ratio": _CAUGHT_UP | {"model.head": "ratio", "fading.steps": 2},
}
WORLD = World(items=30)
_ITEMS = 200


def typed_baskets(seed=0):
    """A log with baskets, views and purchases, and items that first occur near its end."""
    log = basket_log(users=600, items=_ITEMS, seed=seed)
    types = np.random.default_rng(seed).choice(["view", "buy"], len(log), p=[0.3, 0.7])
    return log.append_column("event", pa.array(types))


def _item_table():
    """It has the items that are launched too, one of which has no event."""
    aisle = np.append(np.arange(_ITEMS) // AISLE, np.arange(_ITEMS // AISLE))
    return pa.table(
        {
            "item_id": np.arange(len(aisle)),
            "aisle": [f"aisle-{number}" for number in aisle],
            "price": np.random.default_rng(0).uniform(1, 50, len(aisle)),
        }
    )


def train(case, out):
    settings = CASES[case]
    if case == "reranker":
        return distgrow.train_reranker(WORLD.log(3000, 4, 4, 0), out, settings, workers=1)
    if case.startswith("caught-up"):
        return distgrow.train(typed_baskets(), out, settings, item_table=_item_table(), workers=1)
    return distgrow.train(shop_log(users=600, items=_ITEMS), out, settings, workers=1)
