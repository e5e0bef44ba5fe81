"""Sweeps in buckets, on servers in a namespace with no way out."""

import sys

import pandas as pd
import pytest

import distgrow
from distgrow.retrieval.run import Run
from tests.launch.commands import COPY, DISTGROW
from tests.launch.test_object_storage import ENVIRONMENT, server  # noqa: F401

BRIEF = ["--trials=2", "--set=train.max_steps=10", "--set=model.dim=64"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server", "credentials", "memory"),
    [("s3", "environment", False), ("s3", "uri", True), ("gs", "uri", False)],
    indirect=["server"],
)
def test_a_bucket_gets_a_winner_that_has_caught_up_and_tunes_experiment_but_never_a_secret(
    server,  # noqa: F811
    credentials,
    memory,
    shop,
    tmp_path,
):
    pd.read_parquet(shop).query("user_id < 300").to_csv(tmp_path / "log.csv.gz", index=False)
    log = server.uri("log.csv.gz")
    server.run(sys.executable, "-c", COPY, tmp_path / "log.csv.gz", log)
    uri = server.uri("sweep") if credentials == "uri" else "s3://bucket/sweep"
    out, _ = server.run(*DISTGROW, "tune", log, "--out", uri, *BRIEF, f"--set=model.memory={memory}")
    assert "://bucket/sweep/best --all" in out
    assert len(server.names("sweep/runs")) == 1

    sweep = tmp_path / "sweep"
    server.run(sys.executable, "-c", COPY, uri, sweep)
    best = Run(sweep / "best")
    assert best.delivered is not best
    assert len(distgrow.load(best.path).recommend()) == 3000

    has_experiment = any(sweep.glob("tune/experiment/experiment_state-*.json"))
    assert has_experiment == (credentials == "environment")
    secret = ENVIRONMENT["AWS_SECRET_ACCESS_KEY"].encode()
    content = b"".join(path.read_bytes() for path in sweep.rglob("*") if path.is_file())
    assert secret not in content
    assert secret.hex().encode() not in content  # Tune writes pickles into JSON as hexadecimal text
