"""Turn the daily suite's results into tables of docs/benchmarks.md and docs/accuracy.md."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.daily.load import LOADS
from benchmarks.pages import Results, read_results, rewrite, table
from benchmarks.targets import Goal, goal_table


def reading(results: Results) -> str:
    seconds = results["reading"]
    rectools = "pandas and RecTools, without imports"
    rows = [
        ("`distgrow prepare`, the whole command", "stored the prepared data", f"{seconds['ours']:.1f} s"),
        (rectools, "a `Dataset`", f"{seconds['dataset']:.1f} s"),
        (rectools, "what SASRec trains on", f"{seconds['whole']:.1f} s"),
    ]
    return table(["Program", "Until it has", "Time"], rows)


def _plan_error(run: Results) -> float:
    return abs(run["plan"] / run["peak"] - 1)


def continuing(results: Results) -> str:
    rows = [["Last week's model, as it is", "", f"{results['before']['test']:.4f}", ""]]
    for name, label in (("retrained", "Retrained"), ("continued", "`--from`")):
        run = results[name]
        rows.append([label, f"{run['seconds']:.0f} s", f"{run['test']:.4f}", f"{run['network']:.4f}"])
    error = _plan_error(results["retrained"])
    return (
        f"{table(['Model', 'Whole command', 'Test NDCG@10', 'Network alone'], rows)}\n\n"
        f"`distgrow plan` estimates the peak memory of the retraining to within {error:.0%}."
    )


def _users_per_second(load: Results) -> float:
    return load["requests_per_second"] * load["users"]


def _latency_cells(load: Results, status: str) -> list[str]:
    """The median and the 99th percentile of the answers with this status."""
    if status not in load:
        return ["", ""]
    return [f"{1000 * seconds:,.1f} ms" for seconds in load[status]]


def serving(results: Results) -> str:
    rows = []
    for name in LOADS:
        load = results["serving"][name]
        rates = [f"{load['requests_per_second']:,.0f}", f"{_users_per_second(load):,.0f}"]
        latencies = _latency_cells(load, "200") + _latency_cells(load, "503")
        rows.append([load["connections"], load["users"], *rates, *latencies])
    header = ["Connections", "Users a request", "Requests/s", "Users/s"]
    header += ["p50", "p99", "p50 of a 503", "p99 of a 503"]
    rate = results["serving"]["batch_users_per_second"]
    return f"{table(header, rows)}\n\nWithout HTTP, the same model recommends for {rate:,.0f} users/s."


def vectors(results: Results) -> str:
    labels = {
        "among": ("HR@10 among the removed products", "distgrow"),
        "likeness": ("HR@10 among the removed products", "the cosine with the user's last items"),
        "chance": ("HR@10 among the removed products", "chance"),
        "open": ("HR@20 among all products", "distgrow"),
        "with": ("NDCG@10 on the other products", "distgrow"),
        "without": ("NDCG@10 on the other products", "distgrow without vectors"),
    }
    rows = [[*label, f"{results['described'][key]:.3f}"] for key, label in labels.items()]
    return table(["Measure", "Ranked by", "Result"], rows)


def goals(results: Results) -> Iterator[Goal]:
    read = results["reading"]["ours"] / results["reading"]["whole"]
    yield Goal("The time of `prepare`, over that of pandas and RecTools", read, "{:.2f}", 0.2, at_most=True)

    retrained = results["retrained"]
    accuracy = results["continued"]["test"] / retrained["test"]
    time = results["continued"]["seconds"] / retrained["seconds"]
    yield Goal("NDCG@10 after `--from`, over that after retraining", accuracy, "{:.1%}", 0.98)
    yield Goal("The time of `--from`, over that of retraining", time, "{:.2f}", 0.1, at_most=True)
    yield Goal("The error of `plan` on the retraining", _plan_error(retrained), "{:.0%}", 0.15, at_most=True)

    loads = results["serving"]
    for name, label in (("busy", "one user"), ("batches", "100 users")):
        share = _users_per_second(loads[name]) / loads["batch_users_per_second"]
        yield Goal(f"`serve` with {label} a request, over the rate without HTTP", share, "{:.0%}", 0.5)


def write(folder: Path, docs: Path) -> None:
    results = read_results(folder)
    rewrite(docs / "benchmarks.md", results, reading, continuing, serving)
    rewrite(docs / "accuracy.md", results, vectors)
    print(goal_table(goals(results)))
