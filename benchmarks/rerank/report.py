"""Turn the reranker's results into the tables of docs/rerank.md."""

from pathlib import Path

import numpy as np

from benchmarks.pages import Results, rewrite, table
from distgrow.rerank.metrics import estimate

SEEDS = (0, 1, 2)
ON_LOGS = {
    "Starting order": ("start", "own"),
    "Sort by the item's share of positives": ("start", "rate"),
    "Point-wise network, tuned": ("pointwise", "own"),
    "PRM, tuned": ("prm", "own"),
    "**DCDR, permutation level (default)**": ("dcdr", "own"),
    "DCDR, token level": ("token", "own"),
    "DCDR, no lessons": ("untaught", "own"),
    "Random swaps, same evaluator": ("dcdr", "random"),
    "Sort by the evaluator's own logits": ("dcdr", "sort"),
}
ON_GENERATED = {
    "Starting order": ("dcdr", "start"),
    "Point-wise sort by true quality": ("dcdr", "quality"),
    "Point-wise sort, learned": ("dcdr", "sort"),
    "PRM, untuned": ("prm", "own"),
    "**DCDR**": ("dcdr", "own"),
    "DCDR, no lessons": ("untaught", "own"),
    "Random swaps, same evaluator": ("dcdr", "random"),
    "Exhaustive search, same evaluator": ("dcdr", "exhaustive"),
    "Best order": ("dcdr", "best"),
}


def _runs(results: Results, data: str, method: str) -> list[Results]:
    return [results[key] for seed in SEEDS if (key := f"{data}/{method}/{seed}") in results]


def _values(results: Results, data: str, method: str, search: str) -> np.ndarray:
    """[seeds, lists]"""
    return np.array([run[search] for run in _runs(results, data, method) if search in run])


def _cells(values: np.ndarray, groups: np.ndarray, form: str) -> list[str]:
    """The mean over seeds with its interval over lists, and each seed's mean."""
    mean, low, high = (format(x, form) for x in estimate(values.mean(0), groups).values())
    return [f"{mean} ({low} to {high})", ", ".join(format(x, form) for x in values.mean(1))]


def _logged(results: Results, data: str) -> str:
    start, rows = results[f"{data}/start/0"], []
    groups, peers = (
        np.array(start["groups"]),
        [_values(results, data, m, "own").mean(0) for m in ("start", "prm")],
    )
    for name, (method, search) in ON_LOGS.items():
        values = _values(results, data, method, search)
        against = [
            _cells((values - peer) / peer.mean(), groups, "+.1%")[0] if (values.mean(0) != peer).any() else ""
            for peer in peers
        ]
        rows.append([name, *_cells(values, groups, ".4f"), *against])
    sizes = "{:,} lists to train on, {:,} to validate and {:,} to test".format(*start["lists"])
    tuned = ", ".join(
        f"`{k}={v}`"
        for k, v in results[f"{data}/prm/0"]["changes"].items()
        if k not in ("seed", "rerank.split")
    )
    ordered = sum(run["validation"]["order_matters"] for run in _runs(results, data, "dcdr"))
    header = ["Method", "NDCG@3", "Each seed", "Against the start", "Against PRM"]
    return (
        f"{table(header, rows)}\n\n{sizes}, of which {len(groups):,} have a positive. "
        f"Validation kept the order's part of the evaluator for {ordered:.0f} of {len(SEEDS)} seeds. "
        f"PRM's best settings: {tuned or 'the defaults'}."
    )


def movielens(results: Results) -> str:
    return _logged(results, "movielens")


def sogou(results: Results) -> str:
    return _logged(results, "sogou")


def _true_utility(results: Results, data: str) -> str:
    sort, best, rows = *(_values(results, data, "dcdr", name) for name in ("quality", "best")), []
    for name, (method, search) in ON_GENERATED.items():
        if len(values := _values(results, data, method, search)):
            rows.append([name, f"{values.mean():.4f}"])
            if len(best):
                gap, gain = (best - sort)[0], values - sort[0]
                share = gain.mean() / gap.mean()
                # The delta method: both the gain and the gap are means over the same lists.
                rows[-1] += _cells(share + (gain - share * gap) / gap.mean(), np.arange(len(gap)), ".1%")
    return table(["Method", "True utility", "Gap closed", "Each seed"][: len(rows[0])], rows)


def generated(results: Results) -> str:
    return _true_utility(results, "generated")


def chosen(results: Results) -> str:
    return _true_utility(results, "chosen")


def long(results: Results) -> str:
    seconds = results["long/dcdr/0"]["seconds"]["own"]
    return f"{_true_utility(results, 'long')}\n\nThe search takes {seconds:.2f} s for the 1,000 lists."


def speed(results: Results) -> str:
    rows = []
    for seed, run in zip(SEEDS, _runs(results, "generated", "dcdr"), strict=True):
        believed, seconds = run["believed"], run["seconds"]
        shares = believed["own"] / believed["exhaustive"], np.mean(run["own"]) / np.mean(run["exhaustive"])
        times = [f"{seconds[name]:.2f} s" for name in ("own", "exhaustive")]
        rows.append(
            [seed, *(f"{x:.2%}" for x in shares), *times, f"1/{seconds['exhaustive'] / seconds['own']:.1f}"]
        )
    return table(
        ["Seed", "Share of the evaluator's utility", "Of the true utility", "Beam", "Exhaustive", "Time"],
        rows,
    )


def write(results: Results, page: Path) -> None:
    rewrite(page, results, movielens, sogou, generated, chosen, long, speed)
