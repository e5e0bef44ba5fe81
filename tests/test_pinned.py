"""Seeded loss curves and lists, as recorded in `pinned.json`. A change that only moves code keeps them.

After a change that is meant to alter them, `python -m tests.test_pinned` records them anew, on one worker.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import distgrow
from tests import seeded
from tests.launch.commands import events

PINNED = Path(__file__).with_name("pinned.json")
CASES = ["consistent", "ratio", "reranker", "caught-up"]


def observe(case, run):
    model = distgrow.load(run)
    if case == "reranker":
        assert model.used  # or the lists would keep their order, whatever the weights
        items = model.apply(seeded.WORLD.log(25, 4, 4, 1))["item"]
    else:
        items = model.recommend(list(range(20)), k=5)["item_id"]
    return {"loss": [event["loss"] for event in events(run, "progress")], "items": items.to_pylist()}


def check_recorded(case, run):
    found = observe(case, run)
    pinned = json.loads(PINNED.read_text())[f"{case} on 1"]
    assert found["loss"] == pytest.approx(pinned["loss"], rel=1e-3)
    # Another processor's rounding may swap two items that all but tie.
    assert np.mean(np.equal(found["items"], pinned["items"])) >= 0.96


@pytest.mark.parametrize("case", CASES)
def test_the_loss_curve_and_the_lists_are_the_recorded_ones(case, tmp_path):
    seeded.train(case, tmp_path / "run")
    check_recorded(case, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_two_workers_give_the_loss_curve_and_the_lists_that_were_recorded_on_one(case, on_two_workers):
    check_recorded(case, on_two_workers / case)


if __name__ == "__main__":
    lines = []
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            seeded.train(case, Path(folder, "run"))
            lines.append(f'  "{case} on 1": {json.dumps(observe(case, Path(folder, "run")))}')
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
