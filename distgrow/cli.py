"""The command line: parse, call, print."""

import argparse
import io
import json
import shlex
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from distgrow.errors import UserError, WorkerError

_COLUMNS = ("user_column", "item_column", "time_column")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="distgrow", description="Train next-item recommenders on large catalogs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Any, about: str) -> argparse.ArgumentParser:
        added = commands.add_parser(action.__name__.strip("_"), help=about, description=about)
        added.set_defaults(action=action)
        return added

    demo = command(_demo, "Train on a generated shop with two workers, and show the result.")
    prepare = command(_prepare, "Read a log once, for many runs.")
    train = command(_train, "Train a model, or resume its training.")
    evaluate = command(_evaluate, "Score the held-out test events, beside two baselines.")
    recommend = command(_recommend, "Write each user's top items to a file.")
    plan = command(_plan, "Tell each worker's memory and traffic, before anything runs.")
    command(_settings, "List every setting, with its default.")

    demo.add_argument("--out", type=Path, default=Path("demo-run"), metavar="RUN", help="default: demo-run")
    for each, out in ((prepare, "DATA"), (train, "RUN")):
        each.add_argument(
            "log", nargs="+", metavar="LOG", help="files, folders, globs or URIs of events, or prepared data"
        )
        each.add_argument("--out", required=True, metavar=out, help="the folder to write")
        each.add_argument("--valid", metavar="FILE", help="your own validation events")
        each.add_argument("--test", metavar="FILE", help="your own test events")
    plan.add_argument("data", nargs="?", metavar="DATA", help="prepared data, in place of the numbers")
    for number, about in (("items", None), ("events", None), ("users", "default: one for 20 events")):
        plan.add_argument(f"--{number}", type=_count, metavar="N", help=about)
    plan.add_argument("--workers", type=_count, default=1, metavar="N")
    for each in (train, plan):
        each.add_argument("--config", metavar="FILE", help="settings as YAML")
        each.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="see `distgrow settings`"
        )
    train.add_argument("--split", help="default, leave-one-out, time, user or given")
    train.add_argument("--split-at", metavar="MOMENT", help="hold out every event after this time")
    for each in (evaluate, recommend):
        each.add_argument("run", metavar="RUN", help="a run folder")
    who = recommend.add_mutually_exclusive_group(required=True)
    who.add_argument("--all", action="store_true", help="every user of the training log")
    who.add_argument("--users", metavar="FILE", help="these users")
    who.add_argument("--history", nargs="+", metavar="LOG", help="the users of this log, known or new")
    recommend.add_argument("-k", type=int, default=10, help="items for each user (default: 10)")
    recommend.add_argument("--items", metavar="FILE", help="recommend only among these items")
    recommend.add_argument("--out", required=True, metavar="FILE", help="ends in .parquet or .csv")
    for each in (train, recommend):
        seen = each.add_mutually_exclusive_group()
        seen.add_argument(
            "--keep-seen", action="store_const", const=True, help="rank items that the user has seen"
        )
        seen.add_argument(
            "--drop-seen", action="store_const", const=False, dest="keep_seen", help="leave them out"
        )
    for each in (train, evaluate):
        each.add_argument("--workers", metavar="N", help="or MIN:MAX; default: what is fastest here")
    for each in (prepare, train, evaluate):
        each.add_argument("--address", help="a Ray cluster to use, such as `auto` or HOST:6379")
    for each in (prepare, train, recommend):
        for column in _COLUMNS:
            each.add_argument(f"--{column.replace('_', '-')}", metavar="NAME", help="or a position, from 1")
    for each in (prepare, evaluate, plan):
        each.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _count(text: str) -> int:
    """Such as 50000000, 50_000_000 or 5e7."""
    try:
        if float(text) % 1 == 0:
            return int(float(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")


def _changes(args: argparse.Namespace) -> dict[str, Any]:
    flags = {f"data.{name}": getattr(args, name, None) for name in ("split", "split_at", "keep_seen")}
    settings = {key: value for key, value in flags.items() if value is not None}
    for pair in args.set:
        key, equals, settings[key.strip()] = pair.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, not {pair!r}.")
    return settings


def _options(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _shown(name: str) -> str:
    """For the next command, without the credentials that a URI may hold."""
    from distgrow.remote import without_secrets

    return shlex.quote(without_secrets(name) if "://" in name else name)


def _demo(args: argparse.Namespace) -> None:
    from distgrow.demo import run_demo

    run_demo(args.out)


def _prepare(args: argparse.Namespace) -> None:
    from distgrow import api

    summary = api.prepare(args.log, args.out, **_options(args, "address", "valid", "test", *_COLUMNS))
    print(json.dumps(summary) if args.json else f"Next: distgrow train {_shown(args.out)} --out run")


def _train(args: argparse.Namespace) -> None:
    from distgrow import api

    options = _options(args, "config", "workers", "address", "valid", "test", *_COLUMNS)
    state = api.fit(args.log, args.out, _changes(args), **options)
    early = ", stopped early" if state["step"] < state["planned"] else ""
    rate = state["targets"] / state["seconds"]
    print(f"Trained {state['step']:,} steps in {state['seconds']:,.1f} s ({rate:,.0f} targets/s){early}.")
    if best := state["best"]:
        print(
            f"Best validation, at step {state['best_step']:,}: "
            f"HR@10 {best['hr@10']:.4f}, NDCG@10 {best['ndcg@10']:.4f}."
        )
    print(f"Next: distgrow evaluate {_shown(args.out)}")


def _evaluate(args: argparse.Namespace) -> None:
    from distgrow import api, console

    report = api.evaluate(args.run, workers=args.workers, address=args.address)
    if args.json:
        print(json.dumps(report))
    else:
        console.print_report(report)
        print(f"Next: distgrow recommend {_shown(args.run)} --all --out recommendations.parquet")


def _recommend(args: argparse.Namespace) -> None:
    from distgrow import api, files
    from distgrow.recommendation.writer import write

    tables = api.load(args.run).stream(
        args.users, args.k, **_options(args, "history", "items", "keep_seen", *_COLUMNS)
    )
    out = files.locate(args.out)
    print(f"Wrote {write(tables, out):,} recommendations to {out}.")


def _plan(args: argparse.Namespace) -> None:
    from distgrow import api, console

    plan = api.plan(
        args.data, _changes(args), **_options(args, "items", "events", "users", "workers", "config")
    )
    print(json.dumps(plan)) if args.json else console.print_plan(plan)


def _settings(args: argparse.Namespace) -> None:
    from distgrow.config import reference

    print(reference())


def run(arguments: list[str] | None = None) -> int:
    """The exit status: 0, 2 for a user's mistake, 1 for a failed worker, 130 when interrupted."""
    try:
        args = _parser().parse_args(arguments)
        args.action(args)
    except (UserError, OSError, WorkerError) as error:
        print(f"distgrow: {error}", file=sys.stderr)
        return 1 if isinstance(error, WorkerError) else 2
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        return 130
    return 0


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII locale has no ±
    sys.exit(run())
