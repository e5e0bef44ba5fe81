"""The service on Ray Serve:  serve run distgrow.launch.serving:application run=RUN replicas=4"""

from typing import Any

from ray import serve

from distgrow.errors import UserError


def application(arguments: dict[str, Any]) -> Any:
    """Each replica holds the whole model, and has one CPU."""
    if "run" not in arguments or set(arguments) - {"run", "rerank", "replicas"}:
        raise UserError("The application takes run=RUN, and perhaps rerank=RUN and replicas=N.")

    def built() -> Any:
        from distgrow import files
        from distgrow.recommendation.model import Model
        from distgrow.run.folder import Run
        from distgrow.serving import app

        reranker = Run(files.locate(arguments["rerank"])) if "rerank" in arguments else None
        return app.application(Model(Run(files.locate(arguments["run"])), None, reranker))

    # Serve's own limit is five requests at a time, which would leave nothing to batch.
    options = {
        "num_replicas": int(arguments.get("replicas", 1)),
        "max_ongoing_requests": 1024,
        "max_queued_requests": 1024,
    }
    return serve.deployment(name="distgrow", **options)(serve.ingress(built)()).bind()  # type: ignore[call-overload]
