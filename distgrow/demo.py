"""`distgrow demo`: train, evaluate and recommend on a generated shop."""

import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from distgrow import api
from distgrow.data.synthetic import AISLE, shop_log
from distgrow.reporting import console

_AISLES = "tea coffee bread cheese pasta spices fruit wine soap candles books vinyl yarn tools seeds paint"
_PRODUCTS_PER_NAME = 4 * AISLE
_SHOWN = 4  # purchases and recommendations of each sample shopper


def demo_log() -> pa.Table:
    """The generated shop's events, with ids such as `shopper-1` and `tea-04`."""
    products = [f"{name}-{number:02d}" for name in _AISLES.split() for number in range(_PRODUCTS_PER_NAME)]
    events = shop_log(users=6000, items=len(products))
    return pa.table(
        {
            "user_id": np.char.add("shopper-", events["user_id"].to_numpy().astype(str)),
            "item_id": pa.array(products).take(events["item_id"]),
            "timestamp": events["timestamp"].cast(pa.timestamp("s")),
        }
    )


def run_demo(out: Path) -> None:
    """Train on the generated shop with two workers, and print its report and a few lists."""
    log = demo_log()
    device = "cuda" if torch.cuda.device_count() > 1 else "cpu"  # each worker needs a GPU of its own
    model = api.train(log, out, {"train.epochs": 6, "train.device": device}, workers=2)
    print()
    console.print_report(api.evaluate(out, workers=1))
    print()
    for shopper in ("shopper-1", "shopper-2", "shopper-3"):
        events = log.filter(pc.equal(log["user_id"], shopper))
        bought = events["item_id"].to_pylist()[-_SHOWN:]
        recommended = model.recommend([shopper], k=_SHOWN)["item_id"].to_pylist()
        print(f"{shopper} last bought {', '.join(bought)}")
        print(f"  recommended: {', '.join(recommended)}")
    print(f"\nNext: distgrow recommend {shlex.quote(str(out))} --all --out recommendations.csv")
