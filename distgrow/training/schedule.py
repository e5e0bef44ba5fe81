"""When training validates and ends, and how its learning rate runs."""

import math
from dataclasses import dataclass

from distgrow.config import TrainSettings
from distgrow.training.checkpoint import State

WARM_UP = 20  # steps
DECAY = 0.6  # the share of a run over which the rate falls to zero
SMOOTHING = 0.2  # the newest validation's share of the trend


def planned_steps(settings: TrainSettings, steps_per_epoch: int) -> int:
    return min(math.ceil(settings.epochs * steps_per_epoch), settings.max_steps or 2**62)


def validation_interval(steps_per_epoch: int, batch: int, validation_events: int) -> int:
    """Often enough to stop in time, and seldom enough to cost little."""
    return max(50, -(-steps_per_epoch // 4), 100 * validation_events // batch)


@dataclass(frozen=True)
class Schedule:
    state: State
    patience: int

    @property
    def end(self) -> int:
        return self.state.end

    def rate(self) -> float:
        state = self.state
        rate = min(1, (state.step + 1) / WARM_UP, (state.planned - state.step) / (DECAY * state.planned))
        if state.cooling_from is None or self.end == state.planned:
            return rate
        return rate * (self.end - state.step) / (self.end - state.cooling_from)

    def validated(self, metrics: dict[str, float], watched: str = "ndcg@10") -> None:
        state = self.state
        if metrics[watched] >= state.best.get(watched, 0):
            state.best, state.best_step = metrics, state.step
        # A slow climb would not beat one lucky score in time, so patience follows a running mean.
        state.trend += (metrics[watched] - state.trend) * (SMOOTHING if state.trend else 1)
        state.stale = 0 if state.trend > state.peak else state.stale + 1
        state.peak = max(state.peak, state.trend)
        if 0 < self.patience <= state.stale and state.cooling_from is None:
            state.cooling_from = state.step
