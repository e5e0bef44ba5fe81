"""The end of a sweep's command: the summary, and the winner as an ordinary run."""

import yaml

from distgrow.errors import UserError
from distgrow.retrieval.run import Run
from distgrow.storage import files
from distgrow.tuning.summary import write_summary
from distgrow.tuning.sweep import FIRST, Sweep, Trial, winner


def conclude(sweep: Sweep) -> list[Trial]:
    trials = sweep.trials()
    write_summary(sweep, trials)
    best = winner(trials)
    if best is None:
        first = trials[FIRST]
        raise UserError(f"No trial finished. The first: {first.error or first.status}")
    sweep.remove_unneeded_runs(trials)
    _copy_to_best(sweep, best)
    return trials


def _copy_to_best(sweep: Sweep, trial: Trial) -> None:
    """A `best/` that already holds this trial stays as it is, and so keeps its test report."""
    marker = sweep.best / "trial.json"  # written last, so it says that the copy is whole
    if marker.exists() and files.read_json(marker)["number"] == trial.number:
        return
    files.remove(marker)
    Run(sweep.best).remove()
    source = Run(sweep.run_folder(trial.number), shared=sweep.shared)
    source.copy_to(Run(sweep.best))
    with files.atomic(sweep.best / "settings.yaml") as draft:
        draft.write_text(yaml.safe_dump(source.settings.flat(), sort_keys=False))
    files.write_json(marker, {"number": trial.number})
