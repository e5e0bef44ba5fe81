"""Seeded loss curves and lists, as recorded in `pinned.json`. A change that only moves code keeps them.

After a change that is meant to alter them, `python -m tests.test_pinned` records them anew.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import distgrow
from benchmarks.rerank.generated import World
from distgrow.data.synthetic import shop_log

PINNED = Path(__file__).with_name("pinned.json")
# Neither k-means nor bf16, whose rounding differs between processors.
COMMON = {"train.max_steps": 60, "train.precision": "fp32", "train.device": "cpu"}
RECOMMENDER = COMMON | {"fading.partition": "random", "model.convolution": 2}
CASES = {
    "consistent": RECOMMENDER,
    "ratio": RECOMMENDER | {"model.head": "ratio", "fading.kind": "adaptive", "model.memory": False},
    # Its search turns rounding into other lists after some forty steps.
    "reranker": COMMON | {"model.dim": 16, "train.max_steps": 30},
}


def observe(case, workers, out):
    if case == "reranker":
        world = World(items=30)
        reranker = distgrow.train_reranker(world.log(3000, 4, 4, 0), out, CASES[case], workers=workers)
        assert reranker.used  # or the lists would keep their order, whatever the weights
        items = reranker.apply(world.log(25, 4, 4, 1))["item"]
    else:
        model = distgrow.train(shop_log(users=600, items=200), out, CASES[case], workers=workers)
        items = model.recommend(list(range(20)), k=5)["item_id"]
    events = map(json.loads, (out / "progress.jsonl").read_text().splitlines())
    losses = [event["loss"] for event in events if event["event"] == "progress"]
    return {"loss": losses, "items": items.to_pylist()}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_loss_curve_and_the_lists_are_the_recorded_ones(case, workers, tmp_path):
    found = observe(case, workers, tmp_path / "run")
    pinned = json.loads(PINNED.read_text())[f"{case} on {workers}"]
    assert found["loss"] == pytest.approx(pinned["loss"], rel=1e-3)
    # Another processor's rounding may swap two items that all but tie.
    assert np.mean(np.equal(found["items"], pinned["items"])) >= 0.96


if __name__ == "__main__":
    lines = []
    for case in CASES:
        for workers in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                found = observe(case, workers, Path(folder, "run"))
            lines.append(f'  "{case} on {workers}": {json.dumps(found)}')
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
