"""Results as text on stdout: test reports, plans and sweeps. Each takes what `--json` would print."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from distgrow import caller_state
from distgrow.retrieval.planning import amount

with caller_state.keeping_random_state():
    from rich.console import Console
    from rich.table import Table


def counted(number: int, noun: str) -> str:
    """Such as "1 worker" or "1,024 workers"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _with_margin(mean: float, upper_bound: float) -> str:
    return f"{mean:.4f} ± {upper_bound - mean:.4f}"


def _print_table(columns: list[str], rows: dict[str, list[str]]) -> None:
    table = Table("", *columns, box=None, pad_edge=False)
    for label, cells in rows.items():
        table.add_row(label, *cells)
    Console(highlight=False, width=120).print(table)  # a narrower one would cut figures short


def print_report(report: Mapping[str, Any]) -> None:
    """A recommender's test metrics, beside the baselines'."""
    seen = "kept" if report["keep_seen"] else "dropped"
    print(
        f"Test: {report['events']:,} held-out events of {report['users']:,} users ({report['split']} split), "
        f"ranked among all {report['items']:,} items, seen items {seen}. ± is a 95% interval."
    )
    columns = {report["model"]: report}
    if report["memory"]:
        columns["network alone"] = report["network"]
    columns |= report["baselines"]
    results = columns.values()
    rows = {}
    for metric in report["ci95"]:
        rows[metric.upper()] = [_with_margin(each[metric], each["ci95"][metric][1]) for each in results]
    for part in ("head", "tail"):
        if report[part]["events"]:
            for metric in ("hr@10", "ndcg@10"):
                rows[f"{metric.upper()}, {part}"] = [f"{each[part][metric]:.4f}" for each in results]
    rows["coverage@10"] = [f"{each['coverage@10']:.4f}" for each in results]
    _print_table(list(columns), rows)


def print_list_report(report: Mapping[str, Any]) -> None:
    """A reranker's test metrics, beside those of the starting order."""
    print(
        f"Test: {report['lists']:,} lists, of which {report['judged']:,} have a positive. "
        "± is a 95% interval."
    )
    columns = {"DCDR": report["reranked"], "starting order": report["start"], "gain": report["gain"]}
    rows = {}
    for metric in report["gain"]:
        intervals = [each[metric] for each in columns.values()]
        rows[metric.upper()] = [_with_margin(interval["mean"], interval["high"]) for interval in intervals]
    _print_table(list(columns), rows)
    if not report["used"]:
        print("It did not beat the starting order on validation, so `rerank apply` keeps that order.")


def print_plan(plan: Mapping[str, Any]) -> None:
    """The memory, traffic and storage that a job would take."""
    rows = {
        "Memory at its peak, on a CPU": plan["memory"],
        **{f"  in {stage}": size for stage, size in plan["stages"].items()},
        "  of which files, which can be paged out": plan["mapped"],
        "Share of the table": plan["table"],
        "Device memory, on a GPU": plan["gpu"],
        "Traffic for a target": plan["sent_per_target"],
        "Sent in a step": plan["sent_per_step"],
    }
    print(f"Each of {counted(plan['workers'], 'worker')}:")
    for name, size in rows.items():
        print(f"  {name:<42}{amount(size):>10}")
    print(f"The run folder takes up to {amount(plan['storage'])}.")


def print_sweep(sweep: Mapping[str, Any]) -> None:
    """How a sweep's trials ended, and the best one's settings and test report."""
    trials = sweep["trials"]
    statuses = Counter(trial["status"] for trial in trials)
    tally = ", ".join(f"{count} {status}" for status, count in statuses.items())
    print(f"Trials: {tally}. trials.csv lists them.")
    best = sweep["best"]
    summary = f"The best is trial {best['number']}, with validation {sweep['metric']} {best['score']:.4f}"
    if best["number"] != 0 and trials[0]["score"]:
        summary += f" (the first: {trials[0]['score']:.4f})"
    print(f"{summary}:")
    for key, value in best["settings"].items():
        shown = f"{value:.4g}" if isinstance(value, float) else value
        print(f"  {key}: {shown}")
    test_report = sweep["test"]
    if not test_report:
        return
    if "judged" in test_report:
        print_list_report(test_report)
    else:
        print_report(test_report)
