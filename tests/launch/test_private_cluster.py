"""The cluster that distgrow starts: what it contacts, what it imports, and how it ends."""

import importlib
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path

import psutil
import pytest
import safetensors
import torch

import distgrow
from distgrow.errors import WorkerError
from distgrow.launch.worker_group import worker_group
from distgrow.retrieval.run import Run
from distgrow.training.checkpoint import read_state
from tests.launch.commands import DISTGROW, NETWORK, NETWORK_SETTINGS, events

pytestmark = pytest.mark.slow

ADDRESS = re.compile(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"')


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_the_demo_runs_on_two_workers_and_keeps_to_loopback(isolated, tmp_path):
    if not shutil.which("strace") and not os.environ.get("CI"):
        pytest.skip("needs strace")
    trace = tmp_path / "trace"
    home = tmp_path / "home"
    home.mkdir()
    traced = "trace=connect,bind,listen,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", trace, "-e", traced]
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
    assert "Training on 2 CPU workers" in done.stderr
    assert "recommended:" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Next: distgrow")
    assert not re.search("deepspeed|ray", done.stdout + done.stderr, re.IGNORECASE)
    assert not list(home.glob("*ray*"))
    report = json.loads((tmp_path / "demo-run" / "metrics.json").read_text())
    assert report["caught_up"]
    assert report["ndcg@10"] > max(baseline["ndcg@10"] for baseline in report["baselines"].values())

    resolvers = re.findall(r"^nameserver\s+(\S+)", Path("/etc/resolv.conf").read_text(), re.MULTILINE)
    bound = set()
    tried = set()
    for line in trace.read_text().splitlines():
        for port, host in ADDRESS.findall(line):
            if " bind(" in line:
                bound.add(host)
            else:
                tried.add((host, port))
    assert bound and tried
    assert all(map(is_loopback, bound))
    assert all(is_loopback(host) or (host in resolvers and port == "53") for host, port in tried)


def start(isolated, shop, out, *more):
    options = ["--out", out, "--workers=2", "--set=train.device=cpu", *more]
    command = [*isolated, *DISTGROW, "train", shop, *options]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


def survivors(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_resumes_on_other_workers(
    isolated, shop, tmp_path, wait_for, signal_number
):
    run = Run(tmp_path / "run")
    soon = ["--set=train.checkpoint_seconds=1", *NETWORK]
    process = start(isolated, shop, run.path, "--set=train.epochs=9999", "--set=train.patience=0", *soon)
    wait_for(lambda: read_state(run).step or process.poll() is not None)
    descendants = psutil.Process(process.pid).children(recursive=True)
    assert len(descendants) > 4
    with pytest.raises(distgrow.UserError, match="Another distgrow is training"):
        distgrow.train(shop, run.path)

    os.killpg(process.pid, signal_number)
    _, error = process.communicate(timeout=60)
    if signal_number == signal.SIGINT:
        assert process.returncode == 130
        assert f"Stopped at step {read_state(run).step:,}. The same command resumes" in error
        assert "Traceback" not in error
        assert not survivors(descendants)
    wait_for(lambda: not survivors(descendants), seconds=20)

    step = read_state(run).step
    settings = NETWORK_SETTINGS | {"train.max_steps": step + 5, "train.epochs": 9999}
    distgrow.train(shop, run.path, settings, workers=1)
    assert read_state(run).step == step + 5


def test_a_nan_loss_on_two_workers_ends_with_one_message_and_no_restart(isolated, shop, tmp_path):
    process = start(isolated, shop, tmp_path / "run", "--set=train.lr=1e30")
    _, error = process.communicate(timeout=180)
    assert process.returncode == 2
    assert "NaN" in error.splitlines()[-1]
    assert "Traceback" not in error
    assert len(events(tmp_path / "run", "start")) == 1


def fail_on_rank_1(run, comm, context, error, attempts):
    """Rank 0 is left waiting in a collective."""
    comm.barrier()
    if comm.rank == 1:
        with attempts.open("a") as file:
            print(os.getpid(), file=file)
        raise error
    comm.barrier()


def test_a_users_error_on_one_worker_is_not_retried_and_any_other_is(trained, tmp_path, caplog):
    run = Run(shutil.copytree(trained, tmp_path / "run"))
    mistakes = tmp_path / "mistakes"
    bugs = tmp_path / "bugs"
    with worker_group(run, 2, "cpu", None) as group:
        with pytest.raises(distgrow.UserError, match=r"^No such column\.$"):
            mistake = distgrow.UserError("No such column.")
            group.train(partial(fail_on_rank_1, error=mistake, attempts=mistakes), timeout=600, restarts=1)
        with pytest.raises(WorkerError) as raised:
            bug = ValueError("Wrong shape.")
            group.train(partial(fail_on_rank_1, error=bug, attempts=bugs), timeout=600, restarts=1)
    assert len(mistakes.read_text().split()) == 1
    first, second = bugs.read_text().split()
    assert caplog.messages[:2] == [
        f"Worker 1 (process {first} on 127.0.0.1) failed: Wrong shape.",
        "Starting the workers again, from the last checkpoint.",
    ]
    assert f"Worker 1 (process {second} on 127.0.0.1) failed: Wrong shape." in str(raised.value)


def files_of_modules(run, comm, names):
    return [importlib.import_module(name).__file__ for name in names]


def test_workers_import_the_users_modules_which_hide_no_installed_one(trained, tmp_path, monkeypatch):
    run = Run(shutil.copytree(trained, tmp_path / "run"))
    in_working_folder = tmp_path / "work" / "my_encoder.py"
    on_path = tmp_path / "library" / "my_layers.py"
    for module in (in_working_folder, on_path):
        module.parent.mkdir()
        module.touch()
    (tmp_path / "work" / "safetensors.py").write_text("raise ImportError('not the installed one')")
    monkeypatch.chdir(in_working_folder.parent)
    monkeypatch.syspath_prepend(on_path.parent)
    with worker_group(run, 1, "cpu", None, needs_process_group=True) as group:
        found = group(files_of_modules, names=["my_encoder", "my_layers", "safetensors"])
    assert found == [str(in_working_folder), str(on_path), safetensors.__file__]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_train_in_bf16_and_beat_popularity(shop, tmp_path):
    distgrow.train(shop, tmp_path / "run", {"train.device": "cuda", "train.epochs": 8}, workers=2)
    report = distgrow.evaluate(tmp_path / "run", workers=2)
    assert report["ndcg@10"] > 2 * report["baselines"]["popularity"]["ndcg@10"]
