"""Turn the main suite's results into the tables and plots of docs/benchmarks.md."""

from pathlib import Path

from benchmarks import plots
from benchmarks.comparisons import best, sooner, sooner_on_gpu, useful_flops
from benchmarks.jobs import CATALOG_SIZES, CONTESTS, HALF_A_MILLION
from benchmarks.pages import DATA_NAMES, Results, read_results, rewrite, table
from benchmarks.targets import goal_table, goals

# The labels, by the jobs' names.
CONTESTANTS = {
    "distgrow": "distgrow",
    "rectools": "RecTools",
    "replay": "RePlay",
    "baseline": "sampled softmax",
    "baseline-wide": "sampled softmax, width 128",
}
CATALOG_MODELS = {
    "consistent, rank r": "distgrow",
    "consistent, rank 1": "distgrow, one cluster",
    "ratio, rank r": "PreferGrow",
    "ratio, rank 1": "PreferGrow, one cluster",
    "dense": "PreferGrow, dense stand-in",
}
WHOLE_RUNS = {
    "beauty/distgrow": "Beauty",
    "beauty/distgrow-python": "Beauty, from Python",
    "beauty/distgrow-job": "Beauty, as a Ray job",
    "beauty/two-workers": "Beauty, on Ray",
    "brunch/distgrow": "Brunch",
    "brunch/two-workers": "Brunch, on Ray, small model",
}
NETWORK = "distgrow's network"


def machine(results: Results) -> str:
    facts = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items())
    return (
        f"The machine has {facts['cpu']} and no GPU, with {versions}.\n"
        f"It multiplies matrices at {facts['matmul_flops'] / 1e9:.0f} GFLOP/s in bf16 and "
        f"{facts['fp32_matmul_flops'] / 1e9:.0f} in fp32.\n"
        "Starting two Ray Train workers with DeepSpeed, for one step of an empty model, takes "
        f"{facts['bare_start_seconds']:.1f} s."
    )


def _contestants(results: Results, task: str) -> dict[str, Results]:
    """The results of those that ran on a task, by their labels."""
    ran = [name for name in CONTESTANTS if f"{task}/{name}" in results]
    return {CONTESTANTS[name]: results[f"{task}/{name}"] for name in ran}


def _when(ratio: float) -> str:
    if ratio == 0:
        return "never"
    return f"{ratio:.1f}x sooner" if ratio >= 1 else f"{1 / ratio:.1f}x later"


def _training_cells(result: Results, test_ndcg: float) -> list[str]:
    peak = best(result)
    return [
        f"{peak['valid_ndcg']:.4f}",
        f"{test_ndcg:.4f}",
        f"{peak['seconds']:,.0f} s",
        f"{result['targets_per_second']:,.0f}",
    ]


def contests(results: Results) -> str:
    rows = []
    for task in CONTESTS:
        data = DATA_NAMES[task]
        rivals = _contestants(results, task)
        ours = rivals.pop("distgrow")
        test = ours["test"]
        rows.append([data, NETWORK, *_training_cells(ours, test["network"]["ndcg@10"]), ""])
        for label, rival in rivals.items():
            rows.append(
                [data, label, *_training_cells(rival, rival["test_ndcg"]), _when(sooner(ours, rival))]
            )
        tested_only = {
            "distgrow, whole": test,
            "popularity": test["baselines"]["popularity"],
            "transition counts": test["baselines"]["transitions"],
        }
        for label, report in tested_only.items():
            rows.append([data, label, "", f"{report['ndcg@10']:.4f}", "", "", ""])
    header = ["Data", "Model", "Best validation", "Test", "Reached at", "Targets/s", "The network gets there"]
    return table(header, rows)


def stages(results: Results) -> str:
    runs = [results[name] for name in WHOLE_RUNS]
    rows = [["workers", *(run["workers"] for run in runs)]]
    for stage in runs[0]["stages"]:
        rows.append([stage, *(f"{run['stages'][stage]:.1f} s" for run in runs)])
    rows.append(["`train` in all", *(f"{run['seconds']:.1f} s" for run in runs)])
    rows.append(["`evaluate`", *(f"{run['evaluate_seconds']:.1f} s" for run in runs)])
    rows.append(["users tested", *(f"{run['test']['users']:,}" for run in runs)])
    return table(["", *WHOLE_RUNS.values()], rows)


def arithmetic(results: Results) -> str:
    flops = useful_flops(results)
    share = flops / results["machine"]["matmul_flops"]
    return (
        f"Training on Brunch does {flops / 1e9:.0f} useful GFLOP/s, "
        f"which is {share:.0%} of the machine's bf16 rate."
    )


def two_workers(results: Results) -> str:
    beauty = results["beauty/two-workers"]
    brunch = results["brunch/two-workers"]
    rates = results["brunch/scaling"]
    over_rectools = brunch["targets_per_second"] / results["brunch/rectools-128"]["targets_per_second"]
    over_one = rates["two"] / rates["one"]
    over_separate = rates["two"] / rates["independent"]
    rows = [
        ("Beauty: the network's test NDCG@10", f"{beauty['test']['network']['ndcg@10']:.4f}"),
        ("Brunch, small model: the network's test NDCG@10", f"{brunch['test']['network']['ndcg@10']:.4f}"),
        (
            "Brunch, small model: targets/s, against RecTools' SASRec with 128 negatives",
            f"{over_rectools:.0f}x",
        ),
        ("Brunch, small model: peak memory of all processes (PSS)", f"{brunch['peak_pss_gib']:.1f} GiB"),
        ("Brunch: targets/s on a core each, against one worker on one core", f"{over_one:.2f}x"),
        (
            "Brunch: targets/s on a core each, against two separate one-core runs together",
            f"{over_separate:.0%}",
        ),
    ]
    return table(["Two workers", "Result"], rows)


def recommending(results: Results) -> str:
    ours = results["brunch/serving"]
    rates = {
        "distgrow, from Python": ours["python_users_per_second"],
        "distgrow, from the command line, start-up included": ours["command_users_per_second"],
        f"{NETWORK} alone": ours["network_users_per_second"],
        "RecTools": results["brunch/rectools-128"]["recommend_users_per_second"],
    }
    rows = [(label, f"{rate:,.0f}") for label, rate in rates.items()]
    return (
        f"{table(['For many users', 'Users/s'], rows)}\n\n"
        f"One user's list takes {ours['single_seconds'] * 1e3:.2f} ms. Scoring every item for one user, "
        f"by a single matrix product, takes {ours['dense_pass_seconds'] * 1e3:.1f} ms."
    )


def _catalog_row(items: int, label: str, cost: Results) -> list[str]:
    has_partition = "partition_seconds" in cost
    return [
        f"{items:,}",
        label,
        f"{cost.get('rank', 1):,}",
        f"{cost['partition_seconds']:.1f} s" if has_partition else "",
        f"{cost['targets_per_second']:,.0f}",
        f"{cost['users_per_second']:,.0f}",
    ]


def _costs_by_size(results: Results) -> dict[int, Results]:
    return {items: results[f"catalogs/consistent-{items}"] for items in CATALOG_SIZES}


def catalogs(results: Results) -> str:
    rows = [_catalog_row(items, "distgrow", cost) for items, cost in _costs_by_size(results).items()]
    for name, label in CATALOG_MODELS.items():
        rows.append(_catalog_row(HALF_A_MILLION, label, results[f"catalogs/{name}"]))
    return table(["Items", "Model", "Clusters", "Partition", "Targets/s", "Top-10 users/s"], rows)


def _race_row(label: str, run: Results) -> list[str]:
    return [label, f"{run['steps']:,}", f"{run['seconds']:.2f} s", f"{run['ndcg']:.4f}"]


def gpu(results: Results) -> str:
    figures = results["gpu"]
    kernels = figures["kernels"]
    race = figures["race"]
    labels = {
        "triton": "Triton's kernels",
        "torch": "torch's kernels",
        "dense": "a softmax over the whole catalog",
    }
    rates = [(label, f"{figures['targets_per_second'][name]:,.0f}") for name, label in labels.items()]
    runs = [_race_row(NETWORK, race["distgrow"])]
    runs += [_race_row("sampled softmax", run) for run in race["baseline"]]
    paragraphs = [
        f"The card is an {figures['device']}, which copies {kernels['bytes_per_second'] / 1e12:.1f} TB/s. "
        f"The network ranks {race['distgrow']['users_per_second']:,.0f} Brunch users/s on it.",
        table(["Training at a million items", "Targets/s"], rates),
        f"On a batch of Brunch, Triton's kernels take {kernels['score_seconds'] * 1e6:.0f} µs to score, and "
        f"{kernels['descend_seconds'] * 1e6:.0f} µs for the gradient and the update.\n"
        f"The roofline for both is {kernels['floor_seconds'] * 1e6:.0f} µs, "
        f"so they reach {kernels['share']:.0%} of it.",
        table(["Model", "Steps", "Training", "Validation NDCG@10"], runs),
        f"The sampled softmax needs {sooner_on_gpu(race):.1f}x the network's time to reach its score, "
        "interpolating between those runs.",
    ]
    return "\n\n".join(paragraphs)


def write(folder: Path, docs: Path) -> None:
    results = read_results(folder)
    sections = [machine, contests, stages, arithmetic, two_workers, recommending, catalogs]
    if "gpu" in results:
        sections.append(gpu)
    rewrite(docs / "benchmarks.md", results, *sections)
    curves = {DATA_NAMES[task]: _contestants(results, task) for task in CONTESTS}
    plots.accuracy(curves, docs / "accuracy.png")
    plots.cost(_costs_by_size(results), docs / "cost.png")
    print(goal_table(goals(results)))
