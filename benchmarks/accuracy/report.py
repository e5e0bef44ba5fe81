"""Turn the accuracy suite's results into the tables of docs/accuracy.md and docs/paper.md."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.accuracy.jobs import ABLATIONS, AMAZON, RANKING_CHANGES, RANKINGS, VARIANTS
from benchmarks.pages import DATA_NAMES, Results, read_results, rewrite, table
from benchmarks.targets import Goal, goal_table

PROTOCOLS = {
    "leave-one-out": "leave-one-out",
    "papers-split": "the paper's split",
    "time": "last week held out",
    "accurate": "leave-one-out, `jobs/accurate.yaml`",
}
PEER_NAMES = {
    "brunch-week-esasrec": "eSASRec, Brunch's last week",
    "ml-1m-esasrec": "eSASRec, ML-1M",
    "ml-1m-hstu": "HSTU, ML-1M",
}
# HR@10 and NDCG@10 in Table 1 of the PreferGrow paper.
PUBLISHED = {
    "hybrid": {"beauty": (0.0532, 0.0358), "toys": (0.0480, 0.0331), "sports": (0.0267, 0.0162)},
    "adaptive": {"beauty": (0.0508, 0.0347), "toys": (0.0513, 0.0337), "sports": (0.0207, 0.0140)},
}
AMAZON_GOALS = {"leave-one-out": (0.067, 0.072, 0.039), "papers-split": (0.064, 0.082, 0.037)}
_Z_95 = 1.96  # standard errors in half of a 95% interval


def _runs(results: Results, protocol: str, data: str) -> list[Results]:
    return [results[name] for name in sorted(results) if name.startswith(f"{protocol}/{data}-")]


def _mean(results: Results, protocol: str, data: str, *keys: str) -> float:
    """The mean over the seeds of the figure that these keys lead to in the test report."""
    values = [run["test"] for run in _runs(results, protocol, data)]
    for key in keys:
        values = [each[key] for each in values]
    return statistics.mean(values)


def _half_interval(test: Results) -> float:
    _, high = test["ci95"]["ndcg@10"]
    return high - test["ndcg@10"]


def figures(results: Results) -> str:
    columns = {
        "HR@10": ("hr@10",),
        "NDCG@10": ("ndcg@10",),
        "Network alone": ("network", "ndcg@10"),
        "Transition counts": ("baselines", "transitions", "ndcg@10"),
        "Popularity": ("baselines", "popularity", "ndcg@10"),
    }
    rows = []
    for protocol, label in PROTOCOLS.items():
        for data, name in DATA_NAMES.items():
            runs = _runs(results, protocol, data)
            if not runs:
                continue
            device = "GPU" if runs[0]["device"] == "cuda" else "CPU"
            means = [f"{_mean(results, protocol, data, *keys):.4f}" for keys in columns.values()]
            rows.append(
                [f"{name}, {label}", len(runs), device, *means, f"{_half_interval(runs[0]['test']):.4f}"]
            )
    recent = _mean(results, "time", "brunch", "baselines", "recent popularity", "ndcg@10")
    return (
        f"{table(['Data', 'Seeds', 'Device', *columns, '± of NDCG@10'], rows)}\n\n"
        f"On Brunch's last week, the popularity of the week before scores {recent:.4f}."
    )


def peers(results: Results) -> str:
    rows = []
    for name, label in PEER_NAMES.items():
        run = results[f"peers/{name}"]
        last = run["curve"][-1]
        targets = f"{last['targets'] / 1e6:.0f} million"
        rows.append([label, targets, f"{last['valid_ndcg']:.4f}", f"{run['test_ndcg']:.4f}"])
    header = ["RecTools' model and the data", "Targets trained on", "Validation NDCG@10", "Test NDCG@10"]
    return table(header, rows)


def _over_full_softmax(results: Results) -> dict[str, float]:
    pairs = {
        "Beauty": ("leave-one-out/beauty-0", "full-softmax/beauty-0"),
        "ML-1M, four epochs": ("rank-r/ml-1m-short", "full-softmax/ml-1m-short"),
    }
    return {
        label: results[clustered]["test"]["network"]["ndcg@10"] / results[full]["test"]["ndcg@10"]
        for label, (clustered, full) in pairs.items()
    }


def clusters(results: Results) -> str:
    rows = [(label, f"{ratio:.3f}x") for label, ratio in _over_full_softmax(results).items()]
    return table(["Leave-one-out", "Test NDCG@10, as a multiple of the full softmax's"], rows)


def presets(results: Results) -> str:
    rows = []
    for variant in VARIANTS:
        for data, (published_hr, published_ndcg) in PUBLISHED[variant].items():
            test = results[f"{variant}/{data}-0"]["test"]
            standard_error = _half_interval(test) / _Z_95
            rows.append(
                [
                    f"{variant}-{data}",
                    f"{test['hr@10']:.4f} / {test['ndcg@10']:.4f}",
                    f"{published_hr:.4f} / {published_ndcg:.4f}",
                    f"{(test['ndcg@10'] - published_ndcg) / standard_error:+.1f}",
                    f"{test['baselines']['transitions']['ndcg@10']:.4f}",
                ]
            )
    header = [
        "Preset",
        "HR@10 / NDCG@10",
        "The paper's Table 1",
        "Difference in NDCG@10, in standard errors",
        "Transition counts, NDCG@10",
    ]
    return table(header, rows)


def ablations(results: Results) -> str:
    rows = []
    for name in ABLATIONS:
        scores = results[f"ablation/{name}"]["rankings"]
        rows.append([name, *(f"{scores[ranking]:.4f}" for ranking in RANKINGS)])
    scores = results["ablation/hybrid"]["rankings"]
    for change in RANKING_CHANGES:
        label = "1 step" if change == "1 steps" else change
        cells = [f"{scores[f'{ranking}, {change}']:.4f}" for ranking in RANKINGS]
        rows.append([f"hybrid, ranked with {label}", *cells])
    return table(["Model", "One chain", "Expected result"], rows)


def goals(results: Results) -> Iterator[Goal]:
    def ndcg(protocol: str, data: str, *part: str) -> float:
        return _mean(results, protocol, data, *part, "ndcg@10")

    for protocol, bounds in AMAZON_GOALS.items():
        for data, bound in zip(AMAZON, bounds, strict=True):
            yield Goal(f"{DATA_NAMES[data]}, {PROTOCOLS[protocol]}", ndcg(protocol, data), "{:.4f}", bound)
    best_peer = max(run["test_ndcg"] for run in _runs(results, "peers", "ml-1m"))
    yield Goal("ML-1M, over RecTools' best", ndcg("leave-one-out", "ml-1m") / best_peer, "{:.3f}x", 1.05)
    yield Goal("Brunch, leave-one-out", ndcg("leave-one-out", "brunch"), "{:.4f}", 0.24)
    yield Goal("The same, network alone", ndcg("leave-one-out", "brunch", "network"), "{:.4f}", 0.21)
    best_other = max(
        ndcg("time", "brunch", "baselines", "recent popularity"),
        ndcg("time", "brunch", "baselines", "transitions"),
        results["peers/brunch-week-esasrec"]["test_ndcg"],
    )
    yield Goal("Brunch's last week, over the best other", ndcg("time", "brunch") / best_other, "{:.2f}x", 1)
    for label, ratio in _over_full_softmax(results).items():
        yield Goal(f"{label}: the network, over a full softmax", ratio, "{:.3f}x", 0.99)


def write(folder: Path, docs: Path) -> None:
    results = read_results(folder)
    rewrite(docs / "accuracy.md", results, figures, peers, clusters)
    rewrite(docs / "paper.md", results, presets, ablations)
    print(goal_table(goals(results)))
