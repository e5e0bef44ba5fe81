"""Results as text on stdout: test reports, plans and sweeps. Each takes what `--json` would print."""

import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Any

from distgrow import caller_state
from distgrow.reporting import wording
from distgrow.reporting.wording import counted
from distgrow.retrieval.evaluation.metrics import HEADLINE
from distgrow.retrieval.planning import amount

with caller_state.keeping_random_state():
    from rich.console import Console
    from rich.table import Table

_WIDTH = 120
_METRICS = (HEADLINE, "hr@10", "mrr@10", "precision@10", "recall@10")
_OTHER_METRICS = ("ndcg@5", "ndcg@20", "hr@5", "hr@20")


def _with_margin(mean: float, upper_bound: float) -> str:
    return f"{mean:.4f} ± {upper_bound - mean:.4f}"


def _print_table(columns: list[str], rows: dict[str, list[str]], title: str = "") -> None:
    table = Table(title, *columns, box=None, pad_edge=False)
    for label, cells in rows.items():
        table.add_row(label, *cells)
    Console(highlight=False, width=_WIDTH).print(table)  # a narrower one would cut figures short


def _print_text(*sentences: str) -> None:
    print(textwrap.fill(" ".join(sentences), _WIDTH, break_long_words=False, break_on_hyphens=False))


def print_report(report: Mapping[str, Any]) -> None:
    """A recommender's test metrics, beside the baselines'."""
    seen = "kept" if report["keep_seen"] else "dropped"
    ranked = f"ranked among all {report['items']:,} items, seen items {seen}. ± is a 95% interval."
    asked = f"in {counted(report['visits'], 'visit')} of {counted(report['users'], 'user')}"
    if "period" not in report:
        events = counted(report["events"], "held-out event")
        _print_text(f"Test: {events} {asked} ({report['split']} split), {ranked}")
        _print_text(*wording.held_out(report))
        _print_figures(report, report, since="the cut")
        return

    _print_text(f"Visit by visit: {counted(report['events'], 'later event')} {asked}, {ranked}")
    _print_figures(report, report, since="training")
    first_visits = report["first_visits"]
    if first_visits:
        print()
        _print_text(
            f"Apart from those, new users made {counted(first_visits['visits'], 'first visit')}.",
            f"They get the popular list, which scores {HEADLINE.upper()} {first_visits[HEADLINE]:.4f} there.",
        )
    period = report["period"]
    print()
    _print_text(f"One list for each of {counted(period['users'], 'user')}, against all their later events:")
    _print_figures(report, period, since="training")


def _print_figures(report: Mapping[str, Any], figures: Mapping[str, Any], since: str) -> None:
    """The tables and the verdict for one set of questions."""
    models = wording.models_of(report, figures)
    rows = {}
    for name, each in models.items():
        cells = [_with_margin(each[metric], each["ci95"][metric][1]) for metric in _METRICS]
        rows[name] = [*cells, f"{each['coverage@10']:.4f}"]
    print()
    _print_table([*map(str.upper, _METRICS), "COVERAGE@10"], rows)
    others = ", ".join(f"{metric.upper()} {figures[metric]:.4f}" for metric in _OTHER_METRICS)
    _print_text(f"{report['model']} also has {others}. --json has every figure.")

    parts = [part for part in wording.PARTS if figures[part]["visits"]]
    by_part = {name: [each[part] for part in parts] for name, each in models.items()}
    _print_headline("by kind of answer", [wording.PARTS[part] for part in parts], by_part, "events")
    if len(figures["by_time"]) > 1:
        by_time = {name: each["by_time"] for name, each in models.items()}
        spans = [f"≤ {part['span']}" for part in figures["by_time"]]
        _print_headline(f"by time since {since}", spans, by_time, "visits")

    print()
    _print_text(figures["verdict"]["text"])
    if "against" in figures:
        _print_text(figures["against"]["text"])


def _print_headline(title: str, columns: list[str], parts: Mapping[str, list[Any]], unit: str) -> None:
    """The headline metric of each model on some parts of the test, above those parts' sizes."""
    rows = {name: [f"{part[HEADLINE]:.4f}" for part in each] for name, each in parts.items()}
    rows[f"({unit})"] = [f"{part[unit]:,}" for part in next(iter(parts.values()))]
    print()
    _print_table(columns, rows, f"{HEADLINE.upper()} {title}")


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
