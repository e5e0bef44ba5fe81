"""The docs' commands for clusters, on two nodes and a bucket in namespaces with no way out."""

import json
import os
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import distgrow
from cluster.local_nodes import HEAD, RAY, local_nodes
from distgrow.data import prepared
from distgrow.data.preparing import ReadRequest, prepare
from distgrow.retrieval.run import Run
from distgrow.tuning.sweep import Sweep
from tests.docs.examples import BRIEF_STEPS, ROOT, examples, lines, shortened
from tests.launch.commands import COPY, NETWORK, NETWORK_SETTINGS, s3_environment

pytestmark = pytest.mark.slow

PAGES = ["jobs/README.md", "docs/scale.md", "docs/workers.md", "docs/serving.md"]


@pytest.fixture(scope="module")
def nodes(isolated, minio, tmp_path_factory):
    buckets = tmp_path_factory.mktemp("buckets")
    for name in ("my-bucket", "logs", "models"):
        (buckets / name).mkdir()
    with local_nodes(2, **s3_environment(HEAD), PATH=f"{RAY.parent}:{os.environ['PATH']}") as cluster:
        cluster.start(minio, "server", "--quiet", f"--address={HEAD}:9000", buckets)
        yield cluster


@pytest.fixture
def shell(nodes, tmp_path):
    """Runs lines on the head, in a working folder that has what a job uploads."""
    for name in ("jobs", "benchmarks"):
        shutil.copytree(ROOT / name, tmp_path / name)

    def run(*script):
        process = nodes.start(
            "bash", "-ec", "\n".join(script), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        said = process.communicate(timeout=500)[0]
        assert process.returncode == 0 and "Traceback" not in said, said
        return said

    return lambda *script: run(f"cd {tmp_path}", *script)


def copy(source, target):
    return f"{sys.executable} -c '{COPY}' {source} {target}"


def cluster_lines(page):
    return [shortened(example.text) for example in examples(ROOT / page) if example.place == "cluster"]


def test_no_other_page_has_such_commands():
    assert sum(len(cluster_lines(page)) for page in PAGES) == len(lines("cluster"))


def test_the_jobs_run_on_both_nodes(shell, shop, tmp_path):
    shorter = {
        "benchmarks.scaling": " --items=3000 --batch=500 --steps=2",
        " train ": " --set=model.dim=64 --set=model.heads=1 " + " ".join(NETWORK),
    }
    script = []
    for line in cluster_lines("jobs/README.md"):
        script.append(line + "".join(flags for word, flags in shorter.items() if word in line))
    said = shell(copy(shop, "s3://my-bucket/events/0.parquet"), *script, copy("$OUT", "work"))
    work = tmp_path / "work"
    assert "Preparing on Ray Data, with 2 CPUs" in said and not list(work.glob("data/.*"))
    assert prepared.load(work / "data") == prepare(ReadRequest(shop))
    assert {trial.host for trial in Sweep(work / "sweep").trials()} == {HEAD, "10.77.0.2"}
    best = Run(work / "sweep" / "best")
    assert best.delivered is not best
    sharded = pq.read_table(work / "top.parquet")["item_id"].to_numpy()
    local = distgrow.load(work / "run").recommend()["item_id"].to_numpy()
    assert len(sharded) == len(local)
    assert (sharded == local).mean() > 0.999
    assert "waiting, ms" in said and (work / "scaling" / "scaling.png").exists()


def test_a_large_log_is_prepared_trained_and_caught_up_in_buckets(shell, shop, tmp_path):
    said = shell(
        copy(shop, "s3://logs/events/0.parquet"),
        *cluster_lines("docs/scale.md"),
        copy("s3://models/run", "run"),
    )
    assert "Training on 2 CPU workers" in said
    run = Run(tmp_path / "run")
    assert run.delivered is not run
    assert len(distgrow.load(run.path).recommend([1])) == 10


def test_a_job_and_a_command_on_a_node_find_the_same_run_on_mounted_storage(shell, shop, tmp_path):
    """The run has finished. tests/launch/test_nodes.py trains in both ways."""
    (tmp_path / "data").mkdir()
    for place in (tmp_path, tmp_path / "data"):
        shutil.copy(shop, place / "events.parquet")
    distgrow.train(shop, tmp_path / "runs" / "first", NETWORK_SETTINGS | {"train.max_steps": BRIEF_STEPS})
    for line in cluster_lines("docs/workers.md"):
        assert "has finished" in shell(" ".join([line.replace("/mnt", str(tmp_path)), *NETWORK]))


def test_the_service_runs_on_ray_serve(shell, trained, tmp_path):
    (line,) = cluster_lines("docs/serving.md")
    ask = "curl --silent --fail --retry 200 --retry-delay 1 --retry-all-errors 'http://127.0.0.1:8000/recommend?user=1'"
    shell(
        copy(trained, "s3://my-bucket/run"),
        f"{line} > serve.log 2>&1 &",
        "trap 'kill $!' EXIT",
        f"{ask} > answer",
    )
    wanted = distgrow.load(trained).recommend([1])["item_id"].to_pylist()
    assert json.loads((tmp_path / "answer").read_text())["items"] == wanted
