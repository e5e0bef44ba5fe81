"""The ASGI application, and the server that `distgrow serve` puts it in."""

import asyncio
import gc
import ipaddress
import re
import socket
import time
from dataclasses import dataclass
from typing import Any

import prometheus_client as prometheus
import pyarrow as pa
import pydantic_core
import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from distgrow.data import ids
from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.retrieval.recommender import Recommender
from distgrow.serving.batcher import Batcher, Overloaded
from distgrow.serving.requests import Handler, RecommendRequest

MOST_BYTES = 2 << 20  # of a request's body
MOST_WAITING = 2048
BODY_SECONDS = 10  # in which it must arrive
_LISTED = ("users", "history", "items", "exclude")  # these may be repeated in a query
_BETWEEN_IDS = re.compile(r"""[\s,;|\[\]"']+""")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


def _json(content: Any, status: int = 200) -> Response:
    headers = {"X-Content-Type-Options": "nosniff"} | ({"Retry-After": "1"} if status == 503 else {})
    if status == 408:
        headers["Connection"] = "close"
    return Response(pydantic_core.to_json(content), status, headers, "application/json")


@dataclass
class _Refused(Exception):
    status: int
    reason: str


async def _body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MOST_BYTES:
                    raise _Refused(413, f"The body is longer than {MOST_BYTES:,} bytes.")
    except TimeoutError:
        raise _Refused(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise _Refused(400, "The body was cut short.") from None
    return body


def _joined_ids(values: list[str], index: ids.IdIndex) -> str | None:
    """A value such as `18,19`, which is no id but holds some. It would be passed over as unknown."""
    for value in filter(_BETWEEN_IDS.search, values):
        parts = list(filter(None, _BETWEEN_IDS.split(value)))
        whole, *known = index.find(pa.array([value, *parts], ids.TEXT)) >= 0
        if not whole and any(known) and ("," in value or all(known)):
            return value
    return None


class _Service:
    def __init__(self, model: Recommender, most_waiting: int) -> None:
        self._model, self._answerer = model, Handler(model)
        self._batcher, self._registry = Batcher(self._answered, most_waiting), prometheus.CollectorRegistry()
        named: dict[str, Any] = {"namespace": "distgrow", "registry": self._registry}
        requests = prometheus.Counter("requests", "Requests to /recommend.", ["status"], **named)
        self._requests = {status: requests.labels(status) for status in (200, 400, 408, 413, 500, 503)}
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
        self._answerer(
            [
                RecommendRequest(user=known),
                RecommendRequest(history=[]),
                RecommendRequest(history=[model.items.known[0].as_py()]),
            ]
        )

    def _answered(self, asks: list[RecommendRequest]) -> list[Any]:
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
            if request.method == "POST":
                ask = RecommendRequest.model_validate_json(await _body(request))
            else:
                ask = RecommendRequest.model_validate(self._fields(request.query_params))
            return _json(await self._batcher(ask))
        except _Refused as refusal:
            return _json({"error": refusal.reason}, refusal.status)
        except ValidationError as error:
            first = error.errors()[0]
            return _json({"error": ": ".join([*map(str, first["loc"][:1]), first["msg"]])}, 400)
        except Overloaded:
            return _json({"error": "Too many requests are waiting. Try again soon."}, 503)
        except UserError as error:
            logger.error("%s", error)
            return _json({"error": "The model failed. The server's log has the cause."}, 500)

    def _fields(self, query: QueryParams) -> dict[str, str | list[str]]:
        fields: dict[str, str | list[str]] = {}
        for name in query:
            values = query.getlist(name)
            if name not in _LISTED and len(values) > 1:
                raise _Refused(400, f"{name}: give it once")
            index = self._model.users if name in ("user", "users") else self._model.items
            if name != "k" and (joined := _joined_ids(values, index)):
                raise _Refused(
                    400, f"{name}: {joined!r} is several ids. In a query, repeat a list's name for each"
                )
            fields[name] = values if name in _LISTED else values[0]
        return fields

    async def health(self, request: Request) -> Response:
        return _json({"status": "ok", "step": self._model.step, "items": len(self._model.items.known)})

    async def metrics(self, request: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)


def application(
    model: Recommender, most_waiting: int = MOST_WAITING, hosts: list[str] | None = None
) -> Starlette:
    """With `hosts`, it answers only under those names."""
    service = _Service(model, most_waiting)
    routes = [
        Route("/recommend", service.recommend, methods=["GET", "POST"]),
        Route("/health", service.health),
        Route("/metrics", service.metrics),
    ]
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, hosts)] if hosts else [])


def serve(model: Recommender, host: str, port: int, most_waiting: int) -> None:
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
        # A client that does not read its answer would otherwise keep the server from ending.
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, timeout_graceful_shutdown=BODY_SECONDS + 2
        )
        uvicorn.Server(config).run([listener])
