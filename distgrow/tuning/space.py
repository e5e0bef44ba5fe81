"""What a sweep may vary. In YAML a setting has a list of values, a range, or one value for every trial."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from distgrow.config import DECLARED, Settings, check_limits, parse
from distgrow.errors import UserError
from distgrow.storage import files
from distgrow.storage.settings_files import read_yaml

# These change no weight, so each trial tries all their combinations on its trained model.
RANKING_ONLY = ("fading.guidance", "fading.steps", "fading.ranking")
_RANGE = {"low", "high", "log"}
_POINTS = 5  # of a range, where it has to be listed
MOST_COMBINATIONS = 100_000
# Table 5 of the paper, for its hybrid model.
PAPER = {
    "model.head": "ratio", "model.memory": False, "fading.kind": "hybrid", "fading.ranking": "chain",
    "train.lr": [1e-2, 1e-3, 1e-4, 1e-5], "model.dim": [128, 256, 512],
    "fading.non_preference": [0.05, 0.1, 0.15, 0.2, 0.25, 0.3],
    "fading.item_share": [0.9, 0.99, 0.999, 0.9999, 0.99999],
    "fading.steps": [5, 10, 20, 30, 40], "fading.guidance": [0, 1, 2, 5, 10],
}  # fmt: skip
Values = list[Any] | dict[str, Any]  # choices, or `low`, `high` and `log`


@dataclass(frozen=True)
class Space:
    fixed: dict[str, Any]
    varied: dict[str, Values]

    @property
    def trained(self) -> dict[str, Values]:
        return {key: values for key, values in self.varied.items() if key not in RANKING_ONLY}

    @property
    def rankings(self) -> list[dict[str, Any]]:
        ranking = {key: values for key, values in self.varied.items() if key in RANKING_ONLY}
        return grid(ranking) if ranking else []

    def check(self, base: Settings, items: int | None) -> None:
        """Each value must go with the first trial's other settings."""
        for key, values in self.varied.items():
            if key.startswith(("data.", "rerank.split", "rerank.positive")):
                raise UserError(f"{key} cannot be varied: all trials are judged on the same events.")
            for value in listed(values):
                check_limits({key: value})
                if (base.updated({key: value}).fading.rank or 0) > (items or 0):
                    raise UserError(
                        f"fading.rank may be {value:,}, but the catalog has only {items:,} items."
                    )
        heads = self.varied.get("model.head", [base.model.head])
        if self.rankings and "ratio" not in heads:
            idle = next(key for key in self.varied if key in RANKING_ONLY)
            raise UserError(f"{idle} changes nothing but the ratio head. Add model.head: ratio.")


def listed(values: Values) -> list[Any]:
    if isinstance(values, list):
        return values
    points = (np.geomspace if values["log"] else np.linspace)(values["low"], values["high"], _POINTS)
    return list(dict.fromkeys(round(x) if isinstance(values["low"], int) else x for x in points.tolist()))


def grid(varied: Mapping[str, Values]) -> list[dict[str, Any]]:
    choices = [listed(values) for values in varied.values()]
    if np.prod(list(map(len, choices)), dtype=float) > MOST_COMBINATIONS:
        raise UserError(f"The grid has over {MOST_COMBINATIONS:,} points. Give a smaller --space.")
    return [dict(zip(varied, point, strict=True)) for point in itertools.product(*choices)]


def read_space(given: files.PathOrUri | Mapping[str, Any]) -> Space:
    """`paper`, a YAML file, or its content."""
    content = given if isinstance(given, Mapping) else PAPER if given == "paper" else read_yaml(given)
    fixed, varied = {}, {}
    for key, values in _leaves(content):
        if isinstance(values, list | tuple | Mapping):
            varied[key] = _checked(key, values)
        else:
            fixed[key] = parse(key, values)
    if not varied:
        raise UserError("The space varies nothing. Give a setting a list, or `low` and `high`.")
    return Space(fixed, varied)


def _leaves(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in nested.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in DECLARED and not _RANGE & set(value):
            yield from _leaves(value, f"{key}.")
        else:
            yield key, value


def _checked(key: str, values: Any) -> Values:
    if not isinstance(values, Mapping):
        choices = list(dict.fromkeys(parse(key, value) for value in values))
        if not choices or None in choices:
            raise UserError(f"{key} needs a list of values, without `auto`.")
        return choices
    if not {"low", "high"} <= set(values) <= _RANGE:
        raise UserError(
            f"A range of {key} has `low`, `high` and perhaps `log`, not {', '.join(map(str, values))}."
        )
    low, high, log = parse(key, values["low"]), parse(key, values["high"]), values.get("log", False)
    if {type(low), type(high)} - {int, float} or not isinstance(log, bool):
        raise UserError(
            f"A range of {key} needs numbers, and `log` true or false. Give a list of other values."
        )
    if not low < high or (log and low <= 0):
        raise UserError(f"A range of {key} needs `low` below `high`, and above zero if it is `log`.")
    return {"low": low, "high": high, "log": log}


def default_space(base: Settings, items: int | None, given: Mapping[str, Any]) -> Space:
    """Around the defaults for this data, apart from what the user has `given`. Lists have no `items`."""

    def around(value: Any, below: float, above: float) -> Values:
        return {"low": value / below, "high": value * above, "log": True} if value else [value]

    model, train, rank = base.model, base.train, base.fading.rank or 1
    varied: dict[str, Values] = {
        "train.lr": around(train.lr, 3, 3),
        "train.table_lr": around(train.table_lr, 2.5, 2.5),
        "model.dropout": {
            "low": max(0.0, model.dropout - 0.2),
            "high": min(0.9, model.dropout + 0.2),
            "log": False,
        },
        "model.dim": [model.dim, 2 * model.dim],
        "model.layers": sorted({1, 2, model.layers}),
    }
    if items is None:
        varied["rerank.beta"] = {"low": 0.1, "high": 0.5, "log": False}
    else:
        varied["train.table_decay"] = around(train.table_decay, 3, 4)
        varied["model.cluster_input"] = {"low": 0.0, "high": 1.0, "log": False}
        varied["model.convolution"] = [0, 2]
        varied["fading.rank"] = sorted({max(1, rank // 2), rank, min(items, 2 * rank)})
    if model.head == "ratio":
        varied |= {"fading.guidance": [1.0, 2.0, 5.0], "fading.non_preference": [0.1, 0.2]}
    return Space({}, {key: values for key, values in varied.items() if key not in given})
