"""A load on `distgrow serve`, from connections that each ask again as soon as they are answered."""

import asyncio
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop

import distgrow
from benchmarks.pages import Results
from distgrow.retrieval.run import Run


class Load(NamedTuple):
    """How many clients ask at once, and for how many users in each request."""

    connections: int
    users: int


class Answer(NamedTuple):
    """The outcome of one request."""

    status: int
    seconds: float


LOADS = {
    "one at a time": Load(connections=1, users=1),
    "busy": Load(connections=512, users=1),
    "batches": Load(connections=8, users=100),
    "overload": Load(connections=16, users=1000),
}
SECONDS = 6
_PAUSE = 0.05  # seconds, after a 503
_HEAD = b"POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


def _requests(user_ids: np.ndarray, load: Load) -> list[bytes]:
    """More requests than the service can answer. They are made ahead, as clients share its cores."""
    count = max(2500, 60_000 // load.users)
    requests = []
    for users in np.random.default_rng(0).choice(user_ids, (count, load.users)).tolist():
        fields = {"users": users} if load.users > 1 else {"user": users[0]}
        body = json.dumps(fields).encode()
        requests.append(_HEAD % len(body) + body)
    return requests


async def _client(port: int, requests: list[bytes], until: float, answers: list[Answer]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    while time.perf_counter() < until:
        began = time.perf_counter()
        writer.write(requests.pop())
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        status = int(head.split(maxsplit=2)[1])
        answers.append(Answer(status, time.perf_counter() - began))
        if status != 200:
            await asyncio.sleep(_PAUSE)
    writer.close()


async def _apply(load: Load, port: int, user_ids: np.ndarray) -> Results:
    """The rate of successful requests, and under each status its median and 99th percentile in seconds."""
    requests = _requests(user_ids, load)
    answers: list[Answer] = []
    began = time.perf_counter()
    await asyncio.gather(
        *(_client(port, requests, began + SECONDS, answers) for _ in range(load.connections))
    )
    elapsed = time.perf_counter() - began

    successes = sum(answer.status == 200 for answer in answers)
    result = {"requests_per_second": successes / elapsed, **load._asdict()}
    for status in (200, 503):
        seconds = [answer.seconds for answer in answers if answer.status == status]
        if seconds:
            result[str(status)] = np.percentile(seconds, [50, 99]).tolist()
    return result


def _batch_rate(run: Path, user_ids: np.ndarray) -> float:
    """Users a second without HTTP."""
    model = distgrow.load(run)
    model.recommend(user_ids[:100])  # warms up
    sample = np.random.default_rng(0).permutation(user_ids)[:50_000]
    began = time.perf_counter()
    model.recommend(sample)
    return len(sample) / (time.perf_counter() - began)


def measure(run: Path) -> Results:
    user_ids = np.array(Run(run).data.user_ids.to_pylist())
    result = {"batch_users_per_second": _batch_rate(run, user_ids)}
    serve = [sys.executable, "-m", "distgrow", "serve", run, "--port=0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)/", server.stderr.readline())[1])
            for name, load in LOADS.items():
                result[name] = uvloop.run(_apply(load, port, user_ids))
        finally:
            server.terminate()
    return result
