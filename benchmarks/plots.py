"""The benchmark's two figures."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_COLOURS = {
    "distgrow": "#0072b2",
    "RecTools": "#d55e00",
    "RePlay": "#cc79a7",
    "sampled softmax": "#999999",
    "sampled softmax, width 128": "#333333",
}


def accuracy(contests: dict[str, dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    for axes, (task, contestants) in zip(figure.subplots(2, 2).flat, contests.items(), strict=True):
        for label, result in contestants.items():
            seconds, ndcg = ([point[key] for point in result["curve"]] for key in ("seconds", "valid_ndcg"))
            axes.plot(seconds, ndcg, marker=".", color=_COLOURS[label], label=label)
        axes.set(
            title=task, xscale="log", xlabel="seconds from the command's start", ylabel="validation NDCG@10"
        )
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.tick_params(which="minor", labelbottom=False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def cost(costs: dict[int, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = {"targets_per_second": "µs to train a target", "users_per_second": "µs for a user's top 10"}
    for axes, (key, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.plot(
            list(costs), [1e6 / each[key] for each in costs.values()], marker="o", color=_COLOURS["distgrow"]
        )
        axes.set(
            xscale="log", xlabel="items in the catalog", ylabel=label, ylim=(0, 1.1 * axes.get_ylim()[1])
        )
    figure.savefig(path, dpi=90)
