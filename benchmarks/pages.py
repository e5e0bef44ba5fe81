"""Tables in the docs that are written from results, each between a mark with its name and an end mark."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Results = dict[str, Any]


def read_results(folder: Path) -> Results:
    return {
        str(p.relative_to(folder).with_suffix("")): json.loads(p.read_text()) for p in folder.rglob("*.json")
    }


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def rewrite(page: Path, results: Results, *sections: Callable[[Results], str]) -> None:
    text = page.read_text()
    for section in sections:
        start, end = f"<!-- {section.__name__} -->\n", "<!-- end -->"
        text = re.sub(
            f"{start}.*?{end}", start + section(results) + "\n" + end, text, count=1, flags=re.DOTALL
        )
    page.write_text(text)
