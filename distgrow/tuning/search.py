"""What to try next: the defaults first, then a grid's next point, or Optuna's choice from all results."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import optuna
from optuna import distributions

from distgrow.tuning.space import Values, grid
from distgrow.tuning.sweep import FAILED, FINISHED, PRUNED, RUNNING, Sweep, Trial

_RANDOM_START = 6  # trials
_DRAWS = 100  # after which a space is taken to have nothing new


def _distribution(values: Values) -> distributions.BaseDistribution:
    if isinstance(values, list):
        return distributions.CategoricalDistribution(values)
    whole = isinstance(values["low"], int)
    return (distributions.IntDistribution if whole else distributions.FloatDistribution)(**values)


def _within(values: Values, value: Any) -> bool:
    return bool(value in values if isinstance(values, list) else values["low"] <= value <= values["high"])


@contextmanager
def quietly() -> Iterator[None]:
    """Optuna would announce every study."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def study_of(space: Mapping[str, Values], trials: list[Trial]) -> optuna.Study:
    study, states = optuna.create_study(direction="maximize"), optuna.trial.TrialState
    for trial in trials:
        # A trial that was pruned ranks by how far it came, behind those that finished. A failure comes last.
        state = {
            FINISHED: states.COMPLETE,
            PRUNED: states.PRUNED,
            FAILED: states.PRUNED,
            RUNNING: states.RUNNING,
        }.get(trial.status)
        inside = {key: trial.settings[key] for key in space if _within(space[key], trial.settings[key])}
        if state is not None and len(inside) == len(space):
            study.add_trial(
                optuna.trial.create_trial(
                    state=state,
                    value=trial.score if trial.status == FINISHED else None,
                    intermediate_values={int(share): score for share, score in trial.curve},
                    params=inside,
                    distributions={key: _distribution(values) for key, values in space.items()},
                )
            )
    return study


@quietly()
def next_settings(sweep: Sweep, trials: list[Trial]) -> dict[str, Any] | None:
    """None once the space has nothing that has not been tried."""
    space, base = sweep.space.trained, sweep.recorded["settings"]
    if not trials:
        return {key: base[key] for key in space}
    tried, seed = (
        [{key: trial.settings[key] for key in space} for trial in trials],
        base["seed"] ^ len(trials) << 8,
    )
    if sweep.recorded["search"] == "grid":
        return next((point for point in grid(space) if point not in tried), None)
    samplers: list[Any] = [optuna.samplers.RandomSampler(seed)] * _DRAWS
    if sweep.recorded["search"] == "optuna":
        samplers.insert(
            0, optuna.samplers.TPESampler(n_startup_trials=_RANDOM_START, seed=seed, constant_liar=True)
        )
    study = study_of(space, trials)
    for study.sampler in samplers:
        point = study.ask({key: _distribution(values) for key, values in space.items()}).params
        if point not in tried:
            return point
    return None
