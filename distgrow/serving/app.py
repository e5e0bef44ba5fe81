"""The ASGI application, and the server that `distgrow serve` puts it in."""

import gc
import ipaddress
import socket
import time
from typing import Any

import prometheus_client as prometheus
import pydantic_core
import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.recommendation.model import Model
from distgrow.serving.asks import Answerer, Ask
from distgrow.serving.batcher import Batcher, Overloaded

MOST_BYTES = 2 << 20  # of a request's body
MOST_WAITING = 2048
_LISTED = ("users", "history", "items", "exclude")  # these may be repeated in a query
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


def _json(content: Any, status: int = 200) -> Response:
    headers = {"X-Content-Type-Options": "nosniff"} | ({"Retry-After": "1"} if status == 503 else {})
    return Response(pydantic_core.to_json(content), status, headers, "application/json")


class _Service:
    def __init__(self, model: Model, most_waiting: int) -> None:
        self._model, self._answerer = model, Answerer(model)
        self._batcher, self._registry = Batcher(self._answered, most_waiting), prometheus.CollectorRegistry()
        named: dict[str, Any] = {"namespace": "distgrow", "registry": self._registry}
        requests = prometheus.Counter("requests", "Requests to /recommend.", ["status"], **named)
        self._requests = {status: requests.labels(status) for status in (200, 400, 413, 500, 503)}
        self._seconds = prometheus.Histogram(
            "request_seconds", "Of answered requests.", buckets=_SECONDS, **named
        )
        self._batches = prometheus.Summary("batch_lists", "Lists that were ranked together.", **named)
        prometheus.Gauge("waiting_lists", "Waiting for the model.", **named).set_function(
            lambda: self._batcher.waiting
        )
        known = model.users.known[
            0
        ].as_py()  # so that the first request finds kernels and popular items ready
        self._answerer([Ask(user=known), Ask(history=[]), Ask(history=[model.items.known[0].as_py()])])

    def _answered(self, asks: list[Ask]) -> list[Any]:
        self._batches.observe(sum(ask.lists for ask in asks))
        return self._answerer(asks)

    async def recommend(self, request: Request) -> Response:
        began, response = time.perf_counter(), await self._respond(request)
        self._requests[response.status_code].inc()
        if response.status_code == 200:
            self._seconds.observe(time.perf_counter() - began)
        return response

    async def _respond(self, request: Request) -> Response:
        try:
            if request.method != "POST":
                query = request.query_params
                ask = Ask.model_validate(
                    {key: query.getlist(key) if key in _LISTED else query[key] for key in query}
                )
            else:
                body = bytearray()
                async for part in request.stream():
                    if len(body := body + part) > MOST_BYTES:
                        return _json({"error": f"The body is longer than {MOST_BYTES:,} bytes."}, 413)
                ask = Ask.model_validate_json(body)
            return _json(await self._batcher(ask))
        except ValidationError as error:
            first = error.errors()[0]
            return _json({"error": ": ".join([*map(str, first["loc"][:1]), first["msg"]])}, 400)
        except Overloaded:
            return _json({"error": "Too many requests are waiting. Try again soon."}, 503)
        except UserError as error:
            logger.error("%s", error)
            return _json({"error": "The model failed. The server's log has the cause."}, 500)

    async def health(self, request: Request) -> Response:
        return _json({"status": "ok", "step": self._model.step, "items": len(self._model.items.known)})

    async def metrics(self, request: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)


def application(model: Model, most_waiting: int = MOST_WAITING, hosts: list[str] | None = None) -> Starlette:
    """With `hosts`, it answers only under those names."""
    service = _Service(model, most_waiting)
    routes = [
        Route("/recommend", service.recommend, methods=["GET", "POST"]),
        Route("/health", service.health),
        Route("/metrics", service.metrics),
    ]
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, hosts)] if hosts else [])


def serve(model: Model, host: str, port: int, most_waiting: int) -> None:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}") from error
    with listener:
        address, port = listener.getsockname()[:2]
        local, shown = (
            ipaddress.ip_address(address).is_loopback,
            f"[{address}]" if ":" in address else address,
        )
        # A web page could otherwise reach a loopback server through a name of its own.
        app = application(model, most_waiting, ["localhost", shown, host] if local else None)
        if not local:
            logger.warning("Anyone who reaches this address can ask for any user's recommendations.")
        gc.freeze()  # or every full collection would walk through torch's objects while requests wait
        logger.info("Serving on http://%s:%d/recommend", shown, port)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])
