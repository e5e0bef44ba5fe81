"""The benchmark's tables. `results` are those of one cut, by `task/model`."""

import numpy as np

from benchmarks.forward.models import MODELS, PEERS, applies
from benchmarks.forward.rules import RULES
from benchmarks.forward.tasks import TASKS
from benchmarks.pages import Results, table

Z_95 = 1.96


def cell(results: Results, task: str, model: str) -> str:
    if not applies(model, TASKS[task]):
        return ""
    result = results.get(f"{task}/{model}")
    return f"{result['ndcg']:.4f}" if result else "not run"


def figures(results: Results) -> str:
    """Each model's NDCG@10 on each task."""
    rows = [[model, *(cell(results, task, model) for task in TASKS)] for model in MODELS]
    return table(["NDCG@10", *TASKS], rows)


def paired_difference(ours: Results, theirs: Results) -> tuple[float, float]:
    """The mean difference in NDCG@10 over the questions, and half the width of its 95% interval."""
    differences = np.subtract(ours["per_question"], theirs["per_question"])
    return differences.mean(), Z_95 * differences.std(ddof=1) / len(differences) ** 0.5


def lead_over_best(results: Results, task: str, rivals: tuple[str, ...]) -> str:
    measured = [rival for rival in rivals if f"{task}/{rival}" in results]
    if not measured:
        return "not run"
    best = max(measured, key=lambda rival: results[f"{task}/{rival}"]["ndcg"])
    difference, margin = paired_difference(results[f"{task}/distgrow"], results[f"{task}/{best}"])
    return f"{difference:+.4f} ± {margin:.4f} ({best})"


def leads(results: Results) -> str:
    """distgrow's outcome beside what `evaluate` said, and its lead over the best rule and the best peer."""
    rows = []
    for task in TASKS:
        if ours := results.get(f"{task}/distgrow"):
            own = [f"{ours['ndcg']:.4f}", f"{ours['evaluate_ndcg']:.4f}"]
            rows.append(
                [task, *own, *(lead_over_best(results, task, each) for each in (tuple(RULES), PEERS))]
            )
    return table(["Task", "distgrow", "`evaluate` said", "Over the best rule", "Over the best peer"], rows)


def described(settings: Results) -> str:
    """The settings that are in force, in one line."""
    shown = {name: value for name, value in settings.items() if value is not None and name != "seconds"}
    if "half_life" not in shown:
        shown.pop("min_weight", None)
    if "epochs" in shown:
        shown["epochs"] = round(shown["epochs"], 1)
    return ", ".join(f"{name} {value}" for name, value in shown.items())


def searches(results: Results) -> str:
    """What each peer's search cost and chose."""
    rows = []
    for task in TASKS:
        for peer in PEERS:
            if result := results.get(f"{task}/{peer}"):
                search = result["search"]
                size = [len(search["grid"]), search["settings_tried"], round(search["cpu_seconds"])]
                choice = [f"{search['validation_ndcg']:.4f}", described(result["settings"])]
                rows.append([task, peer, *size, *choice])
    return table(["Task", "Peer", "Fits", "Settings", "CPU seconds", "Validation", "Chosen"], rows)
