"""The docs' commands for benchmarks, each cut down to one short job on generated data."""

import json
import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch

from distgrow.data.synthetic import shop_log
from tests.docs.examples import lines
from tests.docs.test_pages import ENVIRONMENT
from tests.rerank.test_commands import logged

pytestmark = pytest.mark.slow

BRIEF = {
    "benchmarks": "--only beauty/distgrow",
    "benchmarks.accuracy": "--only leave-one-out/toys-0",
    "benchmarks.daily": "--only described",
    "benchmarks.gpu": "",
    "benchmarks.rerank": "--only sogou/start/0",
    "benchmarks.scale": "--only compiling",
    "benchmarks.scaling": "--workers 1 --items 3000 --batch 500 --steps 2",
    "benchmarks.sweeps": "--only default",
}


@pytest.fixture
def data(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DATA/sequences", "DATA/lists", "DATA/raw", "benchmark-work/results"):
        Path(name).mkdir(parents=True)
    Path("RUN").symlink_to(trained)
    log = shop_log(40, 50, 6).to_pandas()
    for name in ("beauty", "toys"):
        log.to_parquet(f"DATA/sequences/{name}.parquet")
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


@pytest.mark.parametrize("line", lines("benchmark"))
def test_a_benchmark_runs_and_leaves_its_result(line, data):
    module = re.search(r"python -m (\S+)", line)[1]
    if module == "benchmarks.gpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    done = subprocess.run(
        f"{line} {BRIEF[module]}", shell=True, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    job = BRIEF[module].removeprefix("--only ") if "--only" in BRIEF[module] else module.split(".")[1]
    (result,) = Path().rglob(f"{job}.json")
    assert json.loads(result.read_text()) or job == "compiling"
