"""The verbs, for Python. The command line calls the same ones.

They import torch only once their input has been found good.
"""

from distgrow.api.data import plan, prepare
from distgrow.api.inference import evaluate, load, recommend, report
from distgrow.api.reranking import fit_reranker, train_reranker, tune_reranker
from distgrow.api.training import fit, train
from distgrow.api.tuning import tune

__all__ = [
    "evaluate", "fit", "fit_reranker", "load", "plan", "prepare", "recommend", "report", "train",
    "train_reranker", "tune", "tune_reranker",
]  # fmt: skip
