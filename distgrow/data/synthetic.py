"""A generated shop: skewed popularity, aisles that shoppers stay in, and products that follow others."""

import numpy as np
import pyarrow as pa

from distgrow.data import noise

AISLE = 25  # products in an aisle


def shop_log(users: int, items: int, mean_events: float = 20, seed: int = 0) -> pa.Table:
    """Events of `users` shoppers. Product n stands in aisle `n // AISLE`.

    A shopper moves to one of a product's three companions, browses the aisle, returns to a favourite aisle
    (which only a model of the whole history can know), or picks anything by popularity.
    """
    rng = np.random.default_rng(seed)
    aisles = max(1, items // AISLE)

    def skewed(count: int, size: int) -> np.ndarray:
        return (count * rng.random(size) ** 2.5).astype(np.int64)

    lengths = 3 + rng.geometric(1 / max(1, mean_events - 3), users)
    shopper = np.arange(users)
    favourite = skewed(aisles, users)
    item = favourite * AISLE + skewed(AISLE, users)
    clock = 1_700_000_000 + rng.integers(0, 60 * 86_400, users)
    rounds = []
    while len(shopper):
        rounds.append((shopper, item % items, clock))
        stays = lengths[shopper] > len(rounds)
        shopper, item, clock = shopper[stays], item[stays], clock[stays]
        move, count = rng.random(len(shopper)), len(shopper)
        aisle = np.select(
            [move < 0.7, move < 0.9], [item // AISLE, favourite[shopper]], skewed(aisles, count)
        )
        companion = (noise.uniform(item * 3 + skewed(3, count), seed) * (AISLE - 1)).astype(np.int64)
        item = aisle * AISLE + np.where(move < 0.4, item + 1 + companion, skewed(AISLE, count)) % AISLE
        clock = clock + 1 + rng.exponential(4 * 3600, count).astype(np.int64)
    user, item, clock = (np.concatenate(column) for column in zip(*rounds, strict=True))
    return pa.table({"user_id": user, "item_id": item, "timestamp": clock})
