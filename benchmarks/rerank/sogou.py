"""Search results with clicks, ten to a list, in the search engine's order."""

from pathlib import Path

from pyarrow import csv

from distgrow.rerank.lists import Lists


def _read(path: Path) -> Lists:
    return Lists.of(csv.read_csv(path).rename_columns({"list_id": "list", "clicked": "feedback"}))


def load(data: Path) -> tuple[Lists, Lists]:
    """The lists to train on, and those to test."""
    return _read(data / "lists" / "sogou-train.csv"), _read(data / "lists" / "sogou-test.csv")
