"""Given made-up results, each suite's report must change nothing in the docs but their numbers."""

import re
import shutil

import numpy as np
import pytest

from benchmarks import jobs, report
from benchmarks.accuracy import jobs as accuracy_jobs
from benchmarks.accuracy import report as accuracy_report
from benchmarks.daily import report as daily_report
from benchmarks.daily.load import LOADS
from benchmarks.rerank import report as rerank_report
from benchmarks.scale import report as scale_report
from benchmarks.scale.measures import RUNS
from benchmarks.suite import save_result
from tests.docs.examples import ROOT

SCORE = {"ndcg@10": 0.1}
TEST_REPORT = SCORE | {
    "hr@10": 0.2,
    "users": 100,
    "ci95": {"ndcg@10": [0.05, 0.15]},
    "network": SCORE,
    "baselines": dict.fromkeys(("popularity", "transitions", "recent popularity"), SCORE),
}


def ones(names):
    return dict.fromkeys(names.split(), 1)


def main_results():
    run = ones("workers seconds peak_pss_gib targets_per_second evaluate_seconds recommend_users_per_second")
    stages = (
        "imports and reading|partition|starting workers|training|validation|checkpoints|transition memory"
    )
    run |= {
        "curve": [ones("seconds valid_ndcg")],
        "stages": dict.fromkeys(stages.split("|"), 1),
        "test": TEST_REPORT,
        "test_ndcg": 0.1,
    }
    names = [*report.WHOLE_RUNS, "brunch/replay", "brunch/baseline-wide", "brunch/rectools-128"]
    names += [f"{task}/{name}" for task, peers in jobs.CONTESTS.items() for name in ("distgrow", *peers)]
    results = dict.fromkeys(names, run)
    for name in [*jobs.MODELS_AT_HALF_A_MILLION, *(f"consistent-{items}" for items in jobs.CATALOG_SIZES)]:
        results[f"catalogs/{name}"] = ones("rank partition_seconds targets_per_second users_per_second")
    machine = ones("matmul_flops fp32_matmul_flops bare_start_seconds help_seconds pyarrow_seconds")
    machine["cpu"] = "2 cores of AMD EPYC"
    machine["versions"] = {"torch": "1+cpu"} | ones("ray deepspeed numba")
    serving = ones("python_users_per_second command_users_per_second network_users_per_second")
    gpu_run = ones("steps seconds ndcg users_per_second")
    return results | {
        "machine": machine,
        "brunch/best-peer": {"peer": "replay"},
        "brunch/flops": ones("per_target"),
        "brunch/scaling": ones("one two independent"),
        "brunch/serving": serving | ones("single_seconds dense_pass_seconds"),
        "catalogs/dense": ones("targets_per_second users_per_second"),
        "gpu": {
            "device": "NVIDIA H100 80GB HBM3",
            "kernels": ones("bytes_per_second score_seconds descend_seconds floor_seconds share"),
            "targets_per_second": ones("triton torch dense"),
            "race": {"distgrow": gpu_run, "baseline": [gpu_run] * 3},
        },
    }


def accuracy_results():
    rankings = dict.fromkeys(accuracy_jobs.RANKINGS, 1)
    for ranking in accuracy_jobs.RANKINGS:
        rankings |= {f"{ranking}, {change}": 1 for change in accuracy_jobs.RANKING_CHANGES}
    run = {"device": "cpu", "test": TEST_REPORT, "rankings": rankings}
    peer = {"curve": [ones("targets valid_ndcg")], "test_ndcg": 1}
    peers = {f"peers/{name}": peer for name in accuracy_jobs.PEERS}
    return dict.fromkeys(accuracy_jobs.training_jobs(), run) | peers


def daily_results():
    serving = dict.fromkeys(LOADS, ones("connections users requests_per_second") | {"200": [1, 1]})
    serving["overload"] = serving["overload"] | {"503": [1, 1]}
    return dict.fromkeys(("before", "retrained", "continued"), ones("seconds test network plan peak")) | {
        "reading": ones("ours dataset whole"),
        "serving": serving | ones("batch_users_per_second"),
        "described": ones("among likeness chance open with without"),
    }


def scale_results():
    command = ones("seconds peak_bytes")
    results = {"prepare": {"logs": [command | ones("events users items")] * 3}}
    for size in RUNS:
        commands = ("train", "evaluate", "recommend") if size.workers == 1 else ("train",)
        results[size.name] = dict.fromkeys(commands, command) | {
            "items": size.items,
            "counts": {"items": size.items, "events": size.events, "users": 1000},
            "workers": [ones("peak_bytes sent_bytes targets rows cpu_seconds")] * size.workers,
            "format": "fp32" if size.items < 10**6 else "bf16",
            "seconds_per_target": 1,
        }
    return results


def rerank_results():
    rng = np.random.default_rng(0)

    def run(searches):
        tuned = ones("model.dim model.layers model.heads model.dropout train.lr train.table_lr")
        return {search: rng.random(4).tolist() for search in searches.split()} | {
            "lists": [1, 1, 1],
            "groups": [0, 1, 2, 3],
            "changes": tuned | {"rerank.use_rank": True},
            "validation": ones("order_matters"),
            "believed": ones("own exhaustive"),
            "seconds": ones("own exhaustive"),
        }

    results = {"long/dcdr/0": run("start quality sort own random")}
    for log in ("movielens", "sogou"):
        results[f"{log}/start/0"] = run("own rate")
    for seed in rerank_report.SEEDS:
        for log in ("movielens", "sogou"):
            for method in ("pointwise", "prm", "dcdr", "token", "untaught"):
                results[f"{log}/{method}/{seed}"] = run("own random sort")
        for job in ("generated/dcdr", "generated/prm", "generated/untaught", "chosen/dcdr"):
            results[f"{job}/{seed}"] = run("start quality sort own random exhaustive best")
    return results


def without_results(page):
    """The page's lines without their numbers, and without the words that follow from a result."""
    return re.sub(r"[+-]?\d([\d,.]*\d)?|\b(sooner|later|CPU|GPU)\b", "#", page.read_text()).splitlines()


@pytest.mark.parametrize(
    ("write", "results"),
    [
        pytest.param(report.write, main_results, id="main"),
        pytest.param(accuracy_report.write, accuracy_results, id="accuracy"),
        pytest.param(daily_report.write, daily_results, id="daily"),
        pytest.param(scale_report.write, scale_results, id="scale"),
        pytest.param(rerank_report.write, rerank_results, id="rerank"),
    ],
)
def test_a_report_changes_only_numbers(write, results, tmp_path):
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    for name, result in results().items():
        save_result(name, tmp_path / "results", result)
    write(tmp_path / "results", docs)
    changed = [
        page for page in docs.glob("*.md") if page.read_text() != (ROOT / "docs" / page.name).read_text()
    ]
    assert changed
    for page in changed:
        assert without_results(page) == without_results(ROOT / "docs" / page.name)
