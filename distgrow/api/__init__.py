"""The Python twin of each command. The command line calls the same functions.

Their keywords are declared in `distgrow.options`. They import torch only once their input has been found
good, so that a mistake is reported at once.
"""

from distgrow.api.data import plan, prepare
from distgrow.api.evaluation import evaluate, report
from distgrow.api.inference import export, recommend, serve, similar
from distgrow.api.loading import load
from distgrow.api.reranking import apply_reranker, evaluate_reranker, fit_reranker, train_reranker
from distgrow.api.training import fit, train
from distgrow.api.tuning import tune, tune_reranker

__all__ = [
    "apply_reranker",
    "evaluate",
    "evaluate_reranker",
    "export",
    "fit",
    "fit_reranker",
    "load",
    "plan",
    "prepare",
    "recommend",
    "report",
    "serve",
    "similar",
    "train",
    "train_reranker",
    "tune",
    "tune_reranker",
]
