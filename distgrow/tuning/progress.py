"""Tell the user of trials that end, and end those that the time budget cuts off."""

from distgrow.messages import logger
from distgrow.tuning.sweep import FAILED, FINISHED, FIRST, OUT_OF_TIME, Sweep, Trial, running, winner


def announce(sweep: Sweep, trial: Trial, trials: list[Trial]) -> None:
    """Tell the user that one of these trials has ended."""
    message = f"Trial {trial.number} {trial.status} after {trial.seconds:.0f} s"
    if trial.status == FAILED:
        message += f": {trial.error}"
    elif trial.score is not None:
        metric = sweep.recorded["metric"] if trial.status == FINISHED else "score"
        message += f": validation {metric} {trial.score:.4f}"
    if trial is winner(trials):
        message += ", the best so far"
    logger.info("%s", message)


def cut_off(sweep: Sweep, spent: float) -> None:
    """Record all running trials but the first as out of time, after `spent` seconds of the sweep."""
    trials = sweep.trials()
    for trial in running(trials):
        if trial.number != FIRST:
            trial.end(OUT_OF_TIME, spent)
            sweep.record(trial)
            announce(sweep, trial, trials)
