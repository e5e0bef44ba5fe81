"""The tables in the docs that are written from results.

Each stands between `<!-- name -->` and `<!-- end -->`, where `name` is that of the function that writes it.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Results = dict[str, Any]  # parsed JSON: one job's result, or those of a suite by the jobs' names

DATA_NAMES = {"beauty": "Beauty", "toys": "Toys", "sports": "Sports", "ml-1m": "ML-1M", "brunch": "Brunch"}


def read_results(folder: Path) -> Results:
    """Every job's result, by its path in the folder without `.json`."""
    results = {}
    for path in folder.rglob("*.json"):
        name = str(path.relative_to(folder).with_suffix(""))
        results[name] = json.loads(path.read_text())
    return results


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """A table in Markdown."""
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def rewrite(page: Path, results: Results, *sections: Callable[[Results], str]) -> None:
    """Replace the text between each section's marks by what the section makes of the results."""
    text = page.read_text()
    for section in sections:
        mark = f"<!-- {section.__name__} -->\n"
        start = text.index(mark) + len(mark)
        end = text.index("<!-- end -->", start)
        text = text[:start] + section(results) + "\n" + text[end:]
    page.write_text(text)
