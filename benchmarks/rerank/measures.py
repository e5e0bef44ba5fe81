"""One fit each, and its figures for every test list, so that methods can be compared in pairs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.rerank import controls
from benchmarks.rerank.fitting import Fitted, fit
from benchmarks.rerank.generated import World
from benchmarks.timing import seconds_of
from distgrow.config import Settings
from distgrow.rerank import metrics
from distgrow.rerank.lists import Lists
from distgrow.rerank.model import DCDRModel

Log = Callable[[], tuple[Lists, Lists]]  # to train on, and to test
Changes = dict[str, Any]
SHOWN_ITEMS, TEST_LISTS = 180_000, 1000  # of generated lists
_ENUMERABLE = 8  # candidates


def _fitted(lists: Lists, changes: Changes, kind: type[DCDRModel] | None) -> Fitted:
    settings = Settings().updated(changes)
    return fit(lists, settings, kind, controls.WATCHED) if kind else fit(lists, settings)


def _searches(network: DCDRModel) -> dict[str, Any]:
    if isinstance(network, controls.Prm):
        return {"own": None}
    others = {"random": controls.random_swaps, "sort": controls.sort_by_own_logit}
    return {"own": None} | {name: partial(search, network) for name, search in others.items()}


def _ndcg(lists: Lists, order: np.ndarray) -> list[float]:
    return metrics.gains(lists, order)[metrics.HEADLINE].tolist()


def unlearned(log: Log, changes: Changes) -> dict[str, Any]:
    (lists, test), settings = log(), Settings().updated(changes)
    training, validation = lists.split(settings.rerank.split, settings.seed)
    priors = (1, 3, 10, 30, 100)
    prior = max(priors, key=lambda p: np.mean(_ndcg(validation, controls.by_rate(training, validation, p))))
    orders = {"own": test.shown_rows, "rate": controls.by_rate(training, test, prior)}
    values = {name: _ndcg(test, order) for name, order in orders.items()}
    return {
        "lists": [len(training), len(validation), len(test)],
        "groups": metrics.groups(test).tolist(),
        **values,
    }


def trial(log: Log, changes: Changes, kind: type[DCDRModel]) -> dict[str, Any]:
    return {"changes": changes, "validation": _fitted(log()[0], changes, kind).validation}


def logged(log: Log, changes: Changes, kind: type[DCDRModel] | None = None) -> dict[str, Any]:
    lists, test = log()
    fitted = _fitted(lists, changes, kind)
    values = {name: _ndcg(test, fitted.reorder(test, way)) for name, way in _searches(fitted.network).items()}
    return {"changes": changes, "validation": fitted.validation, **values}


def generated(
    length: int, size: int, changes: Changes, kind: type[DCDRModel] | None = None
) -> dict[str, Any]:
    """Each search's true utility, its utility by the evaluator, and its time."""
    world, test = World(), Lists.of(World().log(TEST_LISTS, length, size, seed=1))
    fitted = _fitted(Lists.of(world.log(SHOWN_ITEMS // length, length, size, seed=0)), changes, kind)
    network, items = fitted.network, test.item.ids.to_numpy()[test.item.code]
    candidates, searches = items.reshape(-1, size), _searches(network)
    known = {
        "start": world.utility(candidates[:, :length]),
        "quality": world.utility(world.by_quality(candidates)[:, :length]),
    }
    if size <= _ENUMERABLE:
        known["best"] = world.best(candidates, length)
        searches |= {} if kind else {"exhaustive": partial(controls.exhaustive, network)}
    result = {"validation": fitted.validation, "believed": {}, "seconds": {}}
    for name, search in searches.items():
        order = fitted.reorder(test, search).reshape(-1, length)
        known[name] = world.utility(items[order])
        with torch.inference_mode():
            encoded = network.encode(fitted.inputs(test).padded(np.arange(len(test))))
            arrangement = torch.from_numpy(order - test.start[:, None])[:, None]
            result["believed"][name] = network.evaluator.utility(encoded, arrangement).mean().item()
        if length == size and network.settings.rerank.lessons:
            result["seconds"][name] = seconds_of(partial(fitted.reorder, test, search), 1)
    return result | {name: values.tolist() for name, values in known.items()}
