"""The Optuna study that Ray Tune searches with: the space in Optuna's terms, and the trials so far.

A study has the same trials under the same numbers as the sweep's records.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState

from distgrow.tuning.space import Point, Space, Values, grid, is_whole
from distgrow.tuning.sweep import FAILED, RUNNING, Sweep, Trial, running

STUDY_NAME = "sweep"
_RANDOM_START = 6  # trials, before TPE takes over
_OUTSIDE = "outside"  # the attribute of an Optuna trial that holds a point outside the space


@contextmanager
def quietly() -> Iterator[None]:
    """Optuna would announce every study."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def trials_to_run(sweep: Sweep, trials: list[Trial], budget: float) -> float:
    """How many trials have yet to end: the running ones, and the new ones that budget and space allow."""
    if sweep.recorded["search"] == "grid":
        untried: float = len(_untried_grid(sweep.space, trials))
    else:
        untried = sweep.space.size - sum(sweep.space.contains(trial.settings) for trial in trials)
    new = min(untried, budget - len(trials))
    return len(running(trials)) + max(0, new)


def _untried_grid(space: Space, trials: list[Trial]) -> list[Point]:
    tried = {tuple(space.point_of(trial.settings).values()) for trial in trials}
    return [point for point in grid(space.trained) if tuple(point.values()) not in tried]


@quietly()
def seeded_storage(sweep: Sweep, trials: list[Trial], budget: float) -> InMemoryStorage:
    """A storage whose study knows the trials that have ended, and has the running ones and a grid queued."""
    space = sweep.space
    storage = InMemoryStorage()
    study = optuna.create_study(storage=storage, study_name=STUDY_NAME, direction="maximize")
    for trial in trials:
        point = space.point_of(trial.settings)
        if trial.status != RUNNING:
            study.add_trial(ended_trial(space, point, _state(trial), trial.objective))
        elif space.contains(point):
            study.enqueue_trial(point)
        else:
            study.enqueue_trial({}, user_attrs={_OUTSIDE: point})
    if sweep.recorded["search"] == "grid":
        for number, point in enumerate(_untried_grid(space, trials), start=len(trials)):
            if number >= budget:
                break
            study.enqueue_trial(point)
    return storage


def _state(trial: Trial) -> TrialState:
    """As Tune's `OptunaSearch` tells the study of a trial's end."""
    if trial.objective is not None:
        return TrialState.COMPLETE
    # TPE ranks a pruned trial without a score last, and ignores a failed one.
    return TrialState.PRUNED if trial.status == FAILED else TrialState.FAIL


def ended_trial(space: Space, point: Point, state: TrialState, value: float | None) -> FrozenTrial:
    """Optuna cannot hold a point outside the space, so such a trial has no parameters."""
    if not space.contains(point):
        return optuna.trial.create_trial(state=state, value=value)
    distributions = {key: _distribution(values) for key, values in space.trained.items()}
    return optuna.trial.create_trial(state=state, value=value, params=point, distributions=distributions)


def _distribution(values: Values) -> BaseDistribution:
    if isinstance(values, list):
        return CategoricalDistribution(values)
    if is_whole(values):
        return IntDistribution(int(values["low"]), int(values["high"]), log=values["log"])
    return FloatDistribution(values["low"], values["high"], log=values["log"])


@dataclass(frozen=True)
class DefineByRun:
    """A space as the function that Optuna calls for each trial. It gives the trial's `number` and point."""

    space: Space

    def __call__(self, trial: optuna.Trial) -> dict[str, Any]:
        point = trial.user_attrs.get(_OUTSIDE)
        if point is None:
            point = {key: _suggest(trial, key, values) for key, values in self.space.trained.items()}
        return {"number": trial.number, **point}


def _suggest(trial: optuna.Trial, key: str, values: Values) -> Any:
    if isinstance(values, list):
        return trial.suggest_categorical(key, values)
    if is_whole(values):
        return trial.suggest_int(key, int(values["low"]), int(values["high"]), log=values["log"])
    return trial.suggest_float(key, values["low"], values["high"], log=values["log"])


class DistinctSampler(BaseSampler):
    """Optuna's TPE or random sampler, kept from repeating a point: that would train the same model again."""

    def __init__(self, sweep: Sweep, trials: list[Trial]) -> None:
        # A later command must not draw the points of an earlier one.
        seed = sweep.settings.seed ^ (len(trials) << 8)
        self._space = sweep.space
        self._random = RandomSampler(seed)
        self._tpe = None
        if sweep.recorded["search"] == "optuna":
            self._tpe = TPESampler(n_startup_trials=_RANDOM_START, seed=seed, constant_liar=True)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """All the settings that have several values, so that a point is drawn as a whole."""
        distributions = {key: _distribution(values) for key, values in self._space.trained.items()}
        return {key: each for key, each in distributions.items() if not each.single()}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> Point:
        tried = {
            frozenset((key, other.params[key]) for key in search_space)
            for other in study.get_trials(deepcopy=False)
            if search_space.keys() <= other.params.keys()
        }
        point = {}
        if self._tpe is not None:
            point = self._tpe.sample_relative(study, trial, search_space)  # empty in its random start
        while len(tried) < self._space.size and (not point or frozenset(point.items()) in tried):
            point = {
                key: self.sample_independent(study, trial, key, each) for key, each in search_space.items()
            }
        return point

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._random.sample_independent(study, trial, param_name, param_distribution)
