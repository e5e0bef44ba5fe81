import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import distgrow
from distgrow.retrieval.run import Run
from distgrow.training.checkpoint import read_state

DISTGROW = [sys.executable, "-m", "distgrow"]
ADDRESS = re.compile(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_the_demo_runs_on_two_workers_and_keeps_to_loopback(isolated, tmp_path):
    if not shutil.which("strace") and not os.environ.get("CI"):
        pytest.skip("needs strace")
    trace, home = tmp_path / "trace", tmp_path / "home"
    home.mkdir()
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-o",
        trace,
        "-e",
        "trace=connect,bind,listen,sendto,sendmsg,sendmmsg",
    ]
    # No compiler is to be had, and nothing may be written to the user's home.
    environment = os.environ | {
        "HOME": str(home),
        "CXX": "/missing",
        "CC": "/missing",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        [*isolated, *strace, *DISTGROW, "demo"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Training on 2 CPU workers" in done.stderr and "recommended:" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Next: distgrow")
    assert not re.search("deepspeed|ray", done.stdout + done.stderr, re.IGNORECASE)
    assert not list(home.glob("*ray*"))
    report = json.loads((tmp_path / "demo-run" / "metrics.json").read_text())
    assert report["ndcg@10"] > max(baseline["ndcg@10"] for baseline in report["baselines"].values())

    resolvers = re.findall(r"^nameserver\s+(\S+)", Path("/etc/resolv.conf").read_text(), re.MULTILINE)
    calls = [(line, *found) for line in trace.read_text().splitlines() for found in ADDRESS.findall(line)]
    bound = {host for line, _, host in calls if " bind(" in line}
    tried = {(host, port) for line, port, host in calls if " bind(" not in line}
    assert bound and all(map(is_loopback, bound))
    assert tried and all(is_loopback(host) or (host in resolvers and port == "53") for host, port in tried)


def start(isolated, shop, out, *more):
    command = [
        *isolated,
        *DISTGROW,
        "train",
        shop,
        "--out",
        out,
        "--workers",
        "2",
        "--set",
        "train.device=cpu",
        *more,
    ]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


def survivors(family):
    return [
        process for process in family if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    ]


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_resumes_on_other_workers(
    isolated, shop, tmp_path, wait_for, blow
):
    run = Run(tmp_path / "run")
    process = start(isolated, shop, run.path, "--set", "train.epochs=9999", "--set", "train.patience=0")
    wait_for(lambda: read_state(run).step or process.poll() is not None)
    family = psutil.Process(process.pid).children(recursive=True)
    with pytest.raises(distgrow.UserError, match="Another distgrow is training"):
        distgrow.train(shop, run.path)
    os.killpg(process.pid, blow)
    error = process.communicate(timeout=60)[1]
    if blow == signal.SIGINT:
        assert process.returncode == 130 and "The same command resumes" in error and "Traceback" not in error
        assert f"step {read_state(run).step:,}." in error and not survivors(family)
    wait_for(lambda: not survivors(family), seconds=20)
    step = read_state(run).step
    distgrow.train(shop, run.path, {"train.max_steps": step + 5, "train.epochs": 9999}, workers=1)
    assert len(family) > 4 and read_state(run).step == step + 5


def test_a_nan_loss_on_two_workers_ends_with_one_message(isolated, shop, tmp_path):
    process = start(isolated, shop, tmp_path / "run", "--set", "train.lr=1e30")
    error = process.communicate(timeout=120)[1]
    assert process.returncode == 2 and "NaN" in error.splitlines()[-1] and "Traceback" not in error


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_train_in_bf16_and_beat_popularity(shop, tmp_path):
    distgrow.train(shop, tmp_path / "run", {"train.device": "cuda", "train.epochs": 8}, workers=2)
    report = distgrow.evaluate(tmp_path / "run", workers=2)
    assert report["ndcg@10"] > 2 * report["baselines"]["popularity"]["ndcg@10"]
