"""The ASGI application: its routes, its refusals and its metrics."""

import asyncio
import re
import time
from dataclasses import dataclass

import prometheus_client as prometheus
import pyarrow as pa
import pydantic_core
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
from distgrow.options.commands import DEFAULT_QUEUE
from distgrow.retrieval.pipeline import Pipeline
from distgrow.serving.batcher import Batcher, Overloaded
from distgrow.serving.handler import Handler
from distgrow.serving.requests import Answer, RecommendRequest

MOST_BODY_BYTES = 2 << 20
BODY_SECONDS = 10  # within which a body must arrive
_LIST_FIELDS = ("users", "history", "items", "exclude")  # these may be repeated in a query
_BETWEEN_IDS = re.compile(r"""[\s,;|\[\]"']+""")
_STATUSES = (200, 400, 408, 413, 500, 503)
_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)  # seconds


def application(
    pipeline: Pipeline, most_waiting: int = DEFAULT_QUEUE, hosts: list[str] | None = None
) -> Starlette:
    """With `hosts`, it answers only under those names."""
    service = _Service(pipeline, most_waiting)
    routes = [
        Route("/recommend", service.recommend, methods=["GET", "POST"]),
        Route("/health", service.health),
        Route("/metrics", service.metrics),
    ]
    middleware = [Middleware(TrustedHostMiddleware, hosts)] if hosts else []
    return Starlette(routes=routes, middleware=middleware)


@dataclass
class _Refused(Exception):
    """A request that is not passed to the model."""

    status: int
    reason: str


class _Metrics:
    """What Prometheus is told."""

    def __init__(self, batcher: Batcher) -> None:
        self.registry = prometheus.CollectorRegistry()
        requests = prometheus.Counter(
            "distgrow_requests", "Requests to /recommend.", ["status"], registry=self.registry
        )
        self.requests_by_status = {status: requests.labels(status) for status in _STATUSES}
        self.latency = prometheus.Histogram(
            "distgrow_request_seconds",
            "Of answered requests.",
            buckets=_LATENCY_BUCKETS,
            registry=self.registry,
        )
        self.batch_size = prometheus.Summary(
            "distgrow_batch_lists", "Lists that were ranked together.", registry=self.registry
        )
        waiting = prometheus.Gauge("distgrow_waiting_lists", "Waiting for the model.", registry=self.registry)
        waiting.set_function(lambda: batcher.waiting)


class _Service:
    """The endpoints, and the queue that they share."""

    def __init__(self, pipeline: Pipeline, most_waiting: int) -> None:
        self._pipeline = pipeline
        self._handler = Handler(pipeline)
        self._batcher = Batcher(self._handle_batch, most_waiting)
        self._metrics = _Metrics(self._batcher)
        self._warm_up()

    async def recommend(self, request: Request) -> Response:
        began = time.perf_counter()
        response = await self._respond(request)
        self._metrics.requests_by_status[response.status_code].inc()
        if response.status_code == 200:
            self._metrics.latency.observe(time.perf_counter() - began)
        return response

    async def health(self, request: Request) -> Response:
        catalog_size = len(self._pipeline.ids.items.known)
        return _json({"status": "ok", "step": self._pipeline.step, "items": catalog_size})

    async def metrics(self, request: Request) -> Response:
        content = prometheus.generate_latest(self._metrics.registry)
        return Response(content, media_type=prometheus.CONTENT_TYPE_LATEST)

    def _warm_up(self) -> None:
        """So that the first client finds the kernels loaded and the popular items counted."""
        user = self._pipeline.ids.users.known[0].as_py()
        item = self._pipeline.ids.items.known[0].as_py()
        self._handler(
            [RecommendRequest(user=user), RecommendRequest(history=[]), RecommendRequest(history=[item])]
        )

    def _handle_batch(self, batch: list[RecommendRequest]) -> list[Answer]:
        self._metrics.batch_size.observe(sum(request.list_count for request in batch))
        return self._handler(batch)

    async def _respond(self, request: Request) -> Response:
        try:
            if request.method == "POST":
                parsed = RecommendRequest.model_validate_json(await _read_body(request))
            else:
                parsed = RecommendRequest.model_validate(self._query_fields(request.query_params))
            return _json(await self._batcher(parsed))
        except _Refused as refusal:
            return _json({"error": refusal.reason}, refusal.status)
        except ValidationError as error:
            return _json({"error": _first_problem(error)}, 400)
        except Overloaded:
            return _json({"error": "Too many requests are waiting. Try again soon."}, 503)
        except UserError as error:
            logger.error("%s", error)
            return _json({"error": "The model failed. The server's log has the cause."}, 500)

    def _query_fields(self, query: QueryParams) -> dict[str, str | list[str]]:
        fields: dict[str, str | list[str]] = {}
        for name in query:
            values = query.getlist(name)
            if name not in _LIST_FIELDS and len(values) > 1:
                raise _Refused(400, f"{name}: give it once")
            if name in ("user", "users"):
                _refuse_joined_ids(name, values, self._pipeline.ids.users)
            elif name != "k":
                _refuse_joined_ids(name, values, self._pipeline.ids.items)
            fields[name] = values if name in _LIST_FIELDS else values[0]
        return fields


def _json(content: object, status: int = 200) -> Response:
    headers = {"X-Content-Type-Options": "nosniff"}
    if status == 408:
        headers["Connection"] = "close"
    elif status == 503:
        headers["Retry-After"] = "1"
    return Response(pydantic_core.to_json(content), status, headers, "application/json")


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    if problem["loc"]:
        return f"{problem['loc'][0]}: {problem['msg']}"
    return problem["msg"]


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MOST_BODY_BYTES:
                    raise _Refused(413, f"The body is longer than {MOST_BODY_BYTES:,} bytes.")
    except TimeoutError:
        raise _Refused(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise _Refused(400, "The body was cut short.") from None
    return body


def _refuse_joined_ids(name: str, values: list[str], index: ids.IdIndex) -> None:
    """A value such as `18,19` is no id but holds some. It would otherwise be passed over as unknown."""
    for value in values:
        if not _BETWEEN_IDS.search(value):
            continue
        parts = [part for part in _BETWEEN_IDS.split(value) if part]
        is_id, *parts_are_ids = index.find(pa.array([value, *parts], ids.TEXT)) >= 0
        # An unknown id may have a word in common with a known one, so without a comma every part must fit.
        holds_ids = any(parts_are_ids) and ("," in value or all(parts_are_ids))
        if holds_ids and not is_id:
            raise _Refused(
                400, f"{name}: {value!r} is several ids. In a query, repeat a list's name for each"
            )
