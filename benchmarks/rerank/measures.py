"""One fit each, and its figures for every test list, so that methods can be compared in pairs."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks.pages import Results
from benchmarks.rerank import controls
from benchmarks.rerank.fitting import Fitted, fit
from benchmarks.rerank.generated import World
from benchmarks.timing import seconds_of
from distgrow.config import Settings
from distgrow.rerank import metrics
from distgrow.rerank.lists import Lists
from distgrow.rerank.model import DCDRModel

Log = Callable[[], tuple[Lists, Lists]]  # to train on, and to test
Changes = dict[str, object]  # to the default settings
SHOWN_ITEMS = 180_000  # in all generated training lists
TEST_LISTS = 1000
PRIORS = (1, 3, 10, 30, 100)  # that `controls.by_rate` tries
_ENUMERABLE = 8  # the most candidates whose every order is tried


def _fitted(lists: Lists, changes: Changes, control: type[DCDRModel] | None) -> Fitted:
    settings = Settings().updated(changes)
    return fit(lists, settings, control, controls.WATCHED) if control else fit(lists, settings)


def _searches(network: DCDRModel) -> dict[str, Callable | None]:
    """The ways to order lists with a trained model. None is the model's own."""
    if isinstance(network, controls.Prm):
        return {"own": None}
    return {
        "own": None,
        "random": partial(controls.random_swaps, network),
        "sort": partial(controls.sort_by_own_logit, network),
    }


def _ndcg(lists: Lists, order: np.ndarray) -> list[float]:
    return metrics.gains(lists, order)[metrics.HEADLINE].tolist()


def unlearned(log: Log, changes: Changes) -> Results:
    """The starting order, and the sort by each item's share of positives."""
    lists, test = log()
    settings = Settings().updated(changes)
    training, validation = lists.split(settings.rerank.split, settings.seed)

    def validation_ndcg(prior: float) -> float:
        return np.mean(_ndcg(validation, controls.by_rate(training, validation, prior)))

    best_prior = max(PRIORS, key=validation_ndcg)
    return {
        "lists": [len(training), len(validation), len(test)],
        "groups": metrics.groups(test).tolist(),
        "own": _ndcg(test, test.shown_rows),
        "rate": _ndcg(test, controls.by_rate(training, test, best_prior)),
    }


def trial(log: Log, changes: Changes, control: type[DCDRModel]) -> Results:
    lists, _ = log()
    return {"changes": changes, "validation": _fitted(lists, changes, control).validation}


def logged(log: Log, changes: Changes, control: type[DCDRModel] | None = None) -> Results:
    """Each search's NDCG on every test list."""
    lists, test = log()
    fitted = _fitted(lists, changes, control)
    result = {"changes": changes, "validation": fitted.validation}
    for name, search in _searches(fitted.network).items():
        result[name] = _ndcg(test, fitted.reorder(test, search))
    return result


@torch.inference_mode()
def _utility_by_evaluator(fitted: Fitted, lists: Lists, order: np.ndarray) -> float:
    """The mean over the lists. `order` [lists, length] holds their rows."""
    encoded = fitted.network.encode(fitted.inputs(lists).padded(np.arange(len(lists))))
    arrangement = torch.from_numpy(order - lists.start[:, None])[:, None]
    return fitted.network.evaluator.utility(encoded, arrangement).mean().item()


def generated(length: int, size: int, changes: Changes, control: type[DCDRModel] | None = None) -> Results:
    """Each search's time and utility, true and by the evaluator. A list shows `length` of `size` items."""
    world = World()
    training = Lists.of(world.log(SHOWN_ITEMS // length, length, size, seed=0))
    test = Lists.of(world.log(TEST_LISTS, length, size, seed=1))
    fitted = _fitted(training, changes, control)
    searches = _searches(fitted.network)

    items = test.item.ids.to_numpy()[test.item.code]
    candidates = items.reshape(-1, size)
    result = {
        "validation": fitted.validation,
        "start": world.utility(candidates[:, :length]).tolist(),
        "quality": world.utility(world.by_quality(candidates)[:, :length]).tolist(),
        "believed": {},
        "seconds": {},
    }
    if size <= _ENUMERABLE:
        result["best"] = world.best(candidates, length).tolist()
        if control is None:
            searches["exhaustive"] = partial(controls.exhaustive, fitted.network)

    is_timed = length == size and fitted.network.settings.rerank.lessons > 0
    for name, search in searches.items():
        order = fitted.reorder(test, search).reshape(-1, length)
        result[name] = world.utility(items[order]).tolist()
        result["believed"][name] = _utility_by_evaluator(fitted, test, order)
        if is_timed:
            result["seconds"][name] = seconds_of(partial(fitted.reorder, test, search), 1)
    return result
