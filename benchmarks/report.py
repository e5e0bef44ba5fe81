"""Turn the results into the tables of docs/benchmarks.md, each between its two marks, and into plots."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import plots
from benchmarks.pages import Results, read_results, rewrite, table
from benchmarks.targets import Goal, best, goals, sooner, useful_flops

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
NAMES = {
    "distgrow": "distgrow",
    "rectools": "RecTools",
    "replay": "RePlay",
    "baseline": "sampled softmax",
    "baseline-wide": "sampled softmax, width 128",
}


def targets(results: Results) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{table(['Measure', 'Result', 'Goal', ''], (goal.row() for goal in goals(results)))}\n\n"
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
            test = ours["test"]["network"]["ndcg@10"] if result is ours else result["test_ndcg"]
            verdict = "" if result is ours else _when(ratio)
            figures = f"{peak['valid_ndcg']:.4f}", f"{test:.4f}", f"{peak['seconds']:,.0f} s"
            rows.append((task, label, *figures, f"{result['targets_per_second']:,.0f}", verdict))
        for name, simple in ({"distgrow with its memory": ours["test"]} | ours["test"]["baselines"]).items():
            rows.append((task, name, "", f"{simple['ndcg@10']:.4f}", "", "", ""))
    header = "Data", "Model", "Best validation", "Test", "Reached at", "Targets/s", "distgrow gets there"
    return table(header, rows)


def stages(results: Results) -> str:
    shown = {
        "Beauty": results["beauty/distgrow"],
        "Beauty, from Python": results["beauty/distgrow-python"],
        "Beauty, as a Ray job": results["beauty/distgrow-job"],
        "Beauty, on Ray": results["beauty/two-workers"],
        "Brunch": results["brunch/distgrow"],
        "Brunch, on Ray, RecTools' size": results["brunch/two-workers"],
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
        f"{table(['', *shown], rows)}\n\n"
        f"Recommending ten items on Brunch runs at {serving['python_users_per_second']:,.0f} users/s from "
        f"Python and {serving['command_users_per_second']:,.0f} from the command line, start-up included.\n"
        f"The network alone does {serving['network_users_per_second']:,.0f}, and "
        f"RecTools {rectools['recommend_users_per_second']:,.0f}. One user takes "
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
    return table(["Items", "Model", "r", "Partition", "Targets/s", "Top-10 users/s"], rows)


def gpu(results: Results) -> str:
    figures = results["gpu"]
    kernels, rates, ours = figures["kernels"], figures["targets_per_second"], figures["race"]["distgrow"]
    runs = figures["race"]["baseline"]
    # Beyond the longest run this stays at that run's time, so it never overstates.
    equal = np.interp(ours["ndcg"], *([run[key] for run in runs] for key in ("ndcg", "seconds")), left=0)
    found = (
        Goal("Triton's kernels on a Brunch batch, over the roofline", kernels["share"], "{:.0%}", 0.5),
        Goal(
            "Training at a million items, over full-catalog scoring",
            rates["triton"] / rates["dense"],
            "{:.0f}x",
            10,
        ),
        Goal("Brunch: sooner than the sampled softmax, interpolated", equal / ours["seconds"], "{:.1f}x", 2),
    )
    rows = [("distgrow", ours), *(("sampled softmax", run) for run in runs)]
    race = (
        (name, f"{run['steps']:,}", f"{run['seconds']:.2f} s", f"{run['ndcg']:.4f}") for name, run in rows
    )
    return (
        f"{table(['Measure', 'Result', 'Goal', ''], (goal.row() for goal in found))}\n\n"
        f"{table(['Whole run on Brunch', 'Steps', 'Training', 'Validation NDCG@10'], race)}\n\n"
        f"Card: {figures['device']}, which copies {kernels['bytes_per_second'] / 1e12:.1f} TB/s.\n"
        f"Scoring takes {kernels['score_seconds'] * 1e6:.0f} µs and gradient with update "
        f"{kernels['descend_seconds'] * 1e6:.0f} µs, against a floor of "
        f"{kernels['floor_seconds'] * 1e6:.0f} µs.\nAt a million items Triton trains "
        f"{rates['triton']:,.0f} targets/s, the torch kernels {rates['torch']:,.0f} and full-catalog scoring "
        f"{rates['dense']:,.0f}.\nThe network ranks {ours['users_per_second']:,.0f} Brunch users/s."
    )


def write(folder: Path, docs: Path) -> None:
    results, page = read_results(folder), docs / "benchmarks.md"
    rewrite(page, results, targets, contests, stages, catalogs, *([gpu] if "gpu" in results else []))
    plots.accuracy({task: _contestants(results, task) for task in CONTESTS}, docs / "accuracy.png")
    plots.cost({items: results[f"catalogs/consistent-{items}"] for items in CATALOGS}, docs / "cost.png")
