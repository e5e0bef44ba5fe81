"""The server that `distgrow serve` runs the application in."""

import gc
import ipaddress
import socket

import uvicorn

from distgrow import process
from distgrow.errors import UserError
from distgrow.messages import logger
from distgrow.retrieval.pipeline import Pipeline
from distgrow.serving.app import BODY_SECONDS, application

# A client that does not read its answer would otherwise keep the server from ending.
_SHUTDOWN_SECONDS = BODY_SECONDS + 2
_BACKLOG = 4096  # connections that wait to be accepted


def serve(pipeline: Pipeline, host: str, port: int, most_waiting: int) -> None:
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        url_host = f"[{address}]" if ":" in address else address
        if ipaddress.ip_address(address).is_loopback:
            # A web page could otherwise reach a loopback server through a name of its own.
            trusted_hosts = ["localhost", url_host, host]
        else:
            trusted_hosts = None
            logger.warning("Anyone who reaches this address can ask for any user's recommendations.")
        app = application(pipeline, most_waiting, trusted_hosts)
        if process.owned:
            gc.freeze()  # or every full collection would walk through torch's objects while requests wait
        logger.info("Serving on http://%s:%d/recommend", url_host, port)
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, timeout_graceful_shutdown=_SHUTDOWN_SECONDS
        )
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}") from error
