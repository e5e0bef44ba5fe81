"""The commands and snippets of the docs, and where each can run."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "jobs" / "README.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NOT_RUN = ("", "text", "json", "mermaid")  # formulas, output and pictures
# The first pattern that fits a shell line says which test runs it.
PLACES = {
    "never": r"pip (uninstall -y faiss-cpu|install faiss-gpu)$",  # it would break the tests' environment
    "cluster": r"ray job submit |serve run |export RAY_ADDRESS|distgrow .*--address",
    "benchmark": r"(\w+=\w+ )?python -m benchmarks",
    "setup": r"pip install|pytest|distgrow demo",
    "local": r"(\w+=\S+ )*distgrow |curl |kill |cd ",
}
BRIEF_STEPS = 20


class Example(NamedTuple):
    """A whole snippet, or one shell line without its comment."""

    language: str
    text: str

    @property
    def place(self):
        if self.language in ("python", "yaml"):
            return "local"
        assert self.language == "sh", self
        for place, pattern in PLACES.items():
            if re.match(pattern, self.text):
                return place
        raise AssertionError(f"No test runs this line: {self.text}")

    @property
    def file_name(self):
        """The name in a first line such as `# space.yaml`. Such a snippet is saved, and not run."""
        comment = re.match(r"# (\S+\.(?:py|yaml))\n", self.text)
        return comment[1] if comment else None


def examples(page):
    found = []
    for language, code in BLOCK.findall(page.read_text()):
        if language == "sh":
            found += [Example(language, re.sub(r"\s+# .*", "", line)) for line in code.splitlines()]
        elif language not in NOT_RUN:
            found.append(Example(language, code))
    return found


def lines(place):
    return [example.text for page in PAGES for example in examples(page) if example.place == place]


def shortened(line):
    """The line with less training, and fewer trials and workers. All else stays as the page has it."""
    line = re.sub(r"(--workers |replicas=)[\d ]*\d", r"\g<1>2", line)
    if re.search(r"distgrow (rerank )?tune ", line):
        line += " --trials=2"
    if re.search(r"distgrow (rerank )?(train|tune) ", line):
        line += f" --set=train.max_steps={BRIEF_STEPS}"
    if "distgrow tune " in line:
        line += " --set=model.memory=false"
    if re.search(r"--config \S*jobs/|distgrow tune ", line):
        line += " --set=train.kernels=torch"  # these try other widths, and Numba would compile for each
    if re.search(r"--config \S*jobs/", line):
        line += " --set=train.batch=1024"
    return line
