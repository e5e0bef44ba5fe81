"""Ray Tune's state in a bucket, on an S3 server in a namespace with no way out."""

import sys
from pathlib import Path

import pytest

from tests.launch.commands import COPY, DISTGROW
from tests.launch.test_object_storage import ENVIRONMENT, server  # noqa: F401

LOG = Path(__file__).parent / "stored" / "events.csv"
BRIEF = ["--trials=1", "--set=train.max_steps=10", "--set=train.kernels=torch", "--set=model.memory=false"]


@pytest.mark.slow
@pytest.mark.parametrize("server", ["s3"], indirect=True)
@pytest.mark.parametrize("credentials", ["environment", "uri"])
def test_a_bucket_gets_tunes_experiment_but_never_a_secret(server, credentials, tmp_path):  # noqa: F811
    uri = server.uri("sweep") if credentials == "uri" else "s3://bucket/sweep"
    server.run(*DISTGROW, "tune", LOG, "--out", uri, *BRIEF)
    server.run(sys.executable, "-c", COPY, uri, tmp_path / "sweep")

    has_experiment = any(tmp_path.glob("sweep/tune/experiment/experiment_state-*.json"))
    assert has_experiment == (credentials == "environment")
    secret = ENVIRONMENT["AWS_SECRET_ACCESS_KEY"].encode()
    content = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert secret not in content
    assert secret.hex().encode() not in content  # Tune writes pickles into JSON as hexadecimal text
