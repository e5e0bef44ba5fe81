"""Measure the reranker beside its controls, and write the tables in docs/rerank.md.

Each result is kept as JSON in the work folder, so the same command continues where it stopped.
"""

import functools
import itertools
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.pages import read_results
from benchmarks.rerank import controls, measures, movielens, report, sogou
from benchmarks.suite import Job, run_suite
from benchmarks.timing import ROOT

RESULTS = "rerank"  # in the work folder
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


def trials() -> list[measures.Changes]:
    """The reranker's own defaults, and draws from the space that always read the starting position."""
    drawn = random.Random(0).sample(list(itertools.product(*SPACE.values())), TRIALS - 1)
    others = [dict(zip(SPACE, values, strict=True)) | {"rerank.use_rank": True} for values in drawn]
    return [{}, *others]


def _jobs_on_log(name: str, data: Path, results: Path) -> Iterator[Job]:
    load, common = LOGS[name]
    lists = functools.cache(partial(load, data))
    yield f"{name}/start/0", partial(measures.unlearned, lists, common)
    for seed in report.SEEDS:
        for variant, changes in VARIANTS.items():
            settings = common | changes | {"seed": seed}
            yield f"{name}/{variant}/{seed}", partial(measures.logged, lists, settings)
    for sorter, model_class in SORTERS.items():
        tuning = f"{name}/tuning-{sorter}"
        for number, changes in enumerate(trials()):
            yield f"{tuning}/{number}", partial(measures.trial, lists, common | changes, model_class)
        # Jobs run as they are yielded, so the trials' results exist by now, unless `--only` skipped them.
        tried = read_results(results / tuning).values()
        if not tried:
            continue
        best = max(tried, key=lambda trial: trial["validation"][controls.WATCHED])
        for seed in report.SEEDS:
            settings = best["changes"] | {"seed": seed}
            yield f"{name}/{sorter}/{seed}", partial(measures.logged, lists, settings, model_class)


def _jobs_on_generated_lists() -> Iterator[Job]:
    six = partial(measures.generated, 6, 6)
    for seed in report.SEEDS:
        seeded = {"seed": seed}
        yield f"generated/dcdr/{seed}", partial(six, seeded)
        yield f"generated/untaught/{seed}", partial(six, VARIANTS["untaught"] | seeded)
        yield f"generated/prm/{seed}", partial(six, seeded, controls.Prm)
        yield f"chosen/dcdr/{seed}", partial(measures.generated, 4, 8, seeded)
    yield "long/dcdr/0", partial(measures.generated, 20, 20, {})


def jobs(data: Path, work: Path) -> Iterator[Job]:
    yield from _jobs_on_generated_lists()
    for name in LOGS:
        yield from _jobs_on_log(name, data, work / RESULTS)


if __name__ == "__main__":
    run_suite("benchmarks.rerank", __doc__, RESULTS, jobs, partial(report.write, docs=ROOT / "docs"))
