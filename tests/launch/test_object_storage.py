"""Logs and runs on servers for S3 and GCS, on the loopback of a namespace with no way out."""

import json
import signal
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest

import distgrow
from tests.launch.commands import COPY, DISTGROW, LONG, ONE_THREAD, s3_environment

pytestmark = pytest.mark.slow

ENVIRONMENT = ONE_THREAD | s3_environment("127.0.0.1")
LIST = """
import sys
from distgrow.storage import files
print(*(entry.name for entry in files.entries(files.locate(sys.argv[1]))))
"""
WAIT = """
import socket, time
while socket.socket().connect_ex(("127.0.0.1", 9000)): time.sleep(0.05)
"""


class Server:
    """An object store that can be stopped. It keeps its objects in a folder, so they outlast an outage."""

    def __init__(self, prefix, command, folder, uri):
        self.prefix = prefix
        self.folder = folder
        self._command = command
        self._uri = uri
        self.is_minio = uri.startswith("s3")
        self._bucket = folder / ("bucket" if self.is_minio else ".cloudstorage/bucket")
        self.up()

    def uri(self, path, bucket="bucket"):
        return self._uri.format(f"{bucket}/{path}")

    def up(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        environment = ENVIRONMENT | {"HOME": str(self.folder.parent)}
        self._process = subprocess.Popen(
            [*self.prefix, *self._command], env=environment, cwd=self.folder, **quiet
        )
        self.run(sys.executable, "-c", WAIT)

    def down(self):
        self._process.send_signal(signal.SIGKILL if self.is_minio else signal.SIGTERM)
        self._process.wait()

    def start(self, *command, **environment):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*self.prefix, *command], env=ENVIRONMENT | environment, **pipes)

    def run(self, *command, status=0):
        process = self.start(*command)
        out, error = process.communicate(timeout=300)
        assert process.returncode == status and "Traceback" not in error, error
        return out, error

    def names(self, path):
        return self.run(sys.executable, "-c", LIST, self.uri(path))[0].split()

    def steps(self):
        return {path.parent.name for path in self._bucket.glob("run/checkpoints/step-*/state.json")}


@pytest.fixture(params=["s3", "gs"])
def server(request, isolated, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "s3":
        (folder / "bucket").mkdir()
        command = [request.getfixturevalue("minio"), "server", "--quiet", "--address=127.0.0.1:9000", folder]
        uri = "s3://tester:not-a-real-secret@{}?region=us-east-1"
    else:
        command = [sys.executable, "-m", "tests.launch.gcs_server"]
        uri = "gs://anonymous@{}?endpoint_override=127.0.0.1:9000&scheme=http&retry_limit_seconds=1"
    started = Server(isolated, command, folder, uri)
    yield started
    started.down()


def test_a_run_in_a_bucket_outlasts_outages_and_equals_a_local_one(server, shop, tmp_path, wait_for):
    flags = *LONG, f"--set=model.memory={server.is_minio}"  # one kind of server shows that it is stored
    local = server.start(*DISTGROW, "train", shop, "--out", tmp_path / "local", *flags)
    server.run(sys.executable, "-c", COPY, shop, server.uri("log/day=1/part 1.parquet"))
    server.run(*DISTGROW, "prepare", server.uri("log"), "--out", server.uri("data"))
    train = *DISTGROW, "train", server.uri("data"), "--out", server.uri("run"), *flags

    endless = server.start(*train, DISTGROW_OUTAGE_SECONDS="1")
    wait_for(lambda: len(server.steps()) > 1)
    server.down()
    error = endless.communicate(timeout=100)[1]
    assert endless.returncode == 2 and "is unharmed" in error and "Traceback" not in error, error
    server.up()

    before = server.steps()
    resumed = server.start(*train)  # the lease that was left behind blocks nothing
    wait_for(lambda: server.steps() - before or resumed.poll() is not None)
    server.down()
    time.sleep(2)
    server.up()
    error = resumed.communicate(timeout=300)[1]
    assert resumed.returncode == 0 and ", from step" in error and "validation" in error, error

    local.communicate()
    for part in ("checkpoints", "caught-up"):
        assert server.names(f"run/{part}") == sorted(path.name for path in tmp_path.glob(f"local/{part}/*"))
    report = json.loads(server.run(*DISTGROW, "evaluate", server.uri("run"), "--json")[0])
    assert report["caught_up"]
    assert report == distgrow.evaluate(tmp_path / "local")
    said = server.run(*DISTGROW, "recommend", server.uri("run"), "--all", "--out", server.uri("top.parquet"))
    assert "://bucket/top.parquet." in said[0] and not any(sign in "".join(said) for sign in "@?")
    server.run(sys.executable, "-c", COPY, server.uri("top.parquet"), tmp_path / "top.parquet")
    found = pq.read_table(tmp_path / "top.parquet")
    wanted = distgrow.load(tmp_path / "local").recommend()
    assert found.drop_columns("score") == wanted.drop_columns("score")
    assert found["score"].to_numpy() == pytest.approx(wanted["score"].to_numpy(), abs=1e-5)


HOLD_LEASE = """
import sys, time
from distgrow.storage import files
from distgrow.storage.locks import locked
with locked(files.locate(sys.argv[1])):
    print("mine", flush=True)
    time.sleep(100)
"""


def test_a_second_writer_in_a_bucket_is_refused_and_mistakes_are_named(server, shop, trained):
    def refusal(*arguments):
        return server.run(*DISTGROW, *arguments, status=2)[1]

    first = server.start(sys.executable, "-c", HOLD_LEASE, server.uri("run"))
    try:
        assert first.stdout.readline() == "mine\n"
        for verb in ("train", "prepare"):
            assert "Another distgrow is training" in refusal(verb, shop, "--out", server.uri("run"))
    finally:
        first.kill()
        first.communicate()
    assert "No file was found at" in refusal("prepare", server.uri("none"), "--out", server.uri("x"))
    assert "Cannot write" in refusal("prepare", shop, "--out", server.uri("x", "other"))
    log = server.uri("log.parquet")
    server.run(sys.executable, "-c", COPY, shop, log)
    assert "also an input" in refusal("recommend", trained, "--history", log, "--out", log)


DELTA = """
import deltalake, pyarrow as pa, distgrow, sys
options = {"allow_http": "true"}
log = pa.table({"user": [1, 2], "item": [3, 4]})
deltalake.write_deltalake("s3://bucket/t", log, storage_options=options)
deltalake.DeltaTable("s3://bucket/t", storage_options=options).delete("item = 3")
print(distgrow.prepare("s3://bucket/t", sys.argv[1])["events"])
"""


@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_a_delta_table_in_a_bucket(server, tmp_path):
    assert server.run(sys.executable, "-c", DELTA, tmp_path / "data")[0] == "1\n"
