"""`distgrow serve`, as a process on loopback."""

import http.client
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow as pa
import pytest

import distgrow
from tests.launch.commands import DISTGROW, ONE_THREAD


@pytest.fixture(scope="module")
def server(trained):
    with subprocess.Popen(
        [*DISTGROW, "serve", trained, "--port=0", "--queue=1500"],
        env=ONE_THREAD,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        port = int(re.search(r"127\.0\.0\.1:(\d+)", process.stderr.readline())[1])

        def ask(body=None, path="/recommend", **headers):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request(
                "GET" if body is None else "POST",
                path,
                body if isinstance(body, str | None) else json.dumps(body),
                headers,
            )
            response = connection.getresponse()
            content = response.read().decode()
            return response.status, json.loads(content) if "json" in response.headers[
                "Content-Type"
            ] else content

        ask.pid = process.pid
        yield ask
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=30)[1]


def test_it_listens_on_loopback_alone_and_under_no_foreign_name(server):
    assert {
        each.laddr.ip for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"
    } == {"127.0.0.1"}
    assert (
        server(path="/health")[1]["status"] == "ok" and server(path="/health", Host="shop.example")[0] == 400
    )


def test_requests_that_are_batched_together_get_their_own_lists(server, trained):
    model = distgrow.load(trained)
    asks = [
        {"user": user, "k": 2 + user % 3, **({"exclude": list(range(0, 300, 2))} if user % 5 == 0 else {})}
        for user in range(60)
    ]
    with ThreadPoolExecutor(20) as pool:
        for ask, (status, found) in zip(asks, pool.map(server, asks), strict=True):
            wanted = model.recommend([ask["user"]], ask["k"], exclude=ask.get("exclude"))
            assert (status, found["items"]) == (200, wanted["item_id"].to_pylist())
            assert found["scores"] == pytest.approx(wanted["score"].to_pylist(), abs=1e-3)
    assert server(path="/recommend?user=1&k=3") == server({"user": 1, "k": 3})
    assert [each["popular"] for each in server({"users": ["1", "nobody", 2**70]})[1]["lists"]] == [
        False,
        True,
        True,
    ]
    brought = model.recommend(history=pa.table({"user": [0, 0], "item": [5, 7]}))["item_id"].to_pylist()
    assert (
        server({"history": [5, "gone", 7]})[1]["items"] == brought and server({"history": []})[1]["popular"]
    )
    assert server({"user": 1, "items": []})[1]["items"] == []


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("{", 400, "Invalid JSON"),
        ({}, 400, "exactly one of"),
        ({"user": 1, "k": 0}, 400, "k: "),
        ({"user": 1.5}, 400, "user: "),
        ({"user": 1, "top": 3}, 400, "top: "),
        ({"users": [1] * 1001}, 400, "at most 1000"),
        (" " * (2**21 + 1), 413, "longer than"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_told_why(server, body, status, message):
    found, content = server(body)
    assert found == status and message in content["error"]


def test_overload_is_turned_away_and_counted(server):
    with ThreadPoolExecutor(12) as pool:
        statuses = [status for status, _ in pool.map(server, [{"users": list(range(1000))}] * 24)]
    assert set(statuses) == {200, 503} and server({"user": 1})[0] == 200
    assert f'distgrow_requests_total{{status="503"}} {statuses.count(503)}.0' in server(path="/metrics")[1]
