"""The examples of the pages that are meant to be followed, in a network namespace of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch.commands import ONE_THREAD

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", ["tutorial", "coming-from"])
def test_a_pages_examples_run(isolated, tmp_path, monkeypatch, command, page):
    monkeypatch.chdir(tmp_path)
    examples, names = EXAMPLE.findall((ROOT / "docs" / f"{page}.md").read_text()), {}
    for language, code in examples:
        if language == "python":
            exec(code, names)
        elif "serve" in code:
            environment = ONE_THREAD | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
            said = subprocess.check_output([*isolated, "bash", "-ec", code], env=environment, timeout=120)
            assert b'"popular":false' in said
        else:
            for line in code.splitlines():
                status, _, error = command(*line.split()[1:])
                assert status == 0, error
    assert len(examples) > 2


def test_links_between_pages_lead_somewhere():
    for page in (
        *ROOT.glob("*.md"),
        *(page for folder in ("docs", "jobs", "cluster") for page in ROOT.glob(f"{folder}/*.md")),
    ):
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", EXAMPLE.sub("", page.read_text())):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ], (page, anchor)
