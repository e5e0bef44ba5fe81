"""The files that docs/extending.md tells its reader to save."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"


def source_of(file_name):
    pattern = rf"^```python\n(# {re.escape(file_name)}\n.*?)^```"
    return re.search(pattern, PAGE.read_text(), re.DOTALL | re.MULTILINE)[1]


def class_from(file_name, class_name):
    names = {}
    exec(source_of(file_name), names)
    return names[class_name]
