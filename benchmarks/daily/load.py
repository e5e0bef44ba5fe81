"""A load on `distgrow serve`, from connections that each ask again as soon as they are answered."""

import asyncio
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import uvloop

import distgrow

# Connections, and users in a request.
LOADS = {"one at a time": (1, 1), "busy": (512, 1), "batches": (8, 100), "overload": (16, 1000)}
SECONDS = 6
_PAUSE = 0.05  # seconds, after a 503


async def _client(port: int, requests: list[bytes], until: float, seen: list[tuple[int, float]]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    while (began := time.perf_counter()) < until:
        writer.write(requests.pop())
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        seen.append((int(head[9:12]), time.perf_counter() - began))
        if seen[-1][0] != 200:
            await asyncio.sleep(_PAUSE)
    writer.close()


async def _load(port: int, users: np.ndarray, connections: int, each: int) -> dict[str, Any]:
    asked = np.random.default_rng(0).choice(users, (max(2500, 60_000 // each), each)).tolist()
    bodies = (json.dumps({"users": some} if each > 1 else {"user": some[0]}).encode() for some in asked)
    head = b"POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    requests, seen, began = [head % len(body) + body for body in bodies], [], time.perf_counter()
    await asyncio.gather(*(_client(port, requests, began + SECONDS, seen) for _ in range(connections)))
    (status, seconds), whole = np.array(seen).T, time.perf_counter() - began
    found = {"requests_per_second": (status == 200).sum() / whole, "users": each, "connections": connections}
    return found | {
        str(code): np.percentile(seconds[status == code], [50, 99]).tolist()
        for code in (200, 503)
        if code in status
    }


def measure(run: Path) -> dict[str, Any]:
    model = distgrow.load(run)
    users = model.users.known.to_numpy()
    model.recommend(users[:100])
    began, sample = time.perf_counter(), np.random.default_rng(0).permutation(users)[:50_000]
    model.recommend(sample)
    found = {"batch_users_per_second": len(sample) / (time.perf_counter() - began)}
    with subprocess.Popen(
        [sys.executable, "-m", "distgrow", "serve", run, "--port=0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            port = int(re.search(r":(\d+)/", server.stderr.readline())[1])
            return found | {name: uvloop.run(_load(port, users, *load)) for name, load in LOADS.items()}
        finally:
            server.terminate()
