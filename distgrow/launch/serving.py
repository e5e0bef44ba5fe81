"""The service on Ray Serve:  serve run distgrow.launch.serving:application run=RUN replicas=4"""

from typing import Any

from ray import serve

from distgrow.errors import UserError
from distgrow.storage import files


def application(arguments: dict[str, Any]) -> Any:
    """Each replica holds the whole model, and has one CPU."""
    if "run" not in arguments or set(arguments) - {"run", "rerank", "replicas", "unfinished"}:
        raise UserError(
            "The application takes run=RUN, and perhaps rerank=RUN, replicas=N and unfinished=true."
        )
    unfinished = str(arguments.get("unfinished")).lower() == "true"
    folders = {
        key: files.absolute(files.locate(arguments[key])) for key in ("run", "rerank") if key in arguments
    }

    def built() -> Any:
        from distgrow.retrieval.recommender import Recommender
        from distgrow.retrieval.run import Run
        from distgrow.serving import app
        from distgrow.training.checkpoint import require_finished

        runs = {key: require_finished(Run(path, private=True), unfinished) for key, path in folders.items()}
        return app.application(Recommender(runs["run"], None, runs.get("rerank")))

    # Serve's own limit is five requests at a time, which would leave nothing to batch.
    options = {
        "num_replicas": int(arguments.get("replicas", 1)),
        "max_ongoing_requests": 1024,
        "max_queued_requests": 1024,
    }
    return serve.deployment(name="distgrow", **options)(serve.ingress(built)()).bind()  # type: ignore[call-overload]
