"""The settings that each peer is tried with on the validation cut.

An entry is one fit. A list inside it holds alternatives that need no new fit, and all their combinations are
scored. The later entries of a task were chosen after the validation figures of the earlier ones.
"""

from benchmarks.peers.protocol import Settings

_COMMON: Settings = {
    "window": None,  # Learn only from this long before the cut,
    "items": None,  # and only so many of the most popular items there.
    "keep_seen": False,
    "candidates": None,  # List only among so many of the trending items.
}
_WEIGHTED = _COMMON | {"half_life": None, "min_weight": 0.1}
_TIFU_KNN = _COMMON | {
    "groups": 7,
    "visit_decay": 0.9,
    "group_decay": 0.7,
    "distance": "euclidean",
    "neighbours": [100, 300, 900],
    "alpha": 0.7,
}
_EASE = _WEIGHTED | {"l2": 100, "decay": [1.0, 0.8, 0.5, 0.2]}
_NETWORK = _WEIGHTED | {
    "seconds": 30,  # of CPU time for training; the test run gets the epochs that did best within them
    "dim": 64,
    "blocks": 1,
    "heads": 2,
    "history": 10,
    "dropout": 0.2,
    "lr": 0.005,
    "batch_size": 256,
    "negatives": 1024,  # None is the full softmax
    "features": None,  # "categories", or "words" for those and the words of the texts
}
_SASREC = _NETWORK | {"distance": "dot", "temperature": 1.0}
_HSTU = _NETWORK | {"distance": "cosine", "temperature": 0.05, "lagged": True}


def fits(shared: Settings, *changes: Settings) -> list[Settings]:
    return [shared | change for change in changes]


GRIDS: dict[str, dict[str, list[Settings]]] = {
    "tifu-knn": {
        "grocery": fits(
            _TIFU_KNN
            | {
                "items": 20000,
                "keep_seen": True,
                "visit_decay": 1.0,
                "neighbours": 100,
                "alpha": [0.3, 0.5, 0.7],
            },
            {"visit_decay": 0.9, "neighbours": [100, 300], "alpha": [0.5, 0.8]},
            {"groups": 3, "group_decay": 0.5},
            {"distance": "cosine"},
            {"items": None, "group_decay": 0.8, "neighbours": 30, "alpha": [0.4, 0.6]},
        ),
        "hotels": fits(
            _TIFU_KNN
            | {
                "keep_seen": True,
                "groups": 1,
                "visit_decay": 0.5,
                "group_decay": 1.0,
                "neighbours": [10, 100],
                "alpha": [0.7, 0.9, 0.99],
            },
            {"groups": 7, "visit_decay": 0.9, "group_decay": 0.7},
            {"groups": 3, "group_decay": 0.3, "distance": "cosine"},
            {},
            {"visit_decay": 0.2},
        ),
        "beauty": fits(
            _TIFU_KNN | {"candidates": [None, 2000], "distance": "cosine", "neighbours": [30, 100, 300]},
            {"distance": "euclidean", "neighbours": [100, 300, 900], "candidates": None},
            {"group_decay": 0.3},
            {},
            {"window": "360D"},
            {"group_decay": 0.5, "neighbours": [3, 10, 20]},
        ),
        "toys": fits(
            _TIFU_KNN | {"candidates": [None, 2000], "distance": "cosine", "neighbours": [30, 100, 300]},
            {"distance": "euclidean", "neighbours": [100, 300, 900], "candidates": None},
            {"group_decay": 0.3},
            {},
            {"window": "360D"},
            {"group_decay": 0.5, "neighbours": [3, 10, 20]},
        ),
        "news": fits(
            _TIFU_KNN | {"window": "1h", "candidates": [None, 20, 12], "neighbours": [300, 900, 2700]},
            {
                "window": "3h",
                "neighbours": [100, 300, 900],
                "keep_seen": [True, False],
                "candidates": [None, 20],
            },
            {"distance": "cosine"},
            {},
        ),
        "brunch": fits(
            _TIFU_KNN
            | {
                "window": "3D",
                "items": 40000,
                "visit_decay": 0.7,
                "distance": "cosine",
                "neighbours": [30, 100, 300],
            },
            {"window": "7D", "visit_decay": 0.9, "distance": "euclidean"},
            {"group_decay": 0.3},
            {},
            {"groups": 1, "neighbours": [10, 30, 100]},
        ),
    },
    "ease": {
        "grocery": fits(
            _EASE | {"items": 5000, "keep_seen": True, "candidates": [None, 200], "decay": [1.0, 0.97]},
            {"decay": [1.0, 0.97, 0.9]},
            {"window": "84D", "items": 1000, "l2": 1000},
            {"half_life": "84D", "l2": 3000},
        ),
        "hotels": fits(
            _EASE | {"keep_seen": [True, False]},
            {},
            {"l2": 3},
        ),
        "beauty": fits(
            _EASE,
            {"candidates": [None, 2000]},
            {"half_life": "180D", "l2": 20, "decay": [0.8, 0.5], "candidates": [None, 4000, 2000]},
        ),
        "toys": fits(
            _EASE,
            {"candidates": [None, 2000]},
            {"half_life": "180D", "l2": 20, "decay": [0.8, 0.5], "candidates": [None, 4000, 2000]},
        ),
        "news": fits(
            _EASE | {"candidates": [None, 100, 20, 12], "l2": 500},
            {"window": "3h", "l2": 100, "keep_seen": [True, False]},
            {"window": "12h"},
            {"window": "1h"},
        ),
        "brunch": fits(
            _EASE,
            {"window": "14D", "items": 12000},
        ),
    },
    "sasrec": {
        "grocery": fits(
            _SASREC | {"keep_seen": True, "dropout": 0.1},
            {
                "blocks": 2,
                "batch_size": 64,
                "history": 50,
                "window": "84D",
                "items": 10000,
                "features": "categories",
                "candidates": [None, 200],
            },
            {
                "batch_size": 16,
                "history": 150,
                "negatives": None,
                "window": "168D",
                "items": 2000,
                "candidates": [None, 200, 50],
                "scaled": True,
            },
        ),
        "hotels": fits(
            _SASREC | {"keep_seen": True, "batch_size": 128},
            {"blocks": 2, "seconds": 12},
            {"lr": 0.01, "negatives": None, "seconds": 8, "distance": "cosine", "temperature": 0.1},
        ),
        "beauty": fits(
            _SASREC | {"candidates": [None, 2000], "half_life": "180D", "seconds": 60, "features": "words"},
            {"blocks": 2, "dropout": 0.3, "half_life": None, "features": "categories", "seconds": 30},
            {"lr": 0.01},
            {"lr": 0.01, "distance": "cosine", "temperature": 0.1, "scaled": True},
            {"dropout": 0.3, "negatives": None, "seconds": 80, "candidates": [None, 4000, 2000]},
        ),
        "toys": fits(
            _SASREC | {"candidates": [None, 2000], "seconds": 60, "dropout": 0.3, "features": "words"},
            {"blocks": 2, "half_life": "180D", "features": "categories", "seconds": 30},
            {"dropout": 0.2, "lr": 0.01, "half_life": "180D", "distance": "cosine", "temperature": 0.07},
            {"negatives": 4096, "candidates": [None, 4000], "scaled": True},
            {"negatives": 64, "candidates": [None, 4000], "loss": "sampled_softmax"},
        ),
        "news": fits(
            _SASREC | {"history": 5, "dropout": 0.1},
            {
                "blocks": 2,
                "window": "3h",
                "seconds": 8,
                "keep_seen": [True, False],
                "candidates": [None, 100, 20, 12],
            },
            {"negatives": None, "window": "1h", "seconds": 4, "candidates": [None, 20, 12]},
        ),
        "brunch": fits(
            _SASREC
            | {"window": "3D", "items": 40000, "candidates": [None, 10000], "dropout": 0.1, "lr": 0.004},
            {"blocks": 2, "lr": 0.005, "batch_size": 128, "history": 20, "window": "7D", "seconds": 60},
            {"lr": 0.01, "seconds": 40, "scaled": True},
            {"distance": "cosine", "temperature": 0.05, "scaled": True},
            {"negatives": 64, "scaled": True, "loss": "sampled_softmax"},
            {
                "lr": 0.006,
                "negatives": 32,
                "seconds": 45,
                "distance": "cosine",
                "temperature": 0.07,
                "scaled": True,
                "loss": "sampled_softmax",
            },
        ),
    },
    "hstu": {
        "grocery": fits(
            _HSTU | {"keep_seen": True, "dropout": 0.1},
            {
                "blocks": 2,
                "batch_size": 64,
                "history": 50,
                "window": "84D",
                "items": 10000,
                "features": "categories",
                "candidates": [None, 200],
            },
            {
                "batch_size": 16,
                "history": 150,
                "negatives": None,
                "window": "168D",
                "items": 2000,
                "candidates": [None, 200, 50],
            },
        ),
        "hotels": fits(
            _HSTU | {"keep_seen": True, "batch_size": 128},
            {"blocks": 2, "seconds": 12},
            {"lr": 0.01, "negatives": None, "seconds": 8, "temperature": 0.1},
        ),
        "beauty": fits(
            _HSTU
            | {
                "candidates": [None, 2000],
                "half_life": "180D",
                "seconds": 60,
                "lr": 0.01,
                "features": "categories",
                "temperature": 0.1,
            },
            {"blocks": 2, "dropout": 0.3, "lr": 0.005, "half_life": None, "seconds": 30, "temperature": 0.05},
            {},
            {"dropout": 0.4, "features": "words", "candidates": [None, 4000, 2000], "lagged": False},
        ),
        "toys": fits(
            _HSTU | {"candidates": [None, 2000], "half_life": "180D", "seconds": 60, "features": "words"},
            {"blocks": 2, "dropout": 0.3, "features": "categories", "seconds": 30},
            {"lr": 0.01, "distance": "dot", "temperature": 1.0},
            {"dropout": 0.4, "half_life": None, "candidates": [None, 4000], "temperature": 0.1},
        ),
        "news": fits(
            _HSTU | {"history": 5, "dropout": 0.1},
            {
                "blocks": 2,
                "window": "3h",
                "seconds": 8,
                "keep_seen": [True, False],
                "candidates": [None, 100, 20, 12],
            },
            {"negatives": None, "window": "1h", "seconds": 4, "candidates": [None, 20, 12]},
        ),
        "brunch": fits(
            _HSTU
            | {
                "window": "3D",
                "items": 40000,
                "candidates": [None, 10000],
                "dropout": 0.1,
                "lr": 0.01,
                "temperature": 0.07,
            },
            {
                "blocks": 2,
                "lr": 0.005,
                "batch_size": 128,
                "history": 20,
                "window": "7D",
                "seconds": 60,
                "temperature": 0.05,
            },
            {},
            {"negatives": 4096, "seconds": 45},
        ),
    },
}
