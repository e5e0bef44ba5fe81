"""Turn the accuracy suite's results into the tables of docs/accuracy.md and docs/paper.md."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.accuracy import ABLATIONS, AMAZON, CHAIN_STEPS, GUIDANCES, VARIANTS
from benchmarks.pages import Results, read_results, rewrite, table
from benchmarks.targets import Goal

NAMES = {"beauty": "Beauty", "toys": "Toys", "sports": "Sports", "ml-1m": "ML-1M", "brunch": "Brunch"}
PROTOCOLS = {
    "leave-one-out": "leave-one-out",
    "papers-split": "the paper's split",
    "time": "last week held out",
    "accurate": "leave-one-out, `jobs/accurate.yaml`",
}
GOALS = {"leave-one-out": (0.067, 0.072, 0.039), "papers-split": (0.064, 0.082, 0.037)}  # for AMAZON
# HR@10 and NDCG@10 in Table 1 of the paper.
PUBLISHED = {
    "hybrid": {"beauty": (0.0532, 0.0358), "toys": (0.0480, 0.0331), "sports": (0.0267, 0.0162)},
    "adaptive": {"beauty": (0.0508, 0.0347), "toys": (0.0513, 0.0337), "sports": (0.0207, 0.0140)},
}


def _runs(results: Results, protocol: str, data: str) -> list[Results]:
    return [result for name, result in results.items() if name.startswith(f"{protocol}/{data}-")]


def _mean(results: Results, protocol: str, data: str, *keys: str) -> float:
    """Over the seeds, of the test figure that these keys lead to."""
    figures = [run["test"] for run in _runs(results, protocol, data)]
    for key in keys:
        figures = [each[key] for each in figures]
    return statistics.mean(figures)


def _goals(results: Results) -> Iterator[Goal]:
    def ndcg(protocol: str, data: str, *part: str) -> float:
        return _mean(results, protocol, data, *part, "ndcg@10")

    for protocol, goals in GOALS.items():
        for data, goal in zip(AMAZON, goals, strict=True):
            yield Goal(f"{NAMES[data]}, {PROTOCOLS[protocol]}", ndcg(protocol, data), "{:.4f}", goal)
    peer = max(run["test_ndcg"] for run in _runs(results, "peers", "ml-1m"))
    yield Goal(
        "ML-1M, over the better of eSASRec and HSTU", ndcg("leave-one-out", "ml-1m") / peer, "{:.3f}x", 1.05
    )
    yield Goal("Brunch, leave-one-out", ndcg("leave-one-out", "brunch"), "{:.4f}", 0.24)
    yield Goal("The same, network alone", ndcg("leave-one-out", "brunch", "network"), "{:.4f}", 0.21)
    others = [ndcg("time", "brunch", "baselines", name) for name in ("recent popularity", "transitions")]
    best = max(*others, results["peers/brunch-week-esasrec"]["test_ndcg"])
    yield Goal("Brunch's last week, over the best of the others", ndcg("time", "brunch") / best, "{:.2f}x", 1)
    for what, ours, whole in (
        ("Beauty, seed 0", "leave-one-out/beauty-0", "full-softmax/beauty-0"),
        ("ML-1M, four epochs", "rank-r/ml-1m-short", "full-softmax/ml-1m-short"),
    ):
        ratio = results[ours]["test"]["network"]["ndcg@10"] / results[whole]["test"]["ndcg@10"]
        yield Goal(f"{what}: the network at rank r, over a full softmax", ratio, "{:.3f}x", 0.99)


def goals(results: Results) -> str:
    return table(["Test NDCG@10", "Result", "Goal", ""], (goal.row() for goal in _goals(results)))


def figures(results: Results) -> str:
    columns = {
        "HR@10": ("hr@10",),
        "NDCG@10": ("ndcg@10",),
        "network alone": ("network", "ndcg@10"),
        "transitions": ("baselines", "transitions", "ndcg@10"),
        "popularity": ("baselines", "popularity", "ndcg@10"),
    }
    rows = [
        (
            f"{name}, {label}",
            len(runs),
            "GPU" if runs[0]["device"] == "cuda" else "CPU",
            *(f"{_mean(results, protocol, data, *keys):.4f}" for keys in columns.values()),
            f"{runs[0]['test']['ci95']['ndcg@10'][1] - runs[0]['test']['ndcg@10']:.4f}",
        )
        for protocol, label in PROTOCOLS.items()
        for data, name in NAMES.items()
        if (runs := _runs(results, protocol, data))
    ]
    recent = _mean(results, "time", "brunch", "baselines", "recent popularity", "ndcg@10")
    return (
        f"{table(['Data', 'Seeds', 'Device', *columns, '± of NDCG@10'], rows)}\n\n"
        f"On Brunch's last week, the week before's popularity scores {recent:.4f}."
    )


def peers(results: Results) -> str:
    rows = (
        (
            name[6:],
            f"{last['targets'] / 1e6:.0f} million",
            f"{last['valid_ndcg']:.4f}",
            f"{run['test_ndcg']:.4f}",
        )
        for name, run in sorted(results.items())
        if name.startswith("peers/")
        for last in run["curve"][-1:]
    )
    return table(["RecTools", "Targets trained on", "Validation NDCG@10", "Test NDCG@10"], rows)


def presets(results: Results) -> str:
    rows = []
    for variant in VARIANTS:
        for data, (hr, ndcg) in PUBLISHED[variant].items():
            test = results[f"{variant}/{data}-0"]["test"]
            errors = (test["ndcg@10"] - ndcg) / (test["ci95"]["ndcg@10"][1] - test["ndcg@10"]) * 1.96
            ours = f"{test['hr@10']:.4f} / {test['ndcg@10']:.4f}"
            counts = test["baselines"]["transitions"]["ndcg@10"]
            rows.append(
                (f"{variant}-{data}", ours, f"{hr:.4f} / {ndcg:.4f}", f"{errors:+.1f}", f"{counts:.4f}")
            )
    return table(
        ["Preset", "HR@10 / NDCG@10", "Table 1", "NDCG@10, in standard errors", "Transition counts"], rows
    )


def ablations(results: Results) -> str:
    def row(label: str, found: Results, suffix: str = "") -> tuple[str, ...]:
        return label, *(f"{found[ranking + suffix]:.4f}" for ranking in ("chain", "expected"))

    swept = results["ablation/hybrid"]["rankings"]
    rows = [row(name, results[f"ablation/{name}"]["rankings"]) for name in ABLATIONS]
    changes = [*(f"w = {w}" for w in GUIDANCES), *(f"{n} steps" for n in CHAIN_STEPS)]
    rows += [row(f"hybrid, ranked with {change}", swept, f", {change}") for change in changes]
    return table(["Model", "One chain", "Expected result"], rows)


def write(folder: Path, docs: Path) -> None:
    results = read_results(folder)
    rewrite(docs / "accuracy.md", results, goals, figures, peers)
    rewrite(docs / "paper.md", results, presets, ablations)
