"""Turn the scale suite's results into the tables of docs/scale.md."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import distgrow
from benchmarks.pages import Results, read_results, rewrite, table
from benchmarks.scale.measures import RUNS, SETTINGS
from benchmarks.targets import Goal, goal_table

MIB = 2**20
GIB = 2**30
BILLION = {"items": 10**9, "events": 10**10, "users": 10**8, "workers": 64}


def _runs(results: Results) -> list[Results]:
    return [results[size.name] for size in RUNS]


def _peak(run: Results) -> int:
    """The most bytes that any worker held in training."""
    return max(worker["peak_bytes"] for worker in run["workers"])


def _planned(run: Results) -> int:
    return distgrow.plan(None, SETTINGS, **run["counts"], workers=len(run["workers"]))["memory"]


def _plan_error(results: Results) -> float:
    return max(abs(_planned(run) / _peak(run) - 1) for run in _runs(results))


def _traffic(run: Results) -> float:
    """The bytes that all workers sent for one target."""
    return sum(worker["sent_bytes"] for worker in run["workers"]) / run["workers"][0]["targets"]


def _imbalance(results: Results, key: str) -> float:
    """The busiest worker's figure over the workers' mean, in the run where that is highest."""
    loads = [[worker[key] for worker in run["workers"]] for run in _runs(results)]
    return max(max(load) / statistics.mean(load) for load in loads)


def _prepare_slowdown(results: Results) -> float:
    """The time for an event of the largest log, over that for one of the smallest."""
    per_event = [log["seconds"] / log["events"] for log in results["prepare"]["logs"]]
    return per_event[-1] / per_event[0]


def _command_cell(run: Results, name: str) -> str:
    if name not in run:
        return ""
    return f"{run[name]['seconds']:.0f} s, {run[name]['peak_bytes'] / GIB:.1f} GiB"


def runs(results: Results) -> str:
    rows = [
        {
            "Items": f"{run['items']:,}",
            "Workers": len(run["workers"]),
            "Table": run["format"],
            "`train`": f"{run['train']['seconds']:.0f} s",
            "Worker's peak": f"{_peak(run) / GIB:.2f} GiB",
            "`plan`": f"{_planned(run) / GIB:.2f} GiB",
            "Targets/s": f"{1 / run['seconds_per_target']:,.0f}",
            "Sent for a target": f"{_traffic(run):,.0f} B",
            "`evaluate`": _command_cell(run, "evaluate"),
            "`recommend`": _command_cell(run, "recommend"),
        }
        for run in _runs(results)
    ]
    return (
        f"{table(rows[0].keys(), [row.values() for row in rows])}\n\n"
        f"`plan` is within {_plan_error(results):.0%} of every measured peak.\n"
        f"Of eight workers, the busiest uses at most {_imbalance(results, 'cpu_seconds'):.2f}x their mean "
        f"CPU time, and holds at most {_imbalance(results, 'rows'):.2f}x their mean number of rows."
    )


def prepare(results: Results) -> str:
    rows = []
    for log in results["prepare"]["logs"]:
        counts = [f"{log[key]:,}" for key in ("events", "users", "items")]
        rows.append([*counts, f"{log['seconds']:.0f} s", f"{log['peak_bytes'] / GIB:.1f} GiB"])
    return (
        f"{table(['Events', 'Users', 'Items', 'Time', 'Peak memory'], rows)}\n\n"
        f"An event of the largest log takes {_prepare_slowdown(results):.2f}x as long as one of the smallest."
    )


def projection(results: Results) -> str:
    widths = (64, 128)
    plans = [distgrow.plan(None, {"model.dim": dim, "train.batch": 2**20}, **BILLION) for dim in widths]
    sizes = {
        "Share of the table": "table",
        "Device memory": "gpu",
        "Memory of a worker without a GPU": "memory",
        "Run folder": "storage",
    }
    rows = [[label, *(f"{plan[key] / GIB:,.1f} GiB" for plan in plans)] for label, key in sizes.items()]
    rows.append(["Sent by a worker in a step", *(f"{plan['sent_per_step'] / MIB:.0f} MiB" for plan in plans)])
    return table(["Projected", *(f"d = {dim}" for dim in widths)], rows)


def _over_allowance(run: Results) -> float:
    """The highest peak of any command, over 1 GiB plus 1.25 times the largest share of the table."""
    number_bytes = 2 if run["format"] == "bf16" else 4
    row_bytes = SETTINGS["model.dim"] * number_bytes + 4
    share = row_bytes * max(worker["rows"] for worker in run["workers"])
    later_peaks = [run[name]["peak_bytes"] for name in ("evaluate", "recommend") if name in run]
    return max([_peak(run), *later_peaks]) / (1.25 * share + GIB)


def goals(results: Results) -> Iterator[Goal]:
    small, large, _, small_sharded, large_sharded = _runs(results)
    slowdown = large["seconds_per_target"] / small["seconds_per_target"]
    traffic = _traffic(large_sharded) / _traffic(small_sharded)
    memory = max(_over_allowance(run) for run in _runs(results))
    prepare_peak = results["prepare"]["logs"][-1]["peak_bytes"] / GIB
    at_most = [
        ("Time for a target at 10 million items, over 100 thousand", slowdown, "{:.2f}x", 1.5),
        ("Traffic for a target at 10 million items, over 100 thousand", traffic, "{:.2f}x", 1.05),
        ("A worker's peak, over 1 GiB plus 1.25x its share of the table", memory, "{:.2f}x", 1),
        ("Peak memory of `prepare` on 200 million events", prepare_peak, "{:.1f} GiB", 4),
        (
            "Its time for an event, over that on a quarter of the log",
            _prepare_slowdown(results),
            "{:.2f}x",
            1.15,
        ),
        ("The busiest worker's CPU time, over the mean", _imbalance(results, "cpu_seconds"), "{:.2f}x", 1.15),
        ("The busiest worker's rows, over the mean", _imbalance(results, "rows"), "{:.2f}x", 1.15),
        ("The largest error of `plan`", _plan_error(results), "{:.0%}", 0.15),
    ]
    for goal in at_most:
        yield Goal(*goal, at_most=True)


def write(folder: Path, docs: Path) -> None:
    results = read_results(folder)
    rewrite(docs / "scale.md", results, runs, prepare, projection)
    print(goal_table(goals(results)))
