"""What each command calls and prints. Imports wait until a command needs them, so that `--help` is quick."""

import argparse
import json
import shlex
from typing import Any

from distgrow.errors import UserError
from distgrow.storage.uris import without_secrets

COLUMNS = ("user_column", "item_column", "time_column", "time_format", "separator")
_FILTERS = (
    "rating_column",
    "min_rating",
    "event_column",
    "event_types",
    "drop_repeats",
    "min_user_events",
    "min_item_events",
)
_READING = ("valid", "test", "item_vectors", "vector_column", *COLUMNS, *_FILTERS)
_SWEEP = ("space", "trials", "seconds", "search", "pruning")
LIST_ROLES = ("list", "position", "item", "feedback", "user", "query", "score", "time")
_LISTS = ("history", "time_format", "separator", *(f"{role}_column" for role in LIST_ROLES))
_TRAINING = ("config", "workers", "address", "unfinished", *_READING)


def _changes(args: argparse.Namespace) -> dict[str, Any]:
    flags = {f"data.{name}": getattr(args, name, None) for name in ("split", "split_at", "keep_seen")}
    given = {key: value for key, value in flags.items() if value is not None}
    for pair in args.set:
        key, equals, given[key.strip()] = pair.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, not {pair!r}.")
    return given


def _options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _shown(name: str) -> str:
    """For the next command, without the credentials that a URI may hold."""
    return shlex.quote(without_secrets(name))


def demo(args: argparse.Namespace) -> None:
    from distgrow.demo import run_demo

    run_demo(args.out)


def prepare(args: argparse.Namespace) -> None:
    from distgrow import api

    summary = api.prepare(args.log, args.out, **_options(args, "address", *_READING))
    print(json.dumps(summary) if args.json else f"Next: distgrow train {_shown(args.out)} --out run")


def train(args: argparse.Namespace) -> None:
    from distgrow import api

    options = _options(args, "from_run", *_TRAINING)
    _print_training(api.fit(args.log, args.out, _changes(args), **options), "targets", {"hr@10", "ndcg@10"})
    print(f"Next: distgrow evaluate {_shown(args.out)}")


def _print_training(state: dict[str, Any], unit: str, metrics: set[str]) -> None:
    early = ", stopped early" if state["step"] < state["planned"] else ""
    rate = state["targets"] / state["seconds"]
    print(f"Trained {state['step']:,} steps in {state['seconds']:,.1f} s ({rate:,.0f} {unit}/s){early}.")
    if best := state["best"]:
        figures = ", ".join(f"{name.upper()} {best[name]:.4f}" for name in sorted(metrics))
        print(f"Best validation, at step {state['best_step']:,}: {figures}.")


def evaluate(args: argparse.Namespace) -> None:
    from distgrow import api
    from distgrow.reporting import console

    report = api.evaluate(args.run, **_options(args, "workers", "address", "unfinished"))
    if args.json:
        print(json.dumps(report))
    else:
        console.print_report(report)
        print(f"Next: distgrow recommend {_shown(args.run)} --all --out recommendations.parquet")


def recommend(args: argparse.Namespace) -> None:
    from distgrow import api

    options = _options(
        args,
        "users",
        "k",
        "history",
        "items",
        "exclude",
        "keep_seen",
        "rerank",
        "workers",
        "address",
        "unfinished",
        *COLUMNS,
    )
    print(f"Wrote {api.recommend(args.run, args.out, **options):,} recommendations to {_shown(args.out)}.")


def similar(args: argparse.Namespace) -> None:
    from distgrow import api
    from distgrow.storage.table_writer import check_name, write

    out = api.outputs.checked(args.out, [args.items])
    check_name(out)
    model = api.inference.load_recommender(args.run, None, args.unfinished, private=False)
    tables = model.stream_similar(args.items, args.k, **_options(args, "item_column", "separator"))
    print(f"Wrote {write(tables, out):,} similar items to {_shown(args.out)}.")


def export(args: argparse.Namespace) -> None:
    from distgrow import api
    from distgrow.storage.table_writer import write

    names = {"item": args.items, "user": args.users}
    wanted = {role: api.outputs.checked(name) for role, name in names.items() if name}
    if not wanted or not all(out.name.lower().endswith(".parquet") for out in wanted.values()):
        raise UserError("Give --items, --users or both, each with a file whose name ends in .parquet.")
    if len(wanted) == 2 and api.outputs.same(*wanted.values()):
        raise UserError("--items and --users name the same file, so one would be lost. Give each its own.")
    model = api.inference.load_recommender(args.run, None, args.unfinished, private=False)
    for role, out in wanted.items():
        rows = write(model.stream_vectors(role), out)
        print(f"Wrote {rows:,} {role} vectors to {_shown(names[role])}.")


def serve(args: argparse.Namespace) -> None:
    from distgrow.api.inference import load_recommender
    from distgrow.serving import app

    model = load_recommender(args.run, args.rerank, args.unfinished)
    app.serve(model, args.host, args.port, args.queue or app.MOST_WAITING)


def report(args: argparse.Namespace) -> None:
    from distgrow import api

    api.report(args.runs, args.out, unfinished=args.unfinished)
    print(f"Wrote {_shown(args.out)}.")


def tune(args: argparse.Namespace) -> None:
    from distgrow import api
    from distgrow.reporting import console

    options = _options(args, *_SWEEP, *_TRAINING)
    console.print_sweep(api.tune(args.log, args.out, _changes(args), **options))
    best = _shown(without_secrets(args.out).rstrip("/") + "/best")
    print(f"Next: distgrow recommend {best} --all --out recommendations.parquet")


def plan(args: argparse.Namespace) -> None:
    from distgrow import api
    from distgrow.reporting import console

    found = api.plan(
        args.data, _changes(args), **_options(args, "items", "events", "users", "workers", "config")
    )
    print(json.dumps(found)) if args.json else console.print_plan(found)


def settings(args: argparse.Namespace) -> None:
    from distgrow.config import reference

    print(reference())


def rerank_train(args: argparse.Namespace) -> None:
    from distgrow import api
    from distgrow.rerank.ordering import beats_start

    options = _options(args, "from_run", "unfinished", "config", "workers", "address", *_LISTS)
    state = api.fit_reranker(args.lists, args.out, _changes(args), **options)
    _print_training(state, "lists", {"ndcg@3"})
    start = f"the starting order on validation data, whose NDCG@3 is {state['best']['start_ndcg@3']:.4f}"
    print(
        f"It beats {start}."
        if beats_start(state["best"])
        else f"It does not beat {start}, so `apply` keeps that order."
    )
    print(f"Next: distgrow rerank evaluate {_shown(args.out)} TEST-LISTS")


def rerank_tune(args: argparse.Namespace) -> None:
    from distgrow import api
    from distgrow.reporting import console

    options = _options(
        args, "test", "from_run", "unfinished", "config", "workers", "address", *_SWEEP, *_LISTS
    )
    console.print_sweep(api.tune_reranker(args.lists, args.out, _changes(args), **options))


def rerank_evaluate(args: argparse.Namespace) -> None:
    from distgrow import api
    from distgrow.reporting import console

    found = api.inference.load_reranker(args.run, args.unfinished).evaluate(
        args.lists, **_options(args, *_LISTS)
    )
    print(json.dumps(found)) if args.json else console.print_list_report(found)


def rerank_apply(args: argparse.Namespace) -> None:
    from distgrow import api
    from distgrow.storage.table_writer import check_name, write

    out = api.outputs.checked(args.out, [args.lists, args.history])
    check_name(out)
    table = api.inference.load_reranker(args.run, args.unfinished).apply(
        args.lists, **_options(args, *_LISTS)
    )
    print(f"Wrote {write(iter([table]), out):,} rows to {out}.")
