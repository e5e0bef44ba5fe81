"""Each page's examples, in order, as a user types them: in a working folder, with relative paths."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import distgrow
from tests.docs.examples import BLOCK, PAGES, ROOT, examples, lines, shortened
from tests.launch.commands import ONE_THREAD
from tests.rerank.test_commands import logged

ENVIRONMENT = ONE_THREAD | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
READY = "curl --silent --fail --retry 100 --retry-delay 1 --retry-connrefused http://127.0.0.1:8000/health"


@pytest.fixture
def folder(shop, tmp_path, monkeypatch):
    """What the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    log = pd.read_parquet(shop)
    is_late = log.timestamp > log.timestamp.quantile(0.9)
    log[~is_late].to_parquet("events.parquet")
    for name in ("today", "next-week"):
        log[is_late].to_parquet(f"{name}.parquet")
    for seed, name in enumerate(("lists", "test-lists", "new-lists")):
        lists = logged(300, seed)
        lists.assign(item=lists.item.astype(int), user=lists.list_id).to_csv(f"{name}.csv", index=False)
    (paper := Path("DATA/paper-split/beauty")).mkdir(parents=True)
    for part, digits in (("train", range(8)), ("valid", [8]), ("test", [9])):
        log[(log.user_id % 10).isin(digits) & (log.user_id < 300)].to_parquet(paper / f"{part}.parquet")
    for place in (Path(), paper / "PROJECT"):
        shutil.copytree(ROOT / "jobs", place / "jobs")
    yield tmp_path
    logging.getLogger("distgrow").setLevel(logging.NOTSET)


def served(isolated, server, clients):
    """A service and its clients, in a network namespace of their own."""
    curl = 'curl() { command curl --silent --show-error --fail "$@"; }'
    stop = [] if "kill $!" in clients else ["kill $!"]
    script = "\n".join(
        [curl, "trap 'kill $! 2>/dev/null' ERR", f"{server.rstrip(' &')} &", READY, *clients, *stop]
    )
    return subprocess.check_output([*isolated, "bash", "-ec", script], env=ENVIRONMENT, timeout=200)


def local(page):
    return [example for example in examples(page) if example.place == "local"]


@pytest.mark.parametrize("page", [page for page in PAGES if local(page)], ids=lambda page: page.stem)
def test_a_pages_examples_run(page, folder, isolated, trained, command, monkeypatch):
    if page.stem in ("serving", "rerank"):
        shutil.copytree(trained, "run")
    waiting, names = local(page), {"distgrow": distgrow}
    while waiting:
        language, text = waiting.pop(0)
        if language == "python":
            exec(text, names)
        elif language == "yaml":
            Path(re.match(r"# (\S+)", text)[1]).write_text(text)
        elif text.startswith("cd "):
            monkeypatch.chdir(text.split()[1])
        elif text.startswith("distgrow serve"):
            clients = []
            while waiting and waiting[0].text.startswith(("curl", "kill")):
                clients.append(waiting.pop(0).text)
            said = served(isolated, text, clients)
            assert said.count(b'"items":[') == sum("/recommend" in client for client in clients)
        else:
            status, _, error = command(*shlex.split(shortened(text))[1:])
            assert status == 0, (text, error)


@pytest.mark.parametrize(
    "path", [path for path in sorted(ROOT.glob("jobs/*.yaml")) if "--config" in path.read_text()], ids=str
)
def test_the_command_in_a_settings_file_runs(path, folder, command):
    line = re.search(r"distgrow train .*", path.read_text())[0].replace("LOG", "events.parquet")
    status, _, error = command(
        *shortened(line).split()[1:], "--set=train.max_steps=2", "--set=model.memory=false"
    )
    assert status == 0, error


@pytest.mark.parametrize("line", lines("setup"))
def test_a_setup_line_runs(line, tmp_path):
    """In the environment of the tests, which is made to look as `.ci/setup` leaves one."""
    (tmp_path / "bin").symlink_to(Path(sys.executable).parent)
    shutil.copy(ROOT / "pyproject.toml", tmp_path / "installed.toml")
    if line.startswith("pip") and not os.environ.get("CI"):
        pytest.skip("asks the package index")
    # The demo has a test of its own, and `.ci/run` installs the project for real.
    brief = {"demo": "--help", "pytest": "--collect-only -q tests/fading", "pip": "--dry-run --no-deps"}
    (ending,) = (flags for word, flags in brief.items() if word in line.split())
    environment = ENVIRONMENT | {"DISTGROW_VENV": str(tmp_path)}
    subprocess.run(f"{line} {ending}", shell=True, cwd=ROOT, env=environment, check=True)


def test_every_example_has_a_test_but_the_swap_of_faiss():
    assert len(lines("never")) == 2 and len(lines("local")) > 30


def test_links_between_pages_lead_somewhere():
    for page in {*PAGES, *ROOT.glob("*.md"), *ROOT.glob("cluster/*.md")}:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, anchor)
