"""`distgrow demo`: the whole road on a generated shop."""

import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from distgrow import api
from distgrow.data.synthetic import AISLE, shop_log
from distgrow.reporting import console

_AISLES = "tea coffee bread cheese pasta spices fruit wine soap candles books vinyl yarn tools seeds paint"


def demo_log() -> pa.Table:
    aisles = _AISLES.split()
    events = shop_log(users=6000, items=AISLE * len(aisles) * 4)
    products = [f"{aisle}-{number:02d}" for aisle in aisles for number in range(AISLE * 4)]
    return pa.table(
        {
            "user_id": np.char.add("shopper-", events["user_id"].to_numpy().astype(str)),
            "item_id": pa.array(products).take(events["item_id"]),
            "timestamp": events["timestamp"].cast(pa.timestamp("s")),
        }
    )


def run_demo(out: Path) -> None:
    log = demo_log()
    device = "cuda" if torch.cuda.device_count() > 1 else "cpu"
    model = api.train(log, out, {"train.epochs": 6, "train.device": device}, workers=2)
    print()
    console.print_report(api.evaluate(out, workers=1))
    print()
    for shopper in ("shopper-1", "shopper-2", "shopper-3"):
        past = log.filter(pa.compute.equal(log["user_id"], shopper))["item_id"].to_pylist()[-4:]
        picks = model.recommend([shopper], k=4)["item_id"].to_pylist()
        print(f"{shopper} last bought {', '.join(past)}\n  recommended: {', '.join(picks)}")
    print(f"\nNext: distgrow recommend {shlex.quote(str(out))} --all --out recommendations.csv")
