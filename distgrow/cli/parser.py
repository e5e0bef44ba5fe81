"""The commands and their flags."""

import argparse
import re
from pathlib import Path
from typing import Any, NoReturn

from distgrow.cli import commands
from distgrow.errors import UserError

Parser = argparse.ArgumentParser


class _Parser(Parser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")


def _count(text: str) -> int:
    """Such as 50000000, 50_000_000 or 5e7."""
    try:
        if float(text) % 1 == 0:
            return int(float(text))
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")


def _duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90s, 30m or 2h")
    return float(match[1]) * {"m": 60, "h": 3600, "d": 86400}.get(match[2], 1)


def _command(group: Any, action: Any, about: str, *parts: Any) -> None:
    command: Parser = group.add_parser(action.__name__.removeprefix("rerank_"), help=about, description=about)
    command.set_defaults(action=action)
    for add in parts:
        add(command)


def _columns(command: Parser, roles: tuple[str, ...] = ("user", "item", "time")) -> None:
    for role in roles:
        command.add_argument(f"--{role}-column", metavar="NAME", help="or a position, from 1")
    command.add_argument("--time-format", metavar="FORM", help="day-first, month-first or a strptime pattern")
    _separator(command)


def _separator(command: Parser) -> None:
    command.add_argument("--separator", metavar="TEXT", help="of a text file, if it is not found")


def _unfinished(command: Parser) -> None:
    command.add_argument("--unfinished", action="store_true", help="take a run whose training has not ended")


def _filters(command: Parser) -> None:
    group = command.add_argument_group("filters")
    group.add_argument("--min-rating", type=float, metavar="X", help="keep events rated at least this")
    group.add_argument("--event-types", metavar="A,B", help="keep events of these types")
    for role in ("rating", "event"):
        group.add_argument(f"--{role}-column", metavar="NAME", help="where its name is not a usual one")
    group.add_argument(
        "--drop-repeats", action="store_const", const=True, help="keep a user's first event of each item"
    )
    for role in ("user", "item"):
        group.add_argument(f"--min-{role}-events", type=_count, metavar="N")


def _log(command: Parser) -> None:
    about = "files, folders, globs or URIs of events, or prepared data"
    command.add_argument("log", nargs="+", metavar="LOG", help=about)
    _folder(command)
    command.add_argument("--valid", metavar="FILE", help="your own validation events")
    command.add_argument("--test", metavar="FILE", help="your own test events")
    command.add_argument(
        "--item-vectors", metavar="FILE", help="vectors that describe items, such as text embeddings"
    )
    command.add_argument("--vector-column", metavar="NAME", help="if that file has several columns of lists")
    _columns(command)
    _filters(command)


def _run(command: Parser) -> None:
    command.add_argument("run", metavar="RUN", help="a run folder")
    _unfinished(command)


def _settings(command: Parser) -> None:
    command.add_argument("--config", metavar="FILE", help="settings as YAML")
    command.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="see `distgrow settings`"
    )


def _split(command: Parser) -> None:
    command.add_argument("--split", help="default, leave-one-out, time, user or given")
    command.add_argument("--split-at", metavar="MOMENT", help="hold out every event after this time")
    _seen(command)


def _seen(command: Parser) -> None:
    seen = command.add_mutually_exclusive_group()
    seen.add_argument(
        "--keep-seen", action="store_const", const=True, help="rank items that the user has seen"
    )
    seen.add_argument(
        "--drop-seen", action="store_const", const=False, dest="keep_seen", help="leave them out"
    )


def _address(command: Parser) -> None:
    command.add_argument("--address", help="a Ray cluster to use, such as `auto` or HOST:6379")


def _workers(command: Parser, about: str = "or MIN:MAX; default: what is fastest here") -> None:
    command.add_argument("--workers", metavar="N", help=about)
    _address(command)


def _json(command: Parser) -> None:
    command.add_argument("--json", action="store_true", help="print one JSON object")


def _demo(command: Parser) -> None:
    command.add_argument(
        "--out", type=Path, default=Path("demo-run"), metavar="RUN", help="default: demo-run"
    )


def _request(command: Parser) -> None:
    who = command.add_mutually_exclusive_group(required=True)
    who.add_argument("--all", action="store_true", help="every user of the training log")
    who.add_argument("--users", metavar="FILE", help="these users")
    who.add_argument("--history", nargs="+", metavar="LOG", help="the users of this log, known or new")
    command.add_argument("--items", metavar="FILE", help="recommend only among these items")
    command.add_argument("--exclude", metavar="FILE", help="never recommend these items")
    _listing(command)
    _workers(command, "shard the model over this many; default: this process")


def _listing(command: Parser) -> None:
    command.add_argument("-k", type=int, default=10, help="the length of a list (default: 10)")
    _file(command)


def _file(command: Parser) -> None:
    command.add_argument("--out", required=True, metavar="FILE", help="ends in .parquet or .csv")


def _folder(command: Parser) -> None:
    command.add_argument("--out", required=True, metavar="FOLDER", help="a path or a URI")


def _parent(command: Parser) -> None:
    command.add_argument(
        "--from", dest="from_run", metavar="RUN", help="go on from this run's model and events"
    )
    _unfinished(command)


def _alike(command: Parser) -> None:
    which = command.add_mutually_exclusive_group(required=True)
    which.add_argument("--all", action="store_true", help="every item")
    which.add_argument("--items", metavar="FILE", help="these items")
    command.add_argument("--item-column", metavar="NAME", help="or a position, from 1")
    _separator(command)


def _exports(command: Parser) -> None:
    for role in ("item", "user"):
        command.add_argument(f"--{role}s", metavar="FILE", help=f"where to write the {role}s' vectors")


def _server(command: Parser) -> None:
    command.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine alone")
    command.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    command.add_argument(
        "--queue", type=_count, metavar="N", help="lists that may wait before a 503 (default: 2048)"
    )


def _page(command: Parser) -> None:
    command.add_argument("runs", nargs="+", metavar="RUN")
    command.add_argument("--out", default="report.html", metavar="FILE", help="default: report.html")
    _unfinished(command)


def _sweep(command: Parser) -> None:
    command.add_argument("--space", metavar="FILE", help="YAML, or `paper`; default: around the defaults")
    command.add_argument("--trials", type=_count, metavar="N", help="default: 16, or the whole grid")
    command.add_argument(
        "--time", type=_duration, dest="seconds", metavar="TIME", help="such as 90s, 30m or 2h"
    )
    command.add_argument("--search", default="optuna", help="optuna (default), random or grid")
    command.add_argument(
        "--no-pruning", action="store_false", dest="pruning", help="run every trial to its end"
    )
    _workers(command, "of each trial (default: 1)")


def _sizes(command: Parser) -> None:
    command.add_argument("data", nargs="?", metavar="DATA", help="prepared data, in place of the numbers")
    for number, about in (("items", None), ("events", None), ("users", "default: one for 20 events")):
        command.add_argument(f"--{number}", type=_count, metavar="N", help=about)
    command.add_argument("--workers", type=_count, default=1, metavar="N")


def _lists(command: Parser) -> None:
    command.add_argument(
        "lists", nargs="+", metavar="LISTS", help="rows of list_id, position, item and clicked"
    )
    command.add_argument("--history", nargs="+", metavar="LOG", help="the users' earlier events")
    _columns(command, commands.LIST_ROLES)


def _stage(command: Parser) -> None:
    command.add_argument(
        "--from", dest="from_run", metavar="RUN", help="a recommender, for its item vectors and scores"
    )
    _unfinished(command)


def _tested(command: Parser) -> None:
    command.add_argument("--test", metavar="LISTS", help="lists to evaluate the winner on")


def _second_stage(command: Parser) -> None:
    command.add_argument("--rerank", metavar="RUN", help="a reranker that orders each list")


def parser() -> Parser:
    whole = _Parser(prog="distgrow", description="Train next-item recommenders on large catalogs.")
    verbs = whole.add_subparsers(required=True, metavar="COMMAND")
    for action, about, *parts in (
        (commands.demo, "Train on a generated shop with two workers, and show the result.", _demo),
        (commands.prepare, "Read a log once, for many runs.", _log, _address, _json),
        (
            commands.train,
            "Train a model, or resume its training.",
            _log,
            _parent,
            _settings,
            _split,
            _workers,
        ),
        (commands.evaluate, "Score the held-out test events, beside two baselines.", _run, _workers, _json),
        (
            commands.recommend,
            "Write each user's top items to a file.",
            _run,
            _request,
            _second_stage,
            _seen,
            _columns,
        ),
        (commands.similar, "Write each item's most similar items to a file.", _run, _alike, _listing),
        (commands.export, "Write the items' or the users' vectors as Parquet.", _run, _exports),
        (commands.serve, "Answer requests for recommendations over HTTP.", _run, _server, _second_stage),
        (commands.report, "Write one HTML page about one or more runs.", _page),
        (commands.tune, "Sweep settings, or resume a sweep.", _log, _sweep, _settings, _split, _unfinished),
        (
            commands.plan,
            "Tell each worker's memory and traffic, before anything runs.",
            _sizes,
            _settings,
            _json,
        ),
        (commands.settings, "List every setting, with its default."),
    ):
        _command(verbs, action, about, *parts)
    about = "Order short lists with DCDR."
    reranking = verbs.add_parser("rerank", help=about, description=about).add_subparsers(
        required=True, metavar="COMMAND"
    )
    for action, about, *parts in (
        (
            commands.rerank_train,
            "Train a reranker on logged lists.",
            _lists,
            _folder,
            _stage,
            _settings,
            _workers,
        ),
        (
            commands.rerank_tune,
            "Sweep a reranker's settings.",
            _lists,
            _folder,
            _stage,
            _tested,
            _sweep,
            _settings,
        ),
        (commands.rerank_evaluate, "Score its order of lists against their own.", _run, _lists, _json),
        (commands.rerank_apply, "Write lists in its order.", _run, _lists, _file),
    ):
        _command(reranking, action, about, *parts)
    return whole
