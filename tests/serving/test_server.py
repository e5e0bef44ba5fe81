"""`distgrow serve`, as a process on loopback."""

import http.client
import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow as pa
import pytest

import distgrow
from tests.launch.commands import DISTGROW, ONE_THREAD


def serving(run):
    command = [*DISTGROW, "serve", run, "--port=0", "--queue=1500"]
    return subprocess.Popen(command, env=ONE_THREAD, stderr=subprocess.PIPE, text=True)


def port_of(process):
    return int(re.search(r"127\.0\.0\.1:(\d+)", process.stderr.readline())[1])


@pytest.fixture(scope="module")
def server(trained):
    with serving(trained) as process:
        port = port_of(process)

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


@pytest.mark.parametrize(
    "query",
    ["user=1&exclude=18,19", "user=1&items=[18,19]", "users=1,2", "history=18%2019", "user=1&user=2"],
)
def test_ids_that_a_query_joins_are_refused_and_not_passed_over(server, query):
    assert server(path=f"/recommend?{query}")[0] == 400


def test_a_query_repeats_a_name_for_a_list(server):
    first, second, *rest = server({"user": 1, "k": 4})[1]["items"]
    assert (
        server(path=f"/recommend?user=1&k=2&exclude={first}&exclude={second}&exclude=a,b")[1]["items"] == rest
    )


def test_clients_that_stall_or_leave_hold_nothing_up(trained):
    start = b"POST /recommend HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
    with serving(trained) as process:
        address = "127.0.0.1", port_of(process)
        with socket.create_connection(address, 60) as stalling, socket.create_connection(address) as silent:
            with socket.create_connection(address) as leaving:
                leaving.sendall(start)
            stalling.sendall(start)
            silent.sendall(start[:20])
            connection = http.client.HTTPConnection(*address)
            connection.request("GET", "/recommend?user=1")
            assert connection.getresponse().status == 200
            process.terminate()
            assert stalling.recv(99).startswith(b"HTTP/1.1 408")
            assert "Traceback" not in process.communicate(timeout=30)[1]


def test_overload_is_turned_away_and_counted(server):
    with ThreadPoolExecutor(12) as pool:
        statuses = [status for status, _ in pool.map(server, [{"users": list(range(1000))}] * 24)]
    assert set(statuses) == {200, 503} and server({"user": 1})[0] == 200
    assert f'distgrow_requests_total{{status="503"}} {statuses.count(503)}.0' in server(path="/metrics")[1]
