"""distgrow in someone else's process."""

import copy
import logging
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import distgrow
from distgrow.data.prepared import read_table

STORED = Path(__file__).parent / "storage" / "stored"
BRIEF = {"train.max_steps": 5}


def python(script, *arguments, prefix=(), **environment):
    command = [*prefix, sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done


FORKS = """
import multiprocessing, sys, distgrow
model = distgrow.load(sys.argv[1])
def inherited(user): return model.recommend(range(user, 900))["item_id"][:10]
def passed(copy): return copy.recommend([1])["item_id"]
wanted = inherited(1)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(inherited, [1]).get(200) == pool.apply_async(passed, [model]).get(100) == wanted
assert inherited(1) == wanted
"""


def test_a_fork_answers_after_its_parent_has(trained):
    python(FORKS, trained, OMP_NUM_THREADS="2")


@pytest.mark.parametrize("name", ["format-2-ratio", "format-3-consistent", "format-3-reranker"])
def test_a_model_is_unaffected_by_its_files_and_so_are_its_copies(tmp_path, name):
    run = shutil.copytree(STORED / name, tmp_path / "run")

    def answer(model):
        if "reranker" in name:
            return model.apply(read_table(STORED / name / "data" / "lists.arrow"))
        return model.recommend(), model.recommend(["nobody"]), model.similar(k=1)

    wanted = answer(distgrow.load(STORED / name))
    model = distgrow.load(run)
    for path in filter(Path.is_file, run.rglob("*")):
        path.write_bytes(b"\xff" * (path.stat().st_size // 2))  # in place, as `cp` writes
    copies = pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    assert all(answer(each) == wanted for each in (model, *copies))


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def usual(shop, tmp_path_factory):
    return distgrow.train(shop, tmp_path_factory.mktemp("usual"), BRIEF).recommend([1, 2])


@pytest.mark.parametrize(
    "setting",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
    ids=["no_grad", "inference_mode", "autocast", "device"],
)
def test_the_callers_settings_change_no_result_and_come_back(usual, float64, shop, tmp_path, setting):
    def settings():
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.empty(0).dtype, np.geterr()

    with setting(), np.errstate(all="raise"):
        before = settings()
        model = distgrow.train(shop, tmp_path, BRIEF)
        suspended_stream = model.stream([1, 2])
        assert next(suspended_stream) == usual
        assert settings() == before
        assert distgrow.evaluate(tmp_path)["events"] > 0
        assert len(model.user_vectors()) > 0
        assert settings() == before


STATE = """
import ctypes, gc, logging, os, random, signal, sys, numba, numpy, torch

class Usage(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b mapped c d e f g h".split()]

libc = ctypes.CDLL(None)
libc.mallinfo2.restype, libc.malloc.restype = Usage, ctypes.c_void_p
libc.mallopt(-3, 1 << 17)  # the caller's choice: blocks from this size on are mapped

def state():
    before = libc.mallinfo2().mapped
    blocks = [libc.malloc(3 << 20) for _ in range(50)]
    logger = logging.getLogger("distgrow")
    return {
        "allocator": libc.mallinfo2().mapped - before > 40,
        "numba": (numba.get_num_threads(), vars(numba.types.Record)["mangling_args"]),
        "logging": (logger.handlers[:], logger.level, logger.propagate, logging.root.handlers[:]),
        "threads": torch.get_num_threads(),
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "process": (os.getcwd(), gc.get_freeze_count()),
        "environment": dict(os.environ),
    }

numba.set_num_threads(2)
torch.set_num_threads(1)
before = state()
import distgrow
distgrow.train(sys.argv[1], sys.argv[2], {"train.max_steps": 5}).recommend([1])
distgrow.evaluate(sys.argv[2])
after = state()
assert before["allocator"]
new_variables = after["environment"].items() - before["environment"].items()
assert after == before, ([name for name in before if after[name] != before[name]], new_variables)
"""


def test_the_process_is_left_as_it_was_found_and_progress_goes_to_stderr(shop, tmp_path):
    assert "Training on 1 CPU worker" in python(STATE, shop, tmp_path, NUMBA_NUM_THREADS="2").stderr


def test_a_program_that_listens_gets_the_messages_and_can_silence_them(shop, tmp_path, caplog, capsys):
    with caplog.at_level(logging.INFO):
        distgrow.prepare(shop, tmp_path / "one")
    assert "Read " in caplog.text and not capsys.readouterr().err
    caplog.clear()
    with caplog.at_level(logging.WARNING, "distgrow"):
        distgrow.prepare(shop, tmp_path / "two")
    assert not caplog.text and not capsys.readouterr().err


def test_it_runs_where_neither_the_package_nor_the_home_folder_is_writable(trained, tmp_path):
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not os.environ.get("CI") and subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs Linux mount namespaces")
    home = tmp_path / "home"
    home.mkdir()
    folders = Path(distgrow.__file__).parent, home, trained
    mounts = " && ".join(f"mount --bind -o ro {folder} {folder}" for folder in folders)
    script = "import sys, distgrow; print(distgrow.load(sys.argv[1]).recommend([1])['item_id'].to_pylist())"
    prefix = [*unshare, "sh", "-c", f'unset NUMBA_CACHE_DIR XDG_CACHE_HOME; {mounts} && exec "$@"', "sh"]
    wanted = distgrow.load(trained).recommend([1])["item_id"].to_pylist()
    assert python(script, trained, prefix=prefix, HOME=str(home)).stdout == f"{wanted}\n"
