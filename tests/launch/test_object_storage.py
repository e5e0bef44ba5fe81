"""Logs, prepared data and runs on a real S3 server, on the loopback of a namespace with no way out."""

import json
import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest

import distgrow
from distgrow import files
from tests.launch.commands import DISTGROW, LONG, ONE_THREAD, s3_environment

ENVIRONMENT = ONE_THREAD | s3_environment("127.0.0.1")
COPY = "import sys; from distgrow.files import *; copy(*map(locate, sys.argv[1:]))"


class Server:
    def __init__(self, prefix, program, folder):
        (folder / "bucket").mkdir()
        self.prefix, self.folder, self._command = (
            prefix,
            folder,
            [program, "server", "--quiet", "--address=127.0.0.1:9000", folder],
        )
        self.up()

    def up(self):
        self._process = subprocess.Popen(
            [*self.prefix, *self._command], env=ENVIRONMENT | {"HOME": str(self.folder.parent)}
        )

    def down(self):
        self._process.kill()
        self._process.wait()

    def start(self, *command, **environment):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*self.prefix, *command], env=ENVIRONMENT | environment, **pipes)

    def run(self, *command, status=0):
        process = self.start(*command)
        out, error = process.communicate(timeout=200)
        assert process.returncode == status and "Traceback" not in error, error
        return out, error

    def steps(self):
        return {path.parent.name for path in self.folder.glob("bucket/run/checkpoints/step-*/state.json")}


@pytest.fixture
def s3(isolated, minio, tmp_path_factory):
    server = Server(isolated, minio, tmp_path_factory.mktemp("s3"))
    yield server
    server.down()


def test_a_run_in_a_bucket_outlasts_outages_and_equals_a_local_one(s3, shop, tmp_path, wait_for):
    local = s3.start(*DISTGROW, "train", shop, "--out", tmp_path / "local", *LONG)
    s3.run(sys.executable, "-c", COPY, shop, "s3://bucket/log/part 1.parquet")
    s3.run(*DISTGROW, "prepare", "s3://bucket/log", "--out", "s3://bucket/data")
    train = *DISTGROW, "train", "s3://bucket/data", "--out", "s3://bucket/run", *LONG

    endless = s3.start(*train, "--set=train.checkpoint_seconds=0", DISTGROW_OUTAGE_SECONDS="1")
    wait_for(lambda: len(s3.steps()) > 1)
    s3.down()
    error = endless.communicate(timeout=100)[1]
    assert endless.returncode == 2 and "is unharmed" in error and "Traceback" not in error, error
    s3.up()

    before, resumed = s3.steps(), s3.start(*train)  # the claim that was left behind blocks nothing
    wait_for(lambda: s3.steps() - before or resumed.poll() is not None)
    s3.down()
    time.sleep(2)
    s3.up()
    error = resumed.communicate(timeout=200)[1]
    assert resumed.returncode == 0 and ", from step" in error and "validation" in error, error

    local.communicate()
    assert json.loads(s3.run(*DISTGROW, "evaluate", "s3://bucket/run", "--json")[0]) == distgrow.evaluate(
        tmp_path / "local"
    )
    secret = "s3://tester:not-a-real-secret@bucket/run?region=us-east-1"
    said = s3.run(*DISTGROW, "recommend", secret, "--all", "--out", secret.replace("/run", "/top.parquet"))
    assert "s3://bucket/top.parquet" in said[0] and "secret" not in "".join(said)
    s3.run(sys.executable, "-c", COPY, "s3://bucket/top.parquet", tmp_path / "top.parquet")
    found, wanted = pq.read_table(tmp_path / "top.parquet"), distgrow.load(tmp_path / "local").recommend()
    assert found.drop_columns("score") == wanted.drop_columns("score")
    assert found["score"].to_numpy() == pytest.approx(wanted["score"].to_numpy(), abs=1e-5)


CLAIM = """
import sys
from distgrow import files
from distgrow.run.claim import claimed
with claimed(files.locate("s3://bucket/run")):
    print("mine", flush=True)
    import time; time.sleep(100)
"""


def test_a_second_trainer_in_a_bucket_is_refused_and_mistakes_are_named(s3, shop):
    first = s3.start(sys.executable, "-c", CLAIM)
    try:
        assert first.stdout.readline() == "mine\n"
        assert (
            "Another distgrow is training"
            in s3.run(*DISTGROW, "train", shop, "--out=s3://bucket/run", status=2)[1]
        )
    finally:
        first.kill()
        first.communicate()
    assert (
        "No file was found at s3://bucket/none"
        in s3.run(*DISTGROW, "prepare", "s3://bucket/none", "--out=s3://bucket/x", status=2)[1]
    )
    assert (
        "Cannot write s3://other/x" in s3.run(*DISTGROW, "prepare", shop, "--out=s3://other/x", status=2)[1]
    )


def test_a_name_hides_its_credentials_and_options():
    assert (
        str(files.locate("s3://key:se%2Fcret@bucket/run/?region=x") / "a b" / "c") == "s3://bucket/run/a b/c"
    )
