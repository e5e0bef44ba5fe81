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
STARTS_PROCESSES = re.compile(r"distgrow[ .](rerank )?(tune|serve)|train.*workers[ =][2-9]")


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
    """The output of a service's clients. They and the service run in a network namespace of their own."""
    script = [
        'curl() { command curl --silent --show-error --fail "$@"; }',
        "trap 'kill $! 2>/dev/null' ERR",
        f"{server.rstrip(' &')} &",
        READY,
        *clients,
    ]
    if "kill $!" not in clients:
        script.append("kill $!")
    return subprocess.check_output(
        [*isolated, "bash", "-ec", "\n".join(script)], env=ENVIRONMENT, timeout=200
    )


def run_python(code, names):
    """As a script in the working folder, which can import the files beside it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        exec(code, names)


def run_command(line, command):
    """In this process, which saves the imports, with the variables that the line sets.

    It gets one worker: a custom encoder and ZeRO each have a test on two.
    """
    words = shlex.split(shortened(line).replace("--workers 2", "--workers 1"))
    program = words.index("distgrow")
    with pytest.MonkeyPatch.context() as patch:
        for assignment in words[:program]:
            name, value = assignment.split("=", 1)
            if name == "PYTHONPATH":
                patch.syspath_prepend(Path(value).absolute())
                patch.setenv(name, str(Path(value).absolute()), prepend=os.pathsep)
            else:
                patch.setenv(name, value)
        status, _, error = command(*words[program + 1 :])
    assert status == 0, (line, error)


def local(page):
    return [example for example in examples(page) if example.place == "local"]


def case(page):
    is_slow = any(STARTS_PROCESSES.search(text) for _, text in local(page))
    return pytest.param(page, id=page.stem, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("page", [case(page) for page in PAGES if local(page)])
def test_a_pages_examples_run(page, folder, command, monkeypatch, request):
    if page.stem in ("serving", "rerank"):
        shutil.copytree(request.getfixturevalue("trained"), "run")
    waiting = local(page)
    names = {"distgrow": distgrow}
    while waiting:
        example = waiting.pop(0)
        if example.file_name:
            Path(example.file_name).write_text(example.text)
        elif example.language == "python":
            run_python(example.text, names)
        elif example.language == "yaml":
            pytest.fail(f"A YAML example needs its file's name in its first line: {example.text}")
        elif example.text.startswith("cd "):
            monkeypatch.chdir(example.text.split()[1])
        elif "distgrow serve" in example.text:
            clients = []
            while waiting and waiting[0].text.startswith(("curl", "kill")):
                clients.append(waiting.pop(0).text)
            answers = served(request.getfixturevalue("isolated"), example.text, clients)
            assert answers.count(b'"items":[') == sum("/recommend" in client for client in clients)
        else:
            run_command(example.text, command)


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
def test_a_setup_line_runs(line):
    """Cut short: the demo has a test of its own, and `.ci/run` installs the project and tests it for real."""
    if line.startswith("pip") and not os.environ.get("CI"):
        pytest.skip("asks the package index")
    brief = {"distgrow": "--help", "pytest": "--collect-only -q tests/fading", "pip": "--dry-run --no-deps"}
    program = line.split()[0]
    subprocess.run(f"{line} {brief[program]}", shell=True, cwd=ROOT, env=ENVIRONMENT, check=True)


def test_every_example_has_a_test_but_the_swap_of_faiss():
    assert len(lines("never")) == 2 and len(lines("local")) > 30


def test_the_source_files_that_the_pages_name_exist():
    """A page may leave out the first folders of a path, such as `distgrow/`."""
    folders = ("distgrow", "benchmarks", "tests", "cluster")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    for page in PAGES:
        for name in set(re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())):
            assert any(path.match(name) for path in sources), (page, name)


def test_links_between_pages_lead_somewhere():
    for page in {*PAGES, *ROOT.glob("*.md"), *ROOT.glob("cluster/*.md")}:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, anchor)
