"""Train next-item recommenders on catalogs too large for one device."""

from importlib import import_module
from typing import TYPE_CHECKING

from distgrow.errors import UserError

__all__ = [
    "Recommender",
    "Reranker",
    "UserError",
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
_MODULE_OF_CLASS = {"Recommender": "distgrow.retrieval.recommender", "Reranker": "distgrow.rerank.reranker"}

if TYPE_CHECKING:
    from distgrow.api import (
        apply_reranker,
        evaluate,
        evaluate_reranker,
        export,
        fit,
        fit_reranker,
        load,
        plan,
        prepare,
        recommend,
        report,
        serve,
        similar,
        train,
        train_reranker,
        tune,
        tune_reranker,
    )
    from distgrow.rerank.reranker import Reranker
    from distgrow.retrieval.recommender import Recommender
else:
    # Hidden from type checkers, which would otherwise accept any misspelt name.

    def __getattr__(name: str) -> object:
        """Each name is imported at first use, so that `import distgrow` and `--help` start at once."""
        if name not in __all__:
            raise AttributeError(f"module 'distgrow' has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF_CLASS.get(name, "distgrow.api")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
