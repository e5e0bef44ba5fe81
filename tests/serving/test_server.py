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


class Client:
    """Sends one request on a connection of its own, and returns the status and the content."""

    def __init__(self, process):
        self.pid = process.pid
        self.port = port_of(process)

    def __call__(self, body=None, path="/recommend", **headers):
        method = "GET" if body is None else "POST"
        if isinstance(body, dict):
            body = json.dumps(body)
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        content = response.read().decode()
        if "json" in response.headers["Content-Type"]:
            return response.status, json.loads(content)
        return response.status, content


@pytest.fixture(scope="module")
def server(trained):
    with serving(trained) as process:
        yield Client(process)
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=30)[1]


@pytest.fixture(scope="module")
def model(trained):
    return distgrow.load(trained)


def test_it_listens_on_loopback_alone_and_under_no_foreign_name(server):
    connections = psutil.Process(server.pid).net_connections()
    assert {each.laddr.ip for each in connections if each.status == "LISTEN"} == {"127.0.0.1"}
    assert server(path="/health")[1]["status"] == "ok"
    assert server(path="/health", Host="shop.example")[0] == 400


def test_requests_that_are_batched_together_get_their_own_lists(server, model):
    requests = [{"user": user, "k": 2 + user % 3} for user in range(60)]
    for request in requests[::5]:
        request["exclude"] = list(range(0, 300, 2))
    with ThreadPoolExecutor(20) as pool:
        for request, (status, answer) in zip(requests, pool.map(server, requests), strict=True):
            wanted = model.recommend([request["user"]], request["k"], exclude=request.get("exclude"))
            assert (status, answer["items"]) == (200, wanted["item_id"].to_pylist())
            assert answer["scores"] == pytest.approx(wanted["score"].to_pylist(), abs=1e-3)


def test_unknown_ids_are_no_error_and_an_unknown_item_stays_in_a_history(server, model):
    lists = server({"users": ["1", "nobody", 2**70]})[1]["lists"]
    assert [each["popular"] for each in lists] == [False, True, True]
    wanted = model.recommend(history=pa.table({"user": [0, 0, 0], "item": [5, 9999, 7]}))
    for unknown in (9999, "gone"):
        answer = server({"history": [5, unknown, 7]})[1]
        assert answer["items"] == wanted["item_id"].to_pylist()
        assert answer["scores"] == pytest.approx(wanted["score"].to_pylist(), abs=1e-3)
        assert answer["scores"] != server({"history": [5, 7]})[1]["scores"]
    assert server({"history": []})[1]["popular"]
    assert server({"user": 1, "items": []})[1]["items"] == []
    assert server({"user": 1, "items": ["gone"]})[1]["items"] == []


def test_a_user_who_is_named_twice_gets_two_lists(server):
    first, _, again = server({"users": [1, 2, 1]})[1]["lists"]
    assert first["items"] == again["items"]


def test_a_query_gets_what_a_body_does(server):
    assert server(path="/recommend?user=1&k=3") == server({"user": 1, "k": 3})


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
    assert found == status
    assert message in content["error"]


@pytest.mark.parametrize(
    "query",
    ["user=1&exclude=18,19", "user=1&items=[18,19]", "users=1,2", "history=18%2019", "user=1&user=2"],
)
def test_ids_that_a_query_joins_are_refused_and_not_passed_over(server, query):
    assert server(path=f"/recommend?{query}")[0] == 400


def test_a_query_repeats_a_name_for_a_list(server):
    first, second, *rest = server({"user": 1, "k": 4})[1]["items"]
    query = f"user=1&k=2&exclude={first}&exclude={second}&exclude=a,b"
    assert server(path=f"/recommend?{query}")[1]["items"] == rest


@pytest.mark.slow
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
    assert set(statuses) == {200, 503}
    assert server({"user": 1})[0] == 200
    assert f'distgrow_requests_total{{status="503"}} {statuses.count(503)}.0' in server(path="/metrics")[1]
