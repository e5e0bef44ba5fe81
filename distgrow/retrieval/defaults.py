"""The rules that fill in `auto` settings. They follow the data's size and density, never its name."""

import math
from typing import Any

import numpy as np

from distgrow.config import FadingSettings, RequestedSettings, Settings, filled
from distgrow.data.histories import Histories
from distgrow.data.sizes import Sizes
from distgrow.errors import UserError

FLAT_CATALOG = 50_000  # items; a larger catalog gets small, nested clusters
HALF_CATALOG = 4_000_000  # items; a larger table is kept in bf16
DENSE = 100  # targets for each item, from which a deeper encoder pays
LEAST_STEPS = 600
CONTINUED_STEPS, MOST_CONTINUED_EPOCHS = 150, 5
REPEAT_RATE = 0.1  # above this share of repeated events, filtering seen items would hide likely ones
# The splits that reproduce papers fix whether seen items are ranked.
_KEEP_SEEN = {"leave-one-out": False, "user": True}


def _power_of_two(value: float, least: int, most: int) -> int:
    return int(np.clip(2 ** round(math.log2(value)), least, most))


def choose(settings: RequestedSettings, sizes: Sizes) -> dict[str, Any]:
    items, targets = sizes.items, sizes.targets
    batch, passes = _power_of_two(4 * math.sqrt(targets), 512, 16384), min(1, 1e6 / targets)
    large, dense, few = items > FLAT_CATALOG, targets >= DENSE * items, targets <= 5e5
    long = targets >= 100 * sizes.users
    epochs = 12 * passes if large and not dense else (24 if dense else 16) * passes**0.85
    return {
        # On a large, sparse catalog the table limits accuracy, and a second block only costs time.
        "model.dim": 128 if large and targets > 5e6 else 64,
        "model.layers": 3 if dense and not few else 1 if large else 2,
        "model.history": 10 if settings.data.split == "user" else 100 if long else 50,
        "model.dropout": 0.0 if targets > 5e6 else 0.4 if few else 0.1 if dense else 0.2,
        "model.convolution": 2 if dense else 0,
        "model.cluster_input": 1.0 if large or dense else 0.3,
        "fading.rank": max(
            1, round(items / 64 if large else max(min(9, 0.6 * math.sqrt(items)), items / 400))
        ),
        "fading.kind": "pointwise" if settings.fading.item_share == FadingSettings.item_share else "hybrid",
        "fading.offset": True,
        "table.format": "bf16" if items > HALF_CATALOG else "fp32",
        "train.batch": batch,
        "train.epochs": float(np.clip(round(max(epochs, LEAST_STEPS * batch / targets)), 1, 100)),
        "train.table_lr": 0.15 if large or dense else 0.08,
        "train.table_decay": 0.4 if large or dense else 0.8,
    }


def resolve(
    settings: RequestedSettings,
    training: Histories,
    items: int,
    stored: Settings | None,
    continued: bool = False,
) -> Settings:
    """Fill in what is `auto`. A resumed run keeps the choices that it was started with."""
    if settings.data.keep_seen not in (None, _KEEP_SEEN.get(settings.data.split, settings.data.keep_seen)):
        verb = "keeps" if _KEEP_SEEN[settings.data.split] else "drops"
        raise UserError(f"The {settings.data.split} split always {verb} seen items, as published figures do.")
    if settings.fading.rank is not None and settings.fading.rank > items:
        raise UserError(f"fading.rank is {settings.fading.rank:,}, but the catalog has only {items:,} items.")
    sizes, keep_seen = Sizes.of(training, items), _KEEP_SEEN.get(settings.data.split)
    if keep_seen is None:
        keep_seen = training[:: max(1, sizes.targets // 2_000_000)].repeat_rate() > REPEAT_RATE
    choices = choose(settings, sizes) | {"data.keep_seen": keep_seen}
    if continued:  # the network has little to learn, so few passes do, however few the new events are
        passes = max(1, CONTINUED_STEPS * choices["train.batch"] / sizes.targets)
        choices["train.epochs"] = float(min(round(passes), MOST_CONTINUED_EPOCHS))
    return filled(settings, choices, stored)


def for_sizes(settings: RequestedSettings, sizes: Sizes) -> Settings:
    return filled(settings, choose(settings, sizes))
