"""Using a trained recommender: its lists, similar items and vectors, to a file or over HTTP."""

from typing import Unpack

from distgrow.api import outputs
from distgrow.api.loading import load_recommender, open_stages
from distgrow.caller_state import entry_point
from distgrow.errors import UserError
from distgrow.launch.job import worker_range
from distgrow.options.commands import (
    DEFAULT_QUEUE,
    ExportOptions,
    RecommendOptions,
    RequestOptions,
    ServeOptions,
    SimilarOptions,
)
from distgrow.options.keywords import declared_keywords, select
from distgrow.options.reading import ItemFileOptions
from distgrow.storage.files import PathOrUri
from distgrow.storage.table_writer import write


@declared_keywords
@entry_point
def recommend(run: PathOrUri, out: PathOrUri, **options: Unpack[RecommendOptions]) -> int:
    """Write the table of `Recommender.recommend` to a Parquet or CSV file. Returns the number of rows.

    The lists are for `users`, or for the users of the log `history`, or else for everyone. Unlike a loaded
    model, it can shard the item table over workers.
    """
    worker_range(options["workers"])  # refuses a bad value before torch is imported
    id_lists = [options["users"], options["items"], options["exclude"]]
    target = outputs.checked_table(out, logs=[options["history"]], id_lists=id_lists)

    from distgrow.launch.recommending import recommend_to
    from distgrow.retrieval.request import read_request

    opened, reranker_run = open_stages(run, options["rerank"], options["unfinished"])
    request = read_request(opened, options["users"], options["k"], select(RequestOptions, options))
    return recommend_to(target, request, opened, reranker_run, options["workers"], options["address"])


@declared_keywords
@entry_point
def similar(run: PathOrUri, out: PathOrUri, **options: Unpack[SimilarOptions]) -> int:
    """Write the table of `Recommender.similar` to a Parquet or CSV file. Returns the number of rows.

    It is for `items`, or else for every item.
    """
    target = outputs.checked_table(out, id_lists=[options["items"]])
    model = load_recommender(run, unfinished=options["unfinished"], private=False)
    tables = model.stream_similar(options["items"], options["k"], **select(ItemFileOptions, options))
    return write(tables, target)


@declared_keywords
@entry_point
def export(run: PathOrUri, **options: Unpack[ExportOptions]) -> dict[str, int]:
    """Write `Recommender.item_vectors`, `Recommender.user_vectors` or both as Parquet.

    Returns the number of rows in each file, under `items` and `users`.
    """
    names = {"items": options["items"], "users": options["users"]}
    targets = {keyword: outputs.checked(name) for keyword, name in names.items() if name}
    if not targets or not all(target.name.lower().endswith(".parquet") for target in targets.values()):
        raise UserError("Give --items, --users or both, each with a file whose name ends in .parquet.")
    if len(targets) == 2 and outputs.same(targets["items"], targets["users"]):
        raise UserError("--items and --users name the same file, so one would be lost. Give each its own.")
    model = load_recommender(run, unfinished=options["unfinished"], private=False)
    tables = {"items": model.stream_vectors("item"), "users": model.stream_vectors("user")}
    return {keyword: write(tables[keyword], target) for keyword, target in targets.items()}


@declared_keywords
@entry_point
def serve(run: PathOrUri, **options: Unpack[ServeOptions]) -> None:
    """Answer requests for recommendations over HTTP, until the process is interrupted."""
    from distgrow.retrieval.pipeline import Pipeline
    from distgrow.serving import server

    pipeline = Pipeline(*open_stages(run, options["rerank"], options["unfinished"], private=True))
    server.serve(pipeline, options["host"], options["port"], options["queue"] or DEFAULT_QUEUE)
