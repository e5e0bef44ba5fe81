"""Strong and weak scaling over workers and catalog sizes, on this machine or on a cluster."""

import argparse
import time
from typing import Any

import numpy as np
import torch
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


def _tree(counts: np.ndarray, rank: int) -> Tree:
    """Clusters of neighbouring ids, as the generator's aisles are, balanced as k-means would balance them."""
    mass, sizes = np.cumsum(np.sqrt(counts + 1.0)), level_sizes(rank)
    levels = [np.unique((mass / mass[-1] * (rank - 1e-6)).astype(int), return_inverse=True)[1]]
    for size in reversed(sizes[:-1]):
        levels.insert(0, levels[0] * size // (levels[0][-1] + 1))
    loads = np.stack([np.bincount(levels[0]), np.bincount(levels[0], counts)], 1)
    return Tree.of(np.stack([np.argsort(balanced_order(loads))[levels[0]], *levels[1:]], 1), counts, False)


def measure(
    run: Run, comm: Communicator, cases: list[tuple[int, int]], steps: int, threads: int
) -> list[dict[str, Any]]:
    """Seconds of a step for each catalog size and batch, as the mean over the workers."""
    torch.set_num_threads(threads)
    reuse_memory()
    found = []
    for items, batch in cases:
        training = generated(items, max(2000, batch))
        given = Settings().updated(
            {"train.batch": batch, "model.dim": 64, "model.layers": 1, "model.dropout": 0}
        )
        settings = defaults.resolve(given, training, items, None)
        network = RetrievalModel(
            settings, _tree(np.bincount(training.item, minlength=items), settings.fading.rank), comm
        )
        network.table.shard.weight.normal_(0, 0.1)
        train_step, batches = (
            TrainStep(network, deepspeed=comm.world_size > 1),
            Batches(training, 50, batch, 0),
        )
        for step in range(_WARM_UP + steps):
            if step == _WARM_UP:
                comm.barrier()
                comm.meter.seconds, began, targets = [], time.perf_counter(), 0
            mine = batches.batch(step, comm.rank, comm.world_size)
            train_step.step(mine, 0.1).item()
            targets = targets + mine.targets if step >= _WARM_UP else 0
        whole, collectives, comm.meter.seconds = time.perf_counter() - began, comm.meter.seconds, None
        times = np.array(comm.run_on_all(lambda mine=(whole, *collectives): mine)) / steps
        # The last to reach a collective waits for nobody, so its time there is the communication.
        inside, communication = times[:, 1:].sum(1).mean(), times[:, 1:].min(0).sum()
        parts = times[:, 0].mean() - inside, communication, inside - communication
        found.append({"targets": targets / steps, **dict(zip(PARTS, map(float, parts), strict=True))})
    return found


def _rate(row: dict[str, Any]) -> float:
    return row["targets"] / sum(row[part] for part in PARTS)


def _series(rows: list[dict[str, Any]]) -> dict[tuple[str, int], list[dict[str, Any]]]:
    series: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for row in rows:
        series.setdefault((row["kind"], row["first_items"]), []).append(row)
    return series


def scaling(results: dict[str, Any]) -> str:
    header = (
        "Scaling",
        "Items",
        "Batch",
        "Workers",
        "Targets/s",
        "Efficiency",
        *(f"{part}, ms" for part in PARTS),
    )
    lines = (
        [
            row["kind"], f"{row['items']:,}", f"{row['batch']:,}", row["workers"], f"{_rate(row):,.0f}",
            f"{_rate(row) / row['workers'] / (_rate(rows[0]) / rows[0]['workers']):.0%}",
            *(f"{1000 * row[part]:.1f}" for part in PARTS),
        ]
        for rows in _series(results["rows"]).values()
        for row in rows
    )  # fmt: skip
    return f"{pages.table(header, lines)}\n\nEach worker: {results['worker']}."


def _plot(rows: list[dict[str, Any]]) -> Figure:
    figure, series = Figure((11, 4), layout="constrained"), _series(rows)
    speed, split = figure.subplots(1, 2, width_ratios=(2, 3))
    for (kind, items), some in series.items():
        gains = [_rate(row) / _rate(some[0]) * some[0]["workers"] for row in some]
        speed.plot(
            [row["workers"] for row in some],
            gains,
            "o-" if kind == "strong" else "s--",
            label=f"{kind}, {items:,} items",
        )
    workers = sorted({row["workers"] for row in rows})
    speed.plot(workers, workers, ":", color="0.5", label="ideal")
    speed.set(xlabel="workers", ylabel="speed, in single workers", xticks=workers)
    speed.legend(frameon=False)
    rows = [row for some in series.values() for row in some]
    names, left = (
        [f"{row['kind']}, {row['items']:,} items, {row['workers']} w." for row in rows],
        np.zeros(len(rows)),
    )
    for part in PARTS:
        split.barh(
            range(len(rows)), widths := np.array([1000 * row[part] for row in rows]), left=left, label=part
        )
        left += widths
    split.set(
        xlabel="milliseconds of a step",
        yticks=range(len(rows)),
        yticklabels=names,
        ylim=(len(rows) - 0.5, -0.5),
    )
    figure.legend(*split.get_legend_handles_labels(), frameon=False, loc="outside upper right", ncols=3)
    return figure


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
    out, counts, rows = files.locate(args.out), sorted(set(args.workers)), []
    run, threads = Run(out / "launch"), None
    files.write_json(run.manifest, {})
    from benchmarks import scaling  # workers cannot import a function of `__main__`

    for workers in reversed(counts):  # every worker gets as many threads as it can in the largest team
        cases = {
            (kind, items): (items * scale // counts[0], args.batch * scale // counts[0])
            for kind, scale in (("strong", counts[0]), ("weak", workers))
            for items in args.items
        }
        distinct = list(dict.fromkeys(cases.values()))
        with worker_group(run, workers, "auto", cluster_address(args.address)) as launch:
            threads, device = threads or launch.worker_spec.threads, launch.worker_spec.device
            found = launch(scaling.measure, cases=distinct, steps=args.steps, threads=threads)
        rows[:0] = [
            {"kind": kind, "first_items": first, "items": case[0], "batch": case[1], "workers": workers}
            | found[distinct.index(case)]
            for (kind, first), case in cases.items()
        ]
    results = {
        "rows": rows,
        "worker": f"{'a GPU and ' * (device == 'cuda')}{threads} CPU thread{'s' * (threads > 1)}",
    }
    files.write_json(out / "scaling.json", results)
    with files.atomic(out / "scaling.md") as draft:
        draft.write_text(scaling(results) + "\n")
    with files.atomic(out / "scaling.png") as draft:
        _plot(rows).savefig(draft, format="png", dpi=100)
    files.remove(run.path)
    print(scaling(results))


if __name__ == "__main__":
    main()
