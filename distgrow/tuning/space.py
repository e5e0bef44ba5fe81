"""What a sweep may vary. In YAML a setting has a list of values, a range, or one value for every trial."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from distgrow.config import DECLARED, Settings, check_limits, parse
from distgrow.errors import UserError
from distgrow.storage import files
from distgrow.storage.settings_files import read_yaml

# These change no weight, so each trial tries all their combinations on its trained model.
RANKING_ONLY = ("fading.guidance", "fading.steps", "fading.ranking")
MOST_COMBINATIONS = 100_000
# Table 5 of the paper, for its hybrid model.
PAPER = {
    "model.head": "ratio",
    "model.memory": False,
    "fading.kind": "hybrid",
    "fading.ranking": "chain",
    "train.lr": [1e-2, 1e-3, 1e-4, 1e-5],
    "model.dim": [128, 256, 512],
    "fading.non_preference": [0.05, 0.1, 0.15, 0.2, 0.25, 0.3],
    "fading.item_share": [0.9, 0.99, 0.999, 0.9999, 0.99999],
    "fading.steps": [5, 10, 20, 30, 40],
    "fading.guidance": [0, 1, 2, 5, 10],
}
_RANGE_KEYS = {"low", "high", "log"}
_GRID_POINTS = 5  # of a range
_CHOOSE_EVENTS = ("data.", "rerank.split", "rerank.positive")  # prefixes of settings


class Range(TypedDict):
    """The numbers from `low` to `high`, both included. If the ends are whole, so are all."""

    low: float
    high: float
    log: bool  # whether they are spread evenly on a logarithmic scale


Values = list[Any] | Range  # what one setting may be
Point = dict[str, Any]  # one value for each of some settings, by dotted name


@dataclass(frozen=True)
class Space:
    """The settings that a sweep fixes for all trials, and those that it varies."""

    fixed: Point
    varied: dict[str, Values]

    @property
    def trained(self) -> dict[str, Values]:
        """The varied settings that change weights. A trial is one point of these."""
        return {key: values for key, values in self.varied.items() if key not in RANKING_ONLY}

    @property
    def rankings(self) -> list[Point]:
        """All combinations of the varied settings that change no weight."""
        ranking = {key: values for key, values in self.varied.items() if key in RANKING_ONLY}
        return grid(ranking) if ranking else []

    @property
    def size(self) -> float:
        """The number of trials' points. It is infinite with a range of real numbers."""
        return math.prod(_count(values) for values in self.trained.values())

    def point_of(self, settings: Mapping[str, Any]) -> Point:
        return {key: settings[key] for key in self.trained}

    def contains(self, point: Point) -> bool:
        return all(_includes(values, point[key]) for key, values in self.trained.items())

    def check(self, base: Settings, items: int | None) -> None:
        """Each value must go with `base`, the first trial's settings. A reranker has no `items`."""
        for key, values in self.varied.items():
            if key.startswith(_CHOOSE_EVENTS):
                raise UserError(f"{key} cannot be varied: all trials are judged on the same events.")
            for value in _grid_values(values):
                check_limits({key: value})
                clusters = base.updated({key: value}).fading.rank
                if items is not None and clusters > items:
                    raise UserError(
                        f"fading.rank may be {clusters:,}, but the catalog has only {items:,} items."
                    )
        heads = self.varied.get("model.head", [base.model.head])
        if self.rankings and "ratio" not in heads:
            idle = next(key for key in self.varied if key in RANKING_ONLY)
            raise UserError(f"{idle} changes nothing but the ratio head. Add model.head: ratio.")


def is_whole(values: Range) -> bool:
    return isinstance(values["low"], int)


def _count(values: Values) -> float:
    if isinstance(values, list):
        return len(values)
    return values["high"] - values["low"] + 1 if is_whole(values) else math.inf


def _includes(values: Values, value: Any) -> bool:
    if isinstance(values, list):
        return value in values
    return value is not None and bool(values["low"] <= value <= values["high"])


def _grid_values(values: Values) -> list[Any]:
    if isinstance(values, list):
        return values
    spread = np.geomspace if values["log"] else np.linspace
    points = spread(values["low"], values["high"], _GRID_POINTS).tolist()
    if is_whole(values):
        points = [round(point) for point in points]
    return list(dict.fromkeys(points))


def grid(varied: Mapping[str, Values]) -> list[Point]:
    choices = [_grid_values(values) for values in varied.values()]
    if math.prod(map(len, choices)) > MOST_COMBINATIONS:
        raise UserError(f"The grid has over {MOST_COMBINATIONS:,} points. Give a smaller --space.")
    return [dict(zip(varied, point, strict=True)) for point in itertools.product(*choices)]


def read_space(given: files.PathOrUri | Mapping[str, Any]) -> Space:
    """The space that is named `paper`, or is in a YAML file, or has this content."""
    if isinstance(given, Mapping):
        content = given
    elif given == "paper":
        content = PAPER
    else:
        content = read_yaml(given)

    fixed: Point = {}
    varied: dict[str, Values] = {}
    for key, values in _leaves(content):
        if isinstance(values, Mapping):
            varied[key] = _parse_range(key, values)
        elif isinstance(values, list | tuple):
            varied[key] = _parse_choices(key, list(values))
        else:
            fixed[key] = parse(key, values)
    if not varied:
        raise UserError("The space varies nothing. Give a setting a list, or `low` and `high`.")
    return Space(fixed, varied)


def _leaves(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted names with their values. A mapping is either a group of settings or a range."""
    for name, value in nested.items():
        key = f"{prefix}{name}"
        is_group = isinstance(value, Mapping) and key not in DECLARED and _RANGE_KEYS.isdisjoint(value)
        if is_group:
            yield from _leaves(value, f"{key}.")
        else:
            yield key, value


def _parse_choices(key: str, values: list[Any]) -> list[Any]:
    choices = list(dict.fromkeys(parse(key, value) for value in values))
    if not choices or None in choices:
        raise UserError(f"{key} needs a list of values, without `auto`.")
    return choices


def _parse_range(key: str, given: Mapping[str, Any]) -> Range:
    if not {"low", "high"} <= set(given) <= _RANGE_KEYS:
        found = ", ".join(map(str, given))
        raise UserError(f"A range of {key} has `low`, `high` and perhaps `log`, not {found}.")
    low = parse(key, given["low"])
    high = parse(key, given["high"])
    log = given.get("log", False)
    are_numbers = {type(low), type(high)} <= {int, float}  # a bool would pass `isinstance`
    if not are_numbers or not isinstance(log, bool):
        raise UserError(
            f"A range of {key} needs numbers, and `log` true or false. Give a list of other values."
        )
    if low >= high or (log and low <= 0):
        raise UserError(f"A range of {key} needs `low` below `high`, and above zero if it is `log`.")
    return Range(low=low, high=high, log=log)


def default_space(base: Settings, items: int | None, given: Mapping[str, Any]) -> Space:
    """A space around `base`, without the settings that the user has `given`. A reranker has no `items`."""
    model = base.model
    train = base.train
    varied: dict[str, Values] = {
        "train.lr": _around(train.lr, below=3, above=3),
        "train.table_lr": _around(train.table_lr, below=2.5, above=2.5),
        "model.dropout": Range(
            low=max(0.0, model.dropout - 0.2), high=min(0.9, model.dropout + 0.2), log=False
        ),
        "model.dim": [model.dim, 2 * model.dim],
        "model.layers": sorted({1, 2, model.layers}),
    }
    if items is None:
        varied["rerank.beta"] = Range(low=0.1, high=0.5, log=False)
    else:
        clusters = base.fading.rank
        varied["train.table_decay"] = _around(train.table_decay, below=3, above=4)
        varied["model.cluster_input"] = Range(low=0.0, high=1.0, log=False)
        varied["model.convolution"] = [0, 2]
        varied["fading.rank"] = sorted({max(1, clusters // 2), clusters, min(items, 2 * clusters)})
    if model.head == "ratio":
        varied["fading.guidance"] = [1.0, 2.0, 5.0]
        varied["fading.non_preference"] = [0.1, 0.2]
    return Space({}, {key: values for key, values in varied.items() if key not in given})


def _around(value: float, below: float, above: float) -> Values:
    """From `value / below` to `value * above`. Zero stays zero."""
    if not value:
        return [value]
    return Range(low=value / below, high=value * above, log=True)
