"""The commands. Each calls its Python twin and prints the result.

A function's signature is its command line, and its docstring is its help: see `parser`. The twins are
imported at first use, so that `--help` starts at once.
"""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

import distgrow
from distgrow.errors import UserError
from distgrow.options.commands import (
    DEFAULT_REPORT,
    EvaluateOptions,
    ExportOptions,
    KeepSeen,
    PlanOptions,
    PrepareOptions,
    RecommendOptions,
    RunOptions,
    ServeOptions,
    SimilarOptions,
    TrainOptions,
    TrainRerankerOptions,
    TuneOptions,
    TuneRerankerOptions,
    UseRerankerOptions,
)
from distgrow.options.flags import Flag, Switch
from distgrow.storage.uris import without_secrets

if TYPE_CHECKING:
    from distgrow.training.loop import TrainResult

# What the Python functions take by position, or have no use for.
Logs = Annotated[
    list[str], Flag("files, folders, globs or URIs of events, or prepared data", "LOG", many=True)
]
Lists = Annotated[list[str], Flag("rows of list_id, position, item and clicked", "LISTS", many=True)]
Run = Annotated[str, Flag("a run folder", "RUN")]
OutFolder = Annotated[str, Flag("a path or a URI", "FOLDER")]
OutFile = Annotated[str, Flag("ends in .parquet or .csv", "FILE")]
AsJson = Annotated[bool, Switch("print one JSON object", name="--json")]

# Flags that become the Python functions' `settings`.
Assignments = Annotated[
    list[str] | None, Flag("see `distgrow settings`", "KEY=VALUE", name="--set", repeated=True)
]
Split = Annotated[str | None, Flag("default, leave-one-out, time, user or given", "SPLIT")]
SplitAt = Annotated[str | None, Flag("hold out every event after this time", "MOMENT")]


def demo(*, out: Annotated[Path, Flag("the run's folder", "RUN", parse=Path)] = Path("demo-run")) -> None:
    """Train on a generated shop with two workers, and show the result."""
    from distgrow.demo import run_demo

    run_demo(out)


def prepare(log: Logs, *, out: OutFolder, as_json: AsJson = False, **options: Unpack[PrepareOptions]) -> None:
    """Read a log once, for many runs."""
    summary = distgrow.prepare(log, out, **options)
    if as_json:
        print(json.dumps(summary))
    else:
        print(f"Next: distgrow train {_shown(out)} --out run")


def train(
    log: Logs,
    *,
    out: OutFolder,
    assignments: Assignments = None,
    split: Split = None,
    split_at: SplitAt = None,
    keep_seen: KeepSeen = None,
    **options: Unpack[TrainOptions],
) -> None:
    """Train a model, or resume its training."""
    changes = _settings(assignments, split=split, split_at=split_at, keep_seen=keep_seen)
    state = distgrow.fit(log, out, changes, **options)
    _print_training(state, "targets", ["hr@10", "ndcg@10"])
    print(f"Next: distgrow evaluate {_shown(out)}")


def evaluate(run: Run, *, as_json: AsJson = False, **options: Unpack[EvaluateOptions]) -> None:
    """Score the held-out events, or later ones, beside simple rules."""
    from distgrow.reporting import console

    result = distgrow.evaluate(run, **options)
    if as_json:
        print(json.dumps(result))
    else:
        console.print_report(result)
        if options.get("per_user"):
            print(f"Wrote {result['period']['users']:,} rows to {_shown(str(options['per_user']))}.")
        print(f"Next: distgrow recommend {_shown(run)} --all --out recommendations.parquet")


def recommend(
    run: Run,
    *,
    out: OutFile,
    all: Annotated[bool, Switch("for every user of the training log", exclusive=True)] = False,
    **options: Unpack[RecommendOptions],
) -> None:
    """Write each user's top items to a file."""
    rows = distgrow.recommend(run, out, **options)
    print(f"Wrote {rows:,} recommendations to {_shown(out)}.")


def similar(
    run: Run,
    *,
    out: OutFile,
    all: Annotated[bool, Switch("for every item", exclusive=True)] = False,
    **options: Unpack[SimilarOptions],
) -> None:
    """Write each item's most similar items to a file."""
    rows = distgrow.similar(run, out, **options)
    print(f"Wrote {rows:,} similar items to {_shown(out)}.")


def export(run: Run, **options: Unpack[ExportOptions]) -> None:
    """Write the items' or the users' vectors as Parquet."""
    rows = distgrow.export(run, **options)
    if "items" in rows:
        print(f"Wrote {rows['items']:,} item vectors to {_shown(options['items'])}.")
    if "users" in rows:
        print(f"Wrote {rows['users']:,} user vectors to {_shown(options['users'])}.")


def serve(run: Run, **options: Unpack[ServeOptions]) -> None:
    """Answer requests for recommendations over HTTP."""
    distgrow.serve(run, **options)


def report(
    runs: Annotated[list[str], Flag("run folders", "RUN", many=True)],
    *,
    out: Annotated[str, Flag("ends in .html", "FILE")] = DEFAULT_REPORT,
    **options: Unpack[RunOptions],
) -> None:
    """Write one HTML page about one or more runs."""
    distgrow.report(runs, out, **options)
    print(f"Wrote {_shown(out)}.")


def tune(
    log: Logs,
    *,
    out: OutFolder,
    assignments: Assignments = None,
    split: Split = None,
    split_at: SplitAt = None,
    keep_seen: KeepSeen = None,
    **options: Unpack[TuneOptions],
) -> None:
    """Sweep settings, or resume a sweep."""
    from distgrow.reporting import console

    changes = _settings(assignments, split=split, split_at=split_at, keep_seen=keep_seen)
    console.print_sweep(distgrow.tune(log, out, changes, **options))
    best = without_secrets(out).rstrip("/") + "/best"
    print(f"Next: distgrow recommend {_shown(best)} --all --out recommendations.parquet")


def plan(
    data: Annotated[str | None, Flag("prepared data, in place of the numbers", "DATA")] = None,
    *,
    assignments: Assignments = None,
    as_json: AsJson = False,
    **options: Unpack[PlanOptions],
) -> None:
    """Tell each worker's memory and traffic, before anything runs."""
    from distgrow.reporting import console

    estimate = distgrow.plan(data, _settings(assignments), **options)
    if as_json:
        print(json.dumps(estimate))
    else:
        console.print_plan(estimate)


def settings() -> None:
    """List every setting, with its default."""
    from distgrow.config import reference

    print(reference())


def rerank_train(
    lists: Lists, *, out: OutFolder, assignments: Assignments = None, **options: Unpack[TrainRerankerOptions]
) -> None:
    """Train a reranker on logged lists."""
    state = distgrow.fit_reranker(lists, out, _settings(assignments), **options)
    _print_training(state, "lists", ["ndcg@3"])

    from distgrow.rerank.ordering import beats_start

    start = f"the starting order on validation data, whose NDCG@3 is {state['best']['start_ndcg@3']:.4f}"
    if beats_start(state["best"]):
        print(f"It beats {start}.")
    else:
        print(f"It does not beat {start}, so `apply` keeps that order.")
    print(f"Next: distgrow rerank evaluate {_shown(out)} TEST-LISTS")


def rerank_tune(
    lists: Lists, *, out: OutFolder, assignments: Assignments = None, **options: Unpack[TuneRerankerOptions]
) -> None:
    """Sweep a reranker's settings."""
    from distgrow.reporting import console

    console.print_sweep(distgrow.tune_reranker(lists, out, _settings(assignments), **options))


def rerank_evaluate(
    run: Run, lists: Lists, *, as_json: AsJson = False, **options: Unpack[UseRerankerOptions]
) -> None:
    """Score a reranker's order of lists against their starting order."""
    from distgrow.reporting import console

    result = distgrow.evaluate_reranker(run, lists, **options)
    if as_json:
        print(json.dumps(result))
    else:
        console.print_list_report(result)


def rerank_apply(run: Run, lists: Lists, *, out: OutFile, **options: Unpack[UseRerankerOptions]) -> None:
    """Write lists in a reranker's order."""
    rows = distgrow.apply_reranker(run, lists, out, **options)
    print(f"Wrote {rows:,} rows to {_shown(out)}.")


COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "prepare": prepare,
    "train": train,
    "evaluate": evaluate,
    "recommend": recommend,
    "similar": similar,
    "export": export,
    "serve": serve,
    "report": report,
    "tune": tune,
    "plan": plan,
    "settings": settings,
}
RERANK_COMMANDS: dict[str, Callable[..., None]] = {
    "train": rerank_train,
    "tune": rerank_tune,
    "evaluate": rerank_evaluate,
    "apply": rerank_apply,
}


def _settings(assignments: list[str] | None, **data_flags: str | bool | None) -> dict[str, object]:
    """The settings of each `--set KEY=VALUE`, and of the flags that stand for one in the group `data`."""
    changes: dict[str, object] = {}
    for name, value in data_flags.items():
        if value is not None:
            changes[f"data.{name}"] = value
    for assignment in assignments or []:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, not {assignment!r}.")
        changes[key.strip()] = text
    return changes


def _shown(name: object) -> str:
    """A path or URI as the next command would take it, without the credentials that a URI may hold."""
    return shlex.quote(without_secrets(str(name)))


def _print_training(state: "TrainResult", unit: str, metrics: list[str]) -> None:
    early = ", stopped early" if state["step"] < state["planned"] else ""
    rate = state["targets"] / state["seconds"]
    print(f"Trained {state['step']:,} steps in {state['seconds']:,.1f} s ({rate:,.0f} {unit}/s){early}.")
    if state["best"]:
        figures = ", ".join(f"{name.upper()} {state['best'][name]:.4f}" for name in metrics)
        print(f"Best validation, at step {state['best_step']:,}: {figures}.")
