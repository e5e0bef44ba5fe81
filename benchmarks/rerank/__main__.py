"""Measure the reranker beside its controls, and write the tables in docs/rerank.md.

Each result is kept as JSON in the work folder, so the same command continues where it stopped.
"""

import functools
import itertools
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.pages import read_results
from benchmarks.rerank import controls, measures, movielens, report, sogou
from benchmarks.suite import Job, run_suite
from benchmarks.timing import ROOT

LOGS = {"movielens": (movielens.load, {"rerank.split": "last"}), "sogou": (sogou.load, {})}
SORTERS = {"prm": controls.Prm, "pointwise": controls.Pointwise}
VARIANTS = {"dcdr": {}, "token": {"rerank.operation": "token"}, "untaught": {"rerank.lessons": 0}}
SPACE = {
    "model.dim": (16, 32, 64),
    "model.layers": (1, 2),
    "model.heads": (1, 2),
    "model.dropout": (0.1, 0.3),
    "train.lr": (0.001, 0.004),
    "train.table_lr": (0.02, 0.05, 0.1),
}
TRIALS = 12


def trials() -> list[dict[str, Any]]:
    """The reranker's own defaults, and draws from the space that always read the starting position."""
    drawn = random.Random(0).sample(list(itertools.product(*SPACE.values())), TRIALS - 1)
    return [{}, *(dict(zip(SPACE, values, strict=True)) | {"rerank.use_rank": True} for values in drawn)]


def jobs(data: Path, work: Path) -> Iterator[Job]:
    results = work / "rerank"
    for seed in report.SEEDS:
        yield f"generated/dcdr/{seed}", partial(measures.generated, 6, 6, {"seed": seed})
    for name, (load, common) in LOGS.items():
        lists = functools.cache(partial(load, data))
        yield f"{name}/start/0", partial(measures.unlearned, lists, common)
        for seed, (variant, changes) in itertools.product(report.SEEDS, VARIANTS.items()):
            yield (
                f"{name}/{variant}/{seed}",
                partial(measures.logged, lists, common | changes | {"seed": seed}),
            )
        for sorter, kind in SORTERS.items():
            for number, changes in enumerate(trials()):
                yield (
                    f"{name}/tuning-{sorter}/{number}",
                    partial(measures.trial, lists, common | changes, kind),
                )
            if tried := read_results(results / name / f"tuning-{sorter}"):
                best = max(tried.values(), key=lambda trial: trial["validation"]["ndcg@10"])["changes"]
                for seed in report.SEEDS:
                    yield (
                        f"{name}/{sorter}/{seed}",
                        partial(measures.logged, lists, best | {"seed": seed}, kind),
                    )
    for seed in report.SEEDS:
        yield (
            f"generated/untaught/{seed}",
            partial(measures.generated, 6, 6, VARIANTS["untaught"] | {"seed": seed}),
        )
        yield f"generated/prm/{seed}", partial(measures.generated, 6, 6, {"seed": seed}, controls.Prm)
        yield f"chosen/dcdr/{seed}", partial(measures.generated, 4, 8, {"seed": seed})
    yield "long/dcdr/0", partial(measures.generated, 20, 20, {})


def write(folder: Path) -> None:
    report.write(read_results(folder), ROOT / "docs" / "rerank.md")


if __name__ == "__main__":
    run_suite("benchmarks.rerank", __doc__, "rerank", jobs, write)
