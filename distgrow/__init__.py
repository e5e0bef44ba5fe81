"""Train next-item recommenders on catalogs too large for one device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distgrow.errors import UserError

if TYPE_CHECKING:
    from distgrow.api import (
        evaluate,
        load,
        plan,
        prepare,
        recommend,
        report,
        train,
        train_reranker,
        tune,
        tune_reranker,
    )

__all__ = [
    "UserError",
    "evaluate",
    "load",
    "plan",
    "prepare",
    "recommend",
    "report",
    "train",
    "train_reranker",
    "tune",
    "tune_reranker",
]


def __getattr__(name: str) -> Any:
    """The verbs are imported at first use, so that `--help` starts at once."""
    if name in __all__:
        return getattr(import_module("distgrow.api"), name)
    raise AttributeError(f"module 'distgrow' has no attribute {name!r}")
