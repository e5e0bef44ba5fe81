"""Search results with clicks, ten to a list, in the search engine's order."""

from pathlib import Path

from pyarrow import csv

from distgrow.rerank.lists import Lists


def load(data: Path) -> tuple[Lists, Lists]:
    tables = (csv.read_csv(data / "lists" / f"sogou-{part}.csv") for part in ("train", "test"))
    training, test = (Lists.of(t.rename_columns({"list_id": "list", "clicked": "feedback"})) for t in tables)
    return training, test
