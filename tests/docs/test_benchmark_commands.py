"""The docs' commands for benchmarks, each cut down to one short job on generated data."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from benchmarks import timing
from benchmarks.daily import cold_items
from benchmarks.forward.tasks import TASKS
from benchmarks.scale import measures as scale_measures
from distgrow.data.synthetic import shop_log
from tests.docs.examples import lines, shortened
from tests.docs.test_pages import ENVIRONMENT
from tests.rerank.test_commands import logged

pytestmark = pytest.mark.slow

BRIEF = {
    "benchmarks": "--only beauty/distgrow",
    "benchmarks.accuracy": "--only leave-one-out/toys-0",
    "benchmarks.daily": "--only described",
    "benchmarks.forward": "--tasks toys --models trending",
    "benchmarks.gpu": "",
    "benchmarks.rerank": "--only sogou/start/0",
    "benchmarks.scale": "--only compiling",
    "benchmarks.scaling": "--workers 1 --items 3000 --batch 500 --steps 2",
    "benchmarks.sweeps": "--only default",
}
# These set up their process or start others from it. The rest run in the tests' own, which saves the imports.
OWN_PROCESS = ("benchmarks.accuracy", "benchmarks.gpu", "benchmarks.scaling")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "DATA/sequences",
        "DATA/lists",
        "DATA/raw",
        "DATA/timed/amazon-toys",
        "benchmark-work/results",
    ):
        Path(name).mkdir(parents=True)
    log = shop_log(40, 50, 6).to_pandas()
    for name in ("beauty", "toys"):
        log.to_parquet(f"DATA/sequences/{name}.parquet")
    to_the_cut = pd.Timestamp(TASKS["toys"].cut).timestamp() - log.timestamp.median()
    log.assign(timestamp=log.timestamp + int(to_the_cut)).to_parquet(f"DATA/{TASKS['toys'].events}")
    for part in ("train", "test"):
        logged(50, 0).to_csv(f"DATA/lists/sogou-{part}.csv", index=False)
    retail = {
        "CustomerID": log.user_id,
        "StockCode": log.item_id,
        "InvoiceDate": pd.to_datetime(log.timestamp, unit="s"),
        "Description": log.item_id.map(lambda item: f"{'abcde'[item % 5]} {'xyz'[item % 3]}"),
        "Quantity": 1,
        "InvoiceNo": "1",
    }
    pd.DataFrame(retail).to_csv("DATA/raw/online-retail-iso.csv", index=False)


@pytest.fixture
def less_work(monkeypatch):
    """Shorten the commands that a benchmark starts, and the training that it does itself."""
    start_python = timing.python

    def start_shortened(*arguments, **environment):
        line = shortened(shlex.join(map(str, arguments)))
        return start_python(*shlex.split(line), **environment)

    monkeypatch.setattr(timing, "python", start_shortened)
    monkeypatch.setattr(cold_items, "SEEDS", [0])
    monkeypatch.setitem(scale_measures.SETTINGS, "train.kernels", "torch")
    monkeypatch.setitem(scale_measures.SETTINGS, "train.batch", 512)
    monkeypatch.setitem(scale_measures.SETTINGS, "model.memory", False)


@pytest.mark.parametrize("line", sorted(set(lines("benchmark"))))
def test_a_benchmark_runs_and_leaves_its_result(line, data, less_work, monkeypatch, request):
    module, arguments = re.search(r"python -m (\S+) (.*)", line).groups()
    if module == "benchmarks.gpu":
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        Path("RUN").symlink_to(request.getfixturevalue("trained"))
    brief = BRIEF[module]
    if module in OWN_PROCESS:
        subprocess.run(f"{line} {brief}", shell=True, env=ENVIRONMENT, check=True)
    else:
        monkeypatch.setattr(sys, "argv", [module, *shlex.split(f"{arguments} {brief}")])
        runpy.run_module(module, run_name="__main__")
    names_its_job = "--only" in brief or "--models" in brief
    job = brief.split()[-1] if names_its_job else module.removeprefix("benchmarks.")
    (result,) = Path().rglob(f"{job}.json")
    assert json.loads(result.read_text()) or job == "compiling"
