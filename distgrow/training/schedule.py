"""When training validates and ends, and how its learning rate runs."""

import math
from dataclasses import dataclass

from distgrow.config import TrainSettings
from distgrow.training.checkpoint import State

WARM_UP = 20  # steps
DECAY = 0.6  # the share of a run, at its end, over which the rate falls to zero
SMOOTHING = 0.2  # the weight of the newest validation in the running mean


def planned_steps(settings: TrainSettings, steps_per_epoch: int) -> int:
    """The length of a run that does not stop early."""
    steps = math.ceil(settings.epochs * steps_per_epoch)
    if settings.max_steps is None:
        return steps
    return min(steps, settings.max_steps)


def validation_interval(steps_per_epoch: int, batch: int, validation_events: int) -> int:
    """Steps between validations: often enough to stop in time, and seldom enough to cost little."""
    quarter_epoch = math.ceil(steps_per_epoch / 4)
    affordable = 100 * validation_events // batch  # a hundred targets are trained for each one validated
    return max(50, quarter_epoch, affordable)


@dataclass(frozen=True)
class Schedule:
    """The learning rate and the rule for early stopping. All that it remembers is in `state`.

    The rate warms up, stays level, and decays linearly to zero. Once `patience` validations in a row have
    brought no gain, a short cooldown takes it to zero sooner, and training ends there.
    """

    state: State
    patience: int  # 0 never stops early

    @property
    def end(self) -> int:
        """The step at which training will end."""
        return self.state.end

    def rate(self) -> float:
        """The share of the peak learning rate for the next step."""
        state = self.state
        warm_up = (state.step + 1) / WARM_UP
        decay = (state.planned - state.step) / (DECAY * state.planned)
        rate = min(1, warm_up, decay)
        if state.cooling_from is None or self.end == state.planned:
            return rate
        return rate * (self.end - state.step) / (self.end - state.cooling_from)

    def validated(self, metrics: dict[str, float], watched: str = "ndcg@10") -> None:
        """Take in a validation: note the best step, and start the cooldown if patience has run out."""
        state = self.state
        score = metrics[watched]
        if score >= state.best.get(watched, 0):
            state.best = metrics
            state.best_step = state.step
        # A slow climb would not beat one lucky score in time, so patience follows a running mean.
        weight = SMOOTHING if state.trend else 1
        state.trend += (score - state.trend) * weight
        if state.trend > state.peak:
            state.peak = state.trend
            state.stale = 0
        else:
            state.stale += 1
        if 0 < self.patience <= state.stale and state.cooling_from is None:
            state.cooling_from = state.step
