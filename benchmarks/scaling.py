"""Strong and weak scaling over workers and catalog sizes, on this machine or on a cluster."""

import argparse
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import pages
from benchmarks.catalogs import generated
from distgrow.config import Settings
from distgrow.data.batches import Batches
from distgrow.distributed.communicator import Communicator
from distgrow.host_memory import reuse_memory
from distgrow.launch.driver_client import cluster_address
from distgrow.launch.worker_group import worker_group
from distgrow.model.retrieval_model import RetrievalModel
from distgrow.partition.balance import balanced_order
from distgrow.partition.tree import Tree, level_sizes
from distgrow.retrieval import defaults
from distgrow.retrieval.run import Run
from distgrow.storage import files
from distgrow.training.step import TrainStep

PARTS = "compute", "communication", "waiting"
_WARM_UP = 3  # steps


Row = dict[str, Any]  # one case on one number of workers, as scaling.json holds it


class Case(NamedTuple):
    """The sizes of one measurement."""

    items: int
    batch: int


def _tree(counts: np.ndarray, rank: int) -> Tree:
    """Clusters of neighbouring ids, as the generator's aisles are, balanced as k-means would balance them."""
    mass = np.cumsum(np.sqrt(counts + 1.0))
    _, leaves = np.unique((mass / mass[-1] * (rank - 1e-6)).astype(int), return_inverse=True)
    levels = [leaves]
    for size in reversed(level_sizes(rank)[:-1]):
        below = levels[0]
        levels.insert(0, below * size // (below[-1] + 1))
    top = levels[0]
    loads = np.stack([np.bincount(top), np.bincount(top, counts)], 1)
    levels[0] = np.argsort(balanced_order(loads))[top]
    return Tree.of(np.stack(levels, 1), counts, False)


def measure(run: Run, comm: Communicator, cases: list[Case], steps: int, threads: int) -> list[Row]:
    """Seconds of a step for each case, as the mean over the workers."""
    torch.set_num_threads(threads)
    reuse_memory()
    return [_measure_case(comm, case, steps) for case in cases]


def _measure_case(comm: Communicator, case: Case, steps: int) -> Row:
    histories = generated(case.items, max(2000, case.batch))
    changes = {"train.batch": case.batch, "model.dim": 64, "model.layers": 1, "model.dropout": 0}
    settings = defaults.resolve(Settings().updated(changes), histories, case.items, None)
    tree = _tree(np.bincount(histories.item, minlength=case.items), settings.fading.rank)
    network = RetrievalModel(settings, tree, comm)
    network.table.shard.weight.normal_(0, 0.1)
    train_step = TrainStep(network, deepspeed=comm.world_size > 1)
    batches = Batches(histories, 50, case.batch, 0)

    def train(numbers: range) -> int:
        targets = 0
        for number in numbers:
            batch = batches.batch(number, comm.rank, comm.world_size)
            train_step.step(batch, 0.1).item()
            targets += batch.targets
        return targets

    train(range(_WARM_UP))
    comm.barrier()
    collective_seconds: list[float] = []
    comm.meter.seconds = collective_seconds
    began = time.perf_counter()
    targets = train(range(_WARM_UP, _WARM_UP + steps))
    whole_seconds = time.perf_counter() - began
    comm.meter.seconds = None

    whole = np.mean(comm.run_on_all(lambda: whole_seconds)) / steps
    collectives = np.array(comm.run_on_all(lambda: collective_seconds)) / steps  # [workers, collectives]
    in_collectives = collectives.sum(1).mean()
    # The last to reach a collective waits for nobody, so its time there is the communication.
    communication = collectives.min(0).sum()
    return {
        "targets": targets / steps,
        "compute": float(whole - in_collectives),
        "communication": float(communication),
        "waiting": float(in_collectives - communication),
    }


def _rate(row: Row) -> float:
    """Targets a second."""
    return row["targets"] / sum(row[part] for part in PARTS)


def _series(rows: list[Row]) -> dict[tuple[str, int], list[Row]]:
    """By the kind of scaling, and the items that the fewest workers had."""
    series: dict[tuple[str, int], list[Row]] = {}
    for row in rows:
        series.setdefault((row["kind"], row["first_items"]), []).append(row)
    return series


def _speed_up(row: Row, first: Row) -> float:
    """In single workers, taking the series' first row as perfectly efficient."""
    return _rate(row) / _rate(first) * first["workers"]


def scaling(results: dict[str, Any]) -> str:
    """The results as a table in Markdown."""
    header = ["Scaling", "Items", "Batch", "Workers", "Targets/s", "Efficiency"]
    header += [f"{part}, ms" for part in PARTS]
    lines = []
    for rows in _series(results["rows"]).values():
        for row in rows:
            efficiency = _speed_up(row, rows[0]) / row["workers"]
            case = [row["kind"], f"{row['items']:,}", f"{row['batch']:,}", row["workers"]]
            milliseconds = [f"{1000 * row[part]:.1f}" for part in PARTS]
            lines.append([*case, f"{_rate(row):,.0f}", f"{efficiency:.0%}", *milliseconds])
    return f"{pages.table(header, lines)}\n\nEach worker: {results['worker']}."


def _plot_speed(axes: Axes, rows: list[Row]) -> None:
    for (kind, items), series in _series(rows).items():
        axes.plot(
            [row["workers"] for row in series],
            [_speed_up(row, series[0]) for row in series],
            "o-" if kind == "strong" else "s--",
            label=f"{kind}, {items:,} items",
        )
    workers = sorted({row["workers"] for row in rows})
    axes.plot(workers, workers, ":", color="0.5", label="ideal")
    axes.set(xlabel="workers", ylabel="speed, in single workers", xticks=workers)
    axes.legend(frameon=False)


def _plot_parts(axes: Axes, rows: list[Row]) -> None:
    rows = [row for series in _series(rows).values() for row in series]
    left = np.zeros(len(rows))
    for part in PARTS:
        widths = np.array([1000 * row[part] for row in rows])
        axes.barh(range(len(rows)), widths, left=left, label=part)
        left += widths
    axes.set(
        xlabel="milliseconds of a step",
        yticks=range(len(rows)),
        yticklabels=[f"{row['kind']}, {row['items']:,} items, {row['workers']} w." for row in rows],
        ylim=(len(rows) - 0.5, -0.5),
    )


def _plot(rows: list[Row]) -> Figure:
    figure = Figure((11, 4), layout="constrained")
    speed, parts = figure.subplots(1, 2, width_ratios=(2, 3))
    _plot_speed(speed, rows)
    _plot_parts(parts, rows)
    figure.legend(*parts.get_legend_handles_labels(), frameon=False, loc="outside upper right", ncols=3)
    return figure


def _cases(args: argparse.Namespace, workers: int) -> dict[tuple[str, int], Case]:
    """Strong scaling keeps the sizes, and weak scaling grows them with the workers."""
    fewest = min(args.workers)
    cases = {}
    for kind, scale in (("strong", fewest), ("weak", workers)):
        for items in args.items:
            cases[kind, items] = Case(items * scale // fewest, args.batch * scale // fewest)
    return cases


def measure_all(args: argparse.Namespace, run: Run) -> dict[str, Any]:
    """The content of scaling.json."""
    rows: list[Row] = []
    threads = None
    # The largest group goes first, since the workers of all groups get as many threads as its own.
    for workers in sorted(set(args.workers), reverse=True):
        cases = _cases(args, workers)
        distinct = list(dict.fromkeys(cases.values()))
        with worker_group(run, workers, "auto", cluster_address(args.address)) as group:
            threads = threads or group.worker_spec.threads
            device = group.worker_spec.device
            measured = group(measure, cases=distinct, steps=args.steps, threads=threads)
        for (kind, first_items), case in cases.items():
            row = {"kind": kind, "first_items": first_items, **case._asdict(), "workers": workers}
            rows.append(row | measured[distinct.index(case)])
    rows.sort(key=lambda row: row["workers"])
    worker = "1 CPU thread" if threads == 1 else f"{threads} CPU threads"
    if device == "cuda":
        worker = f"a GPU and {worker}"
    return {"rows": rows, "worker": worker}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--out", required=True, help="a folder or URI that every node reaches")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument(
        "--items", type=int, nargs="+", default=[100_000, 2_000_000], help="for the fewest workers"
    )
    parser.add_argument("--batch", type=int, default=16384, help="for the fewest workers")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--address")
    args = parser.parse_args()
    out = files.locate(args.out)
    run = Run(out / "launch")
    files.write_json(run.manifest, {})
    results = measure_all(args, run)
    files.write_json(out / "scaling.json", results)
    with files.atomic(out / "scaling.md") as draft:
        draft.write_text(scaling(results) + "\n")
    with files.atomic(out / "scaling.png") as draft:
        _plot(results["rows"]).savefig(draft, format="png", dpi=100)
    files.remove(run.path)
    print(scaling(results))


if __name__ == "__main__":
    # Workers cannot import what `__main__` defines, so the module runs under its own name.
    from benchmarks import scaling as this_module

    this_module.main()
