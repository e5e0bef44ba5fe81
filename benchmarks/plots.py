"""The two figures of docs/benchmarks.md."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.pages import Results

_COLOURS = {
    "distgrow": "#0072b2",
    "RecTools": "#d55e00",
    "RePlay": "#cc79a7",
    "sampled softmax": "#999999",
    "sampled softmax, width 128": "#333333",
}


def accuracy(contests: dict[str, dict[str, Results]], path: Path) -> None:
    """A panel for each of four data sets, with each contestant's learning curve."""
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    for axes, (data, contestants) in zip(figure.subplots(2, 2).flat, contests.items(), strict=True):
        for label, result in contestants.items():
            seconds = [point["seconds"] for point in result["curve"]]
            ndcg = [point["valid_ndcg"] for point in result["curve"]]
            axes.plot(seconds, ndcg, marker=".", color=_COLOURS[label], label=label)
        axes.set(
            title=data, xscale="log", xlabel="seconds from the command's start", ylabel="validation NDCG@10"
        )
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.tick_params(which="minor", labelbottom=False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def cost(costs: dict[int, Results], path: Path) -> None:
    """The time to train and to rank, against the catalog's size."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    panels = {"targets_per_second": "µs to train a target", "users_per_second": "µs for a user's top 10"}
    for axes, (rate, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        microseconds = [1e6 / each[rate] for each in costs.values()]
        axes.plot(list(costs), microseconds, marker="o", color=_COLOURS["distgrow"])
        _, top = axes.get_ylim()
        axes.set(xscale="log", xlabel="items in the catalog", ylabel=label, ylim=(0, 1.1 * top))
    figure.savefig(path, dpi=90)
