"""Turn the results into the tables of docs/benchmarks.md, each between its two marks, and into plots."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import plots
from benchmarks.targets import Results, best, goals, sooner, useful_flops

CONTESTS = {"brunch": ("baseline",)} | dict.fromkeys(("beauty", "ml-1m", "toys"), ("rectools", "baseline"))
CATALOGS = (10_000, 100_000, 1_000_000, 10_000_000)
_CHAIN = {"model.head": "ratio", "fading.kind": "hybrid", "fading.ranking": "chain"}  # the dense version's
_RANK_1 = {"fading.rank": 1, "train.batch": 1000}
AT_HALF_A_MILLION: dict[str, dict[str, Any]] = {
    "consistent, rank r": {},
    "consistent, rank 1": _RANK_1,
    "ratio, rank r": _CHAIN,
    "ratio, rank 1": _CHAIN | _RANK_1,
}
NAMES = {"distgrow": "distgrow", "rectools": "RecTools", "replay": "RePlay", "baseline": "sampled softmax"}


def _table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def targets(results: Results) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{_table(['Measure', 'Result', 'Goal', ''], (goal.row() for goal in goals(results)))}\n\n"
        f"Machine: {machine['cpu']}, no GPU; {versions}.\n"
        f"It multiplies matrices at {machine['matmul_flops'] / 1e9:.0f} GFLOP/s in bf16 and "
        f"{machine['fp32_matmul_flops'] / 1e9:.0f} in fp32; a Brunch step does "
        f"{useful_flops(results) / 1e9:.0f} useful GFLOP/s.\n"
        f"A bare two-worker Ray Train and DeepSpeed start-up takes {machine['bare_start_seconds']:.1f} s."
    )


def _contestants(results: Results, task: str) -> dict[str, Results]:
    return {label: results[f"{task}/{name}"] for name, label in NAMES.items() if f"{task}/{name}" in results}


def _when(ratio: float) -> str:
    if not ratio:
        return "never"
    return f"{ratio:.1f}x sooner" if ratio >= 1 else f"{1 / ratio:.1f}x later"


def contests(results: Results) -> str:
    rows = []
    for task in CONTESTS:
        ours = results[f"{task}/distgrow"]
        for label, result in _contestants(results, task).items():
            peak, ratio = best(result), sooner(ours, result)
            test = ours["test"]["ndcg@10"] if result is ours else result["test_ndcg"]
            verdict = "" if result is ours else _when(ratio)
            figures = f"{peak['valid_ndcg']:.4f}", f"{test:.4f}", f"{peak['seconds']:,.0f} s"
            rows.append((task, label, *figures, f"{result['targets_per_second']:,.0f}", verdict))
        for name, simple in ours["test"]["baselines"].items():
            rows.append((task, name, "", f"{simple['ndcg@10']:.4f}", "", "", ""))
    header = "Data", "Model", "Best validation", "Test", "Reached at", "Targets/s", "distgrow gets there"
    return _table(header, rows)


def stages(results: Results) -> str:
    shown = {
        "Beauty": results["beauty/distgrow"],
        "Beauty, from Python": results["beauty/distgrow-python"],
        "Beauty, on Ray": results["beauty/two-workers"],
        "Brunch": results["brunch/distgrow"],
        "Brunch, on Ray, one epoch": results["brunch/two-workers"],
    }
    times = [
        run["stages"] | {"`train` in all": run["seconds"], "`evaluate`": run["evaluate_seconds"]}
        for run in shown.values()
    ]
    rows = [["workers", *(run["workers"] for run in shown.values())]]
    rows += [[stage, *(f"{each[stage]:.1f} s" for each in times)] for stage in times[0]]
    rows.append(["users tested", *(f"{run['test']['users']:,}" for run in shown.values())])
    serving, rectools = results["brunch/serving"], results["brunch/rectools-128"]
    return (
        f"{_table(['', *shown], rows)}\n\n"
        f"Recommending ten items on Brunch runs at {serving['python_users_per_second']:,.0f} users/s from "
        f"Python and {serving['command_users_per_second']:,.0f} from the command line, start-up included;\n"
        f"RecTools does {rectools['recommend_users_per_second']:,.0f}. One user takes "
        f"{serving['single_seconds'] * 1e3:.2f} ms, and one dense pass "
        f"{serving['dense_pass_seconds'] * 1e3:.1f} ms."
    )


def catalogs(results: Results) -> str:
    cases = [(items, "consistent, rank r", results[f"catalogs/consistent-{items}"]) for items in CATALOGS]
    cases += [(500_000, name, results[f"catalogs/{name}"]) for name in [*AT_HALF_A_MILLION, "dense"]]
    rows = []
    for items, name, cost in cases:
        partition = f"{cost['partition_seconds']:.1f} s" if "partition_seconds" in cost else ""
        rates = f"{cost['targets_per_second']:,.0f}", f"{cost['users_per_second']:,.0f}"
        rows.append((f"{items:,}", name, f"{cost.get('rank', 1):,}", partition, *rates))
    return _table(["Items", "Model", "r", "Partition", "Targets/s", "Top-10 users/s"], rows)


def write(folder: Path, docs: Path) -> None:
    results = {
        str(p.relative_to(folder).with_suffix("")): json.loads(p.read_text()) for p in folder.rglob("*.json")
    }
    page = docs / "benchmarks.md"
    text = page.read_text()
    for section in (targets, contests, stages, catalogs):
        start, end = f"<!-- {section.__name__} -->\n", "\n<!-- end -->"
        text = re.sub(f"{start}.*?{end}", start + section(results) + end, text, count=1, flags=re.DOTALL)
    page.write_text(text)
    plots.accuracy({task: _contestants(results, task) for task in CONTESTS}, docs / "accuracy.png")
    plots.cost({items: results[f"catalogs/consistent-{items}"] for items in CATALOGS}, docs / "cost.png")
