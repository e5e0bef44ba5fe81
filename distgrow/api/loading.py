"""Opening trained runs."""

from typing import TYPE_CHECKING, Unpack, overload

from distgrow.caller_state import entry_point
from distgrow.options.commands import RunOptions
from distgrow.options.keywords import declared_keywords
from distgrow.storage import files
from distgrow.storage.files import PathOrUri
from distgrow.storage.run_folder import RECOMMENDER, RERANKER, RunFolder

if TYPE_CHECKING:
    from distgrow.rerank.reranker import Reranker
    from distgrow.retrieval.recommender import Recommender
    from distgrow.retrieval.run import Run


@overload
def load(run: PathOrUri, rerank: None = None, **options: Unpack[RunOptions]) -> "Recommender | Reranker": ...
@overload
def load(run: PathOrUri, rerank: PathOrUri, **options: Unpack[RunOptions]) -> "Recommender": ...


@declared_keywords
@entry_point
def load(
    run: PathOrUri, rerank: PathOrUri | None = None, **options: Unpack[RunOptions]
) -> "Recommender | Reranker":
    """Open a trained run, as a `Recommender` or a `Reranker`, whichever it holds.

    With `rerank`, the reranker in that folder orders the recommender's lists. Without it, a type checker
    cannot know which class it gets: tell it with `assert isinstance(model, distgrow.Recommender)`.
    """
    if rerank is None and RunFolder(files.locate(run)).kind == RERANKER:
        return load_reranker(run, options["unfinished"])
    return load_recommender(run, rerank, options["unfinished"])


def open_run(name: PathOrUri, kind: str, unfinished: bool, private: bool = False) -> "Run":
    """A run that was stopped or is still training is refused, unless `unfinished` is set.

    A `private` run copies what it reads, for a model that must outlive changes to its folder.
    """
    from distgrow.retrieval.run import Run
    from distgrow.training.checkpoint import require_finished

    run = Run(files.locate(name), private=private)
    return require_finished(run.expect(kind), unfinished)


def open_stages(
    run: PathOrUri, rerank: PathOrUri | None, unfinished: bool, private: bool = False
) -> "tuple[Run, Run | None]":
    """The run of a recommender, and that of its reranker if it has one."""
    recommender_run = open_run(run, RECOMMENDER, unfinished, private)
    if rerank is None:
        return recommender_run, None
    return recommender_run, open_run(rerank, RERANKER, unfinished, private)


def load_recommender(
    run: PathOrUri, rerank: PathOrUri | None = None, unfinished: bool = False, private: bool = True
) -> "Recommender":
    from distgrow.retrieval.pipeline import Pipeline
    from distgrow.retrieval.recommender import Recommender

    return Recommender(Pipeline(*open_stages(run, rerank, unfinished, private)))


def load_reranker(run: PathOrUri, unfinished: bool = False) -> "Reranker":
    from distgrow.rerank.reranker import Reranker
    from distgrow.retrieval.first_stage import open_reranker

    return Reranker(open_reranker(open_run(run, RERANKER, unfinished, private=True)))
