"""Sweeps, apart from Ray: their spaces, their folder, Optuna's study, a trial's work, and the results."""
