"""The rules that fill in a recommender's `auto` settings. They follow the data's size and density."""

import math
from typing import cast

import numpy as np

from distgrow.config import DECLARED, FadingSettings, RequestedSettings, Settings, filled
from distgrow.data.histories import Histories
from distgrow.data.sizes import Sizes
from distgrow.errors import UserError

LARGE_CATALOG = 50_000  # items; a larger catalog gets small, nested clusters
BF16_CATALOG = 4_000_000  # items; a larger table is kept in bf16
FEW_TARGETS = 500_000
MANY_TARGETS = 5_000_000
DENSE_TARGETS = 100  # for each item, from which a deeper encoder pays
LONG_HISTORY = 100  # targets for each user
LEAST_STEPS = 600
FORWARD_SHARE = 0.35  # of the usual passes: forward in time, a network gains nothing from the rest
CONTINUED_STEPS = 150
MOST_CONTINUED_EPOCHS = 5
# By `data.holdout`: the most epochs of catching up, and the shares of the dense and the table's rates.
_CATCH_UP = {"end": (3, 0.2, 0.8), "last": (1, 0.05, 0.3)}
REPEAT_RATE = 0.1  # above this share of repeated events, filtering seen items would hide likely ones

_REPEAT_SAMPLE = 2_000_000  # about this many events are enough to measure that share
_KEEP_SEEN_OF_SPLIT = {"leave-one-out": False, "user": True}  # as in the papers that these splits reproduce
_PAPERS_SPLITS = ("leave-one-out", "user", "given")
_PARTITION_SETTINGS = ("fading.rank", "fading.partition")  # of the `fading` group, both heads read these


def resolve(
    settings: RequestedSettings,
    training: Histories,
    items: int,
    stored: Settings | None,
    continued: bool = False,
    holds_out_end: bool = False,
) -> Settings:
    """Fill in what is `auto`. A resumed run keeps the `stored` choices, which it was started with."""
    _check(settings, items)
    sizes = Sizes.of(training, items)
    choices = choose(settings, sizes)
    choices["data.keep_seen"] = _keep_seen(settings.data.split, training, sizes)
    choices["data.holdout"] = "end" if holds_out_end else "last"
    choices["data.catch_up"] = settings.data.split == "default"
    schema = training.schema
    choices["model.event_features"] = schema.has_clock or schema.baskets or training.type is not None
    if holds_out_end and sizes.targets > FEW_TARGETS:
        choices["train.epochs"] = _epochs(sizes, FORWARD_SHARE)
    if continued:
        choices["train.epochs"] = _continued_epochs(sizes)
    return filled(settings, choices, stored)


def with_ties(settings: RequestedSettings, stored: Settings | None) -> RequestedSettings:
    """Fill in what the split depends on. A resumed run keeps the `stored` choices."""
    choices: dict[str, str | None] = {
        "data.ties": "order" if settings.data.split in _PAPERS_SPLITS else "basket",
        "data.holdout": None,
    }
    return cast(RequestedSettings, filled(settings, choices, stored))


def for_catching_up(settings: Settings, held_out: Histories) -> Settings:
    """The settings with which a tested model learns the `held_out` events."""
    targets = max(1, Sizes.of(held_out, items=1).targets)
    train = settings.train
    # The log's end says most about what comes next. Some users' last events are no newer than the rest, and
    # learning them as hard would cost all other users.
    epochs, lr_share, table_lr_share = _CATCH_UP[settings.data.holdout]
    changes = {
        "train.batch": min(train.batch, _batch(targets)),
        "train.epochs": min(train.epochs, epochs),
        "train.lr": lr_share * train.lr,
        "train.table_lr": table_lr_share * train.table_lr,
    }
    return settings.updated(changes)


def for_sizes(settings: RequestedSettings, sizes: Sizes) -> Settings:
    """Fill in what follows from the sizes alone, for a plan of a log that may not exist yet."""
    return filled(settings, choose(settings, sizes))


def choose(settings: RequestedSettings, sizes: Sizes) -> dict[str, object]:
    """The value of each `auto` setting that follows from the sizes."""
    is_large = _is_large(sizes)
    is_dense = _is_dense(sizes)
    is_small_and_sparse = not is_large and not is_dense
    has_default_share = settings.fading.item_share == FadingSettings.item_share
    return {
        "model.dim": 128 if is_large and sizes.targets > MANY_TARGETS else 64,
        "model.layers": _layers(sizes),
        "model.history": _history(settings.data.split, sizes),
        "model.dropout": _dropout(sizes),
        "model.convolution": 2 if is_dense else 0,
        "model.cluster_input": 0.3 if is_small_and_sparse else 1.0,
        "fading.rank": _clusters(sizes),
        "fading.kind": "pointwise" if has_default_share else "hybrid",
        "fading.offset": True,
        "table.format": "bf16" if sizes.items > BF16_CATALOG else "fp32",
        "train.batch": _batch(sizes.targets),
        "train.epochs": _epochs(sizes),
        "train.table_lr": 0.08 if is_small_and_sparse else 0.15,
        "train.table_decay": 0.8 if is_small_and_sparse else 0.4,
    }


def unused_settings(settings: Settings) -> dict[str, list[str]]:
    """The settings that have no effect on this recommender, under the reason why."""
    unused = {"on a recommender": [key for key in DECLARED if key.startswith("rerank.")]}
    fading = settings.fading
    if settings.model.head != "ratio":
        diffusion = [key for key in DECLARED if key.startswith("fading.") and key not in _PARTITION_SETTINGS]
        unused["without model.head=ratio"] = diffusion
        return unused
    if fading.kind == "pointwise":
        unused["with fading.kind=pointwise"] = ["fading.item_share"]
    if fading.kind == "pairwise":
        unused["with fading.kind=pairwise"] = ["fading.item_share", "fading.offset"]
    if fading.schedule == "loglinear":
        unused["with fading.schedule=loglinear"] = ["fading.sigma_max"]
    return unused


def _check(settings: RequestedSettings, items: int) -> None:
    split = settings.data.split
    keep_seen = _KEEP_SEEN_OF_SPLIT.get(split)
    if keep_seen is not None and settings.data.keep_seen not in (None, keep_seen):
        verb = "keeps" if keep_seen else "drops"
        raise UserError(f"The {split} split always {verb} seen items, as published figures do.")
    clusters = settings.fading.rank
    if clusters is not None and clusters > items:
        raise UserError(f"fading.rank is {clusters:,}, but the catalog has only {items:,} items.")


def _is_large(sizes: Sizes) -> bool:
    return sizes.items > LARGE_CATALOG


def _is_dense(sizes: Sizes) -> bool:
    return sizes.targets >= DENSE_TARGETS * sizes.items


def _layers(sizes: Sizes) -> int:
    if _is_dense(sizes) and sizes.targets > FEW_TARGETS:
        return 3
    # On a large, sparse catalog the table limits accuracy, and a second block only costs time.
    return 1 if _is_large(sizes) else 2


def _history(split: str, sizes: Sizes) -> int:
    if split == "user":  # the paper's protocol
        return 10
    return 100 if sizes.targets >= LONG_HISTORY * sizes.users else 50


def _dropout(sizes: Sizes) -> float:
    if sizes.targets > MANY_TARGETS:
        return 0.0
    if sizes.targets <= FEW_TARGETS:
        return 0.4
    return 0.1 if _is_dense(sizes) else 0.2


def _clusters(sizes: Sizes) -> int:
    if _is_large(sizes):
        return round(sizes.items / 64)
    least = min(9, 0.6 * math.sqrt(sizes.items))
    return max(1, round(max(least, sizes.items / 400)))


def _batch(targets: int) -> int:
    """The power of two that is nearest to 4·√targets, within bounds."""
    exponent = round(math.log2(4 * math.sqrt(targets)))
    return int(np.clip(2**exponent, 512, 16384))


def _epochs(sizes: Sizes, share: float = 1.0) -> float:
    """Fewer passes over a log of more than a million targets, and enough over a small one."""
    shrinkage = min(1, 1e6 / sizes.targets)
    if _is_dense(sizes):
        epochs = 24 * shrinkage**0.85
    elif _is_large(sizes):
        epochs = 12 * shrinkage
    else:
        epochs = 16 * shrinkage**0.85
    least_epochs = LEAST_STEPS * _batch(sizes.targets) / sizes.targets
    return float(np.clip(round(max(share * epochs, least_epochs)), 1, 100))


def _continued_epochs(sizes: Sizes) -> float:
    """A trained network has little to learn, so a few passes do, however few the new events are."""
    epochs = max(1, CONTINUED_STEPS * _batch(sizes.targets) / sizes.targets)
    return float(min(round(epochs), MOST_CONTINUED_EPOCHS))


def _keep_seen(split: str, training: Histories, sizes: Sizes) -> bool:
    if split in _KEEP_SEEN_OF_SPLIT:
        return _KEEP_SEEN_OF_SPLIT[split]
    stride = max(1, sizes.targets // _REPEAT_SAMPLE)
    return training[::stride].repeat_rate() > REPEAT_RATE
