"""A generated shop: skewed popularity, aisles that shoppers stay in, and products that follow others."""

import numpy as np
import pyarrow as pa

from distgrow.data import noise

AISLE = 25  # products in an aisle
_COMPANIONS = 3  # products in its aisle that tend to follow each one
# A uniform draw picks a shopper's next move: the first of these that it lies below, or else any product.
_TO_COMPANION = 0.4
_WITHIN_AISLE = 0.7
_TO_FAVOURITE_AISLE = 0.9
_OPENING_TIME = 1_700_000_000
_ARRIVAL_SECONDS = 60 * 86_400
_MEAN_PAUSE_SECONDS = 4 * 3600
_MEAN_BASKET = 2.5  # products
_LAUNCH_QUANTILE = 0.91  # of the events' times
_TO_LAUNCH = 0.2  # the share of an aisle's sales that go to its new product


def shop_log(users: int, items: int, mean_events: float = 20, seed: int = 0) -> pa.Table:
    """Events of `users` shoppers. Product n stands in aisle `n // AISLE`.

    A shopper moves to one of a product's three companions, browses the aisle, returns to a favourite aisle
    (which only a model of the whole history can know), or picks anything by popularity.
    """
    rng = np.random.default_rng(seed)
    aisles = max(1, items // AISLE)

    def popular(choices: int, size: int) -> np.ndarray:
        """Draws from `range(choices)`, which favour the low numbers."""
        return (choices * rng.random(size) ** 2.5).astype(np.int64)

    lengths = 3 + rng.geometric(1 / max(1, mean_events - 3), users)
    favourite_aisle = popular(aisles, users)
    # All shoppers move at once. These arrays have an element for each who is still there.
    shopper = np.arange(users)
    item = favourite_aisle * AISLE + popular(AISLE, users)
    time = _OPENING_TIME + rng.integers(0, _ARRIVAL_SECONDS, users)
    steps = []
    while len(shopper):
        steps.append((shopper, item % items, time))
        stays = lengths[shopper] > len(steps)
        shopper = shopper[stays]
        item = item[stays]
        time = time[stays]

        count = len(shopper)
        move = rng.random(count)
        aisle = np.select(
            [move < _WITHIN_AISLE, move < _TO_FAVOURITE_AISLE],
            [item // AISLE, favourite_aisle[shopper]],
            popular(aisles, count),
        )
        companion_key = item * _COMPANIONS + popular(_COMPANIONS, count)
        companion = item + 1 + (noise.uniform(companion_key, seed) * (AISLE - 1)).astype(np.int64)
        within_aisle = np.where(move < _TO_COMPANION, companion, popular(AISLE, count)) % AISLE
        item = aisle * AISLE + within_aisle
        time = time + 1 + rng.exponential(_MEAN_PAUSE_SECONDS, count).astype(np.int64)

    user_column, item_column, time_column = (np.concatenate(column) for column in zip(*steps, strict=True))
    return pa.table({"user_id": user_column, "item_id": item_column, "timestamp": time_column})


def basket_log(users: int, items: int, seed: int = 0) -> pa.Table:
    """As `shop_log`, with baskets and launches. The products of a basket have equal times.

    Near the log's end, each aisle a but the first launches the product `items + a`, which then sells well.
    """
    log = shop_log(users, items, seed=seed).sort_by([("user_id", "ascending"), ("timestamp", "ascending")])
    user, item, time = (column.to_numpy() for column in log.columns)
    rng = np.random.default_rng([seed, 1])

    starts_basket = (np.diff(user, prepend=-1) != 0) | (rng.random(len(user)) < 1 / _MEAN_BASKET)
    time = time[starts_basket][np.cumsum(starts_basket) - 1]

    aisle = item // AISLE
    is_on_offer = (aisle > 0) & (time > np.quantile(time, _LAUNCH_QUANTILE))
    item = np.where(is_on_offer & (rng.random(len(user)) < _TO_LAUNCH), items + aisle, item)
    events = pa.table({"user_id": user, "item_id": item, "timestamp": time})
    return events.group_by(events.column_names, use_threads=False).aggregate([])  # a product once a basket
