"""The service on Ray Serve:  serve run distgrow.launch.serving:application run=RUN replicas=4"""

from ray import serve
from starlette.applications import Starlette

from distgrow.errors import UserError
from distgrow.storage import files
from distgrow.storage.files import Location

_ARGUMENTS = {"run", "rerank", "replicas", "unfinished"}
_MOST_REQUESTS = 1024  # Serve's own limit is five at a time, which would leave nothing to batch


def application(arguments: dict[str, str]) -> serve.Application:
    """Each replica holds the whole model, and has one CPU."""
    if "run" not in arguments or not _ARGUMENTS.issuperset(arguments):
        raise UserError(
            "The application takes run=RUN, and perhaps rerank=RUN, replicas=N and unfinished=true."
        )
    unfinished = str(arguments.get("unfinished")).lower() == "true"
    run_folder = files.absolute(files.locate(arguments["run"]))
    reranker_folder = files.absolute(files.locate(arguments["rerank"])) if "rerank" in arguments else None

    def build_replica() -> Starlette:
        # Imported here, so that only the replicas load torch.
        from distgrow.retrieval.pipeline import Pipeline
        from distgrow.retrieval.run import Run
        from distgrow.serving import app
        from distgrow.training.checkpoint import require_finished

        def open_run(folder: Location) -> Run:
            return require_finished(Run(folder, private=True), unfinished)

        run = open_run(run_folder)
        reranker_run = None if reranker_folder is None else open_run(reranker_folder)
        return app.application(Pipeline(run, reranker_run))

    deployment = serve.deployment(
        name="distgrow",
        num_replicas=int(arguments.get("replicas", 1)),
        max_ongoing_requests=_MOST_REQUESTS,
        max_queued_requests=_MOST_REQUESTS,
    )
    replica = serve.ingress(build_replica)()  # type: ignore[call-arg]
    return deployment(replica).bind()
