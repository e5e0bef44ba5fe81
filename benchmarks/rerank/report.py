"""Turn the reranker's results into the tables of docs/rerank.md."""

from pathlib import Path

import numpy as np

from benchmarks.pages import Results, read_results, rewrite, table
from distgrow.rerank.metrics import estimate

SEEDS = (0, 1, 2)
# A row's label, and the job and the search whose figures it shows.
ON_LOGS = {
    "Starting order": ("start", "own"),
    "Sort by the item's share of positives": ("start", "rate"),
    "Point-wise network, tuned": ("pointwise", "own"),
    "PRM, tuned": ("prm", "own"),
    "**DCDR, permutation level (default)**": ("dcdr", "own"),
    "DCDR, token level": ("token", "own"),
    "DCDR, no distillation": ("untaught", "own"),
    "Random swaps, same evaluator": ("dcdr", "random"),
    "Sort by the evaluator's own logits": ("dcdr", "sort"),
}
ON_GENERATED = {
    "Starting order": ("dcdr", "start"),
    "Point-wise sort by true quality": ("dcdr", "quality"),
    "Point-wise sort, learned": ("dcdr", "sort"),
    "PRM, untuned": ("prm", "own"),
    "**DCDR**": ("dcdr", "own"),
    "DCDR, no distillation": ("untaught", "own"),
    "Random swaps, same evaluator": ("dcdr", "random"),
    "Exhaustive search, same evaluator": ("dcdr", "exhaustive"),
    "Best order": ("dcdr", "best"),
}


def _runs(results: Results, data: str, method: str) -> list[Results]:
    names = [f"{data}/{method}/{seed}" for seed in SEEDS]
    return [results[name] for name in names if name in results]


def _values(results: Results, data: str, method: str, search: str) -> np.ndarray:
    """[seeds, lists]"""
    return np.array([run[search] for run in _runs(results, data, method) if search in run])


def _with_interval(values: np.ndarray, groups: np.ndarray, form: str) -> str:
    """The mean over seeds and lists, with its 95% interval over the groups of lists."""
    mean, low, high = estimate(values.mean(0), groups).values()
    return f"{mean:{form}} ({low:{form}} to {high:{form}})"


def _each_seed(values: np.ndarray, form: str) -> str:
    return ", ".join(format(mean, form) for mean in values.mean(1))


def _logged(results: Results, data: str) -> str:
    start = results[f"{data}/start/0"]
    groups = np.array(start["groups"])
    rows = []
    for label, (method, search) in ON_LOGS.items():
        values = _values(results, data, method, search)
        row = [label, _with_interval(values, groups, ".4f"), _each_seed(values, ".4f")]
        for reference in ("start", "prm"):
            if (method, search) == (reference, "own"):
                row.append("")
                continue
            theirs = _values(results, data, reference, "own").mean(0)
            row.append(_with_interval((values - theirs) / theirs.mean(), groups, "+.1%"))
        rows.append(row)
    header = ["Method", "NDCG@3", "Each seed", "Against the start", "Against PRM"]

    sizes = "{:,} lists to train on, {:,} to validate and {:,} to test".format(*start["lists"])
    with_order = sum(run["validation"]["order_matters"] for run in _runs(results, data, "dcdr"))
    changes = results[f"{data}/prm/0"]["changes"]
    tuned = [f"`{key}={value}`" for key, value in changes.items() if key not in ("seed", "rerank.split")]
    return (
        f"{table(header, rows)}\n\n{sizes}, of which {len(groups):,} have a positive. "
        "Validation kept the evaluator's term for position and neighbours "
        f"for {with_order:.0f} of {len(SEEDS)} seeds. "
        f"PRM's best settings: {', '.join(tuned) or 'the defaults'}."
    )


def movielens(results: Results) -> str:
    return _logged(results, "movielens")


def sogou(results: Results) -> str:
    return _logged(results, "sogou")


def _gap_cells(values: np.ndarray, sort: np.ndarray, best: np.ndarray) -> list[str]:
    """The share of the gap from `sort` [lists] to `best` [lists] that `values` [seeds, lists] close."""
    gap = best - sort
    gain = values - sort
    share = gain.mean() / gap.mean()
    # The delta method: both the gain and the gap are means over the same lists.
    linearised = share + (gain - share * gap) / gap.mean()
    return [_with_interval(linearised, np.arange(len(gap)), ".1%"), _each_seed(linearised, ".1%")]


def _true_utility(results: Results, data: str) -> str:
    known = results[f"{data}/dcdr/0"]
    header = ["Method", "True utility"]
    if "best" in known:
        header += ["Gap closed", "Each seed"]
    rows = []
    for label, (method, search) in ON_GENERATED.items():
        values = _values(results, data, method, search)
        if len(values) == 0:
            continue
        row = [label, f"{values.mean():.4f}"]
        if "best" in known:
            row += _gap_cells(values, np.array(known["quality"]), np.array(known["best"]))
        rows.append(row)
    return table(header, rows)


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
        by_evaluator = run["believed"]["own"] / run["believed"]["exhaustive"]
        true = np.mean(run["own"]) / np.mean(run["exhaustive"])
        beam = run["seconds"]["own"]
        exhaustive = run["seconds"]["exhaustive"]
        times = [f"{beam:.2f} s", f"{exhaustive:.2f} s", f"{exhaustive / beam:.1f}x"]
        rows.append([seed, f"{by_evaluator:.2%}", f"{true:.2%}", *times])
    return table(["Seed", "Utility by the evaluator", "True utility", "Beam", "Exhaustive", "Speed-up"], rows)


def write(folder: Path, docs: Path) -> None:
    rewrite(docs / "rerank.md", read_results(folder), movielens, sogou, generated, chosen, long, speed)
