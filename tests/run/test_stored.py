"""Runs as a release wrote them, with the lists that it gave. Never write these folders again."""

from pathlib import Path

import pyarrow.csv
import pytest

import distgrow

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["format-1-consistent", "format-1-ratio"])
def test_a_stored_run_gives_the_lists_that_it_gave(name):
    found, then = distgrow.load(STORED / name).recommend(k=3), pyarrow.csv.read_csv(STORED / f"{name}.csv")
    assert found["item_id"].to_pylist() == then["item_id"].to_pylist()
    assert found["score"].to_pylist() == pytest.approx(then["score"].to_pylist(), abs=1e-3)
