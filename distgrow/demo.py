"""`distgrow demo`: train, evaluate and recommend on a generated shop."""

import itertools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from distgrow import api
from distgrow.data.synthetic import AISLE, basket_log
from distgrow.reporting import console

if TYPE_CHECKING:
    from distgrow.retrieval.recommender import Recommender

# Each department has an aisle for each variety, and an aisle has a product of each brand.
_DEPARTMENTS = {
    "tea": "green black herbal white",
    "coffee": "ground instant decaf espresso",
    "bread": "rye white seeded sourdough",
    "cheese": "blue goat cream hard",
    "pasta": "fresh egg wholemeal filled",
    "spices": "whole ground smoked mixed",
    "fruit": "fresh dried frozen tinned",
    "wine": "red white rosé sparkling",
    "soap": "hand olive lavender shaving",
    "candles": "dinner scented beeswax garden",
    "books": "cookery travel history picture",
    "vinyl": "jazz soul rock folk",
    "yarn": "wool cotton silk linen",
    "tools": "garden kitchen bicycle woodwork",
    "seeds": "herb flower tomato lawn",
    "paint": "oil wall acrylic chalk",
}
_BRANDS = (
    "Alder Birch Cedar Dune Elm Fern Glen Heath Iris Juniper Kestrel Larch Maple Nettle Oak Pine Quince "
    "Rowan Sage Thorn Umber Vale Willow Yarrow Zinnia"
)
_NEW_BRAND = "Nova"  # of the product that each aisle launches
_AISLES = [(name, variety) for name, varieties in _DEPARTMENTS.items() for variety in varieties.split()]
_PRODUCTS = len(_AISLES) * AISLE  # before the launches
_UNSOLD = _PRODUCTS  # the first aisle's launch, which has no event

_SHOWN = 4  # products of a sample shopper's basket and list
_SHOWN_SHOPPERS = 2
_SHOPPERS = [f"shopper-{number}" for number in range(300)]  # from whom the samples are taken
_SEARCHED_LENGTH = 10


def demo_items() -> pa.Table:
    """The generated shop's item table, with ids such as `tea-04` and names such as `Elm green tea`."""
    brands = _BRANDS.split()
    products = [(aisle, brand) for aisle in range(len(_AISLES)) for brand in brands]
    products += [(aisle, _NEW_BRAND) for aisle in range(len(_AISLES))]
    numbered = dict.fromkeys(_DEPARTMENTS, 0)
    rows = []
    for aisle, brand in products:
        department, variety = _AISLES[aisle]
        rows.append(
            {
                "item_id": f"{department}-{numbered[department]:02d}",
                "name": f"{brand} {variety} {department}",
                "department": department,
                "aisle": f"{variety} {department}",
            }
        )
        numbered[department] += 1
    return pa.Table.from_pylist(rows)


def demo_log() -> pa.Table:
    """The generated shop's events, with ids such as `shopper-1` and `tea-04`. Equal times are a basket."""
    events = basket_log(users=6000, items=_PRODUCTS)
    return pa.table(
        {
            "user_id": np.char.add("shopper-", events["user_id"].to_numpy().astype(str)),
            "item_id": demo_items()["item_id"].take(events["item_id"]),
            "timestamp": events["timestamp"].cast(pa.timestamp("s")),
        }
    )


def run_demo(out: Path, workers: int = 2) -> None:
    """Train on the generated shop, and print its report and a few lists."""
    log = demo_log()
    items = demo_items()
    device = "cuda" if torch.cuda.device_count() >= workers else "cpu"  # each worker needs a GPU of its own
    model = api.train(
        log, out, {"train.epochs": 5, "train.device": device}, item_table=items, workers=workers
    )
    print()
    console.print_report(api.evaluate(out, workers=1))

    names = dict(zip(items["item_id"].to_pylist(), items["name"].to_pylist(), strict=True))
    print()
    with_full_basket = (shopper for shopper in _SHOPPERS if len(_last_basket(log, shopper)) >= _SHOWN - 1)
    for shopper in itertools.islice(with_full_basket, _SHOWN_SHOPPERS):
        _print_shopper(shopper, model, log, names, _SHOWN)
    _print_new_product(items["item_id"][_UNSOLD].as_py(), model, log, names)
    print(f"\nNext: distgrow recommend {shlex.quote(str(out))} --all --out recommendations.csv")


def _last_basket(log: pa.Table, shopper: str) -> list[str]:
    events = log.filter(pc.equal(log["user_id"], shopper))
    last = events.filter(pc.equal(events["timestamp"], pc.max(events["timestamp"])))
    return last["item_id"].to_pylist()


def _print_shopper(shopper: str, model: "Recommender", log: pa.Table, names: dict[str, str], k: int) -> None:
    basket = _last_basket(log, shopper)
    recommended = model.recommend([shopper], k=k)["item_id"].to_pylist()
    more = f" and {len(basket) - _SHOWN} more" if len(basket) > _SHOWN else ""
    print(f"{shopper}'s last basket: {', '.join(names[item] for item in basket[:_SHOWN])}{more}")
    print(f"  recommended: {', '.join(names[item] for item in recommended)}")


def _print_new_product(product: str, model: "Recommender", log: pa.Table, names: dict[str, str]) -> None:
    """How many of some shoppers get it, and the list of one who has just bought from its department."""
    lists = model.recommend(_SHOPPERS, k=_SEARCHED_LENGTH)
    listed = lists.filter(pc.equal(lists["item_id"], product)).sort_by("rank")
    print(
        f"\n{names[product]} is new: it is in the item table, and nobody has bought it. "
        f"{len(listed)} of {len(_SHOPPERS)} shoppers have it in their top {_SEARCHED_LENGTH}."
    )
    department = product.partition("-")[0]
    for row in listed.to_pylist():
        if _last_basket(log, row["user_id"])[0].startswith(department):
            _print_shopper(row["user_id"], model, log, names, max(_SHOWN, row["rank"]))
            return
