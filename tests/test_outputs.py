"""No command harms an input or another command's output."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgrow import UserError
from distgrow.retrieval.run import Run
from distgrow.storage import files
from distgrow.storage.table_writer import write

STORED_RERANKER = Path(__file__).parent / "storage" / "stored" / "format-3-reranker"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("recommend {run} --history logs/a.csv --out logs/a.csv", "also an input"),
        ("recommend {run} --users logs/a.csv --out ./logs/../logs/a.csv", "also an input"),
        ("recommend {run} --all --items logs/a.csv --out symbolic.csv", "also an input"),
        ("recommend {run} --all --exclude hard.csv --out logs/a.csv", "also an input"),
        ("recommend {run} --history logs --out hard.csv", "also an input"),
        ("recommend {run} --history logs --out logs/top.csv", "within the input"),
        ("recommend {run} --history logs/*.csv --out logs/top.csv", "within the input"),
        ("similar {run} --items logs/a.csv --out logs/a.csv", "also an input"),
        ("rerank apply {reranker} logs/a.csv --out logs/a.csv", "also an input"),
        ("rerank apply {reranker} lists.csv --history logs/a.csv --out logs/a.csv", "also an input"),
        ("export {run} --items both.parquet --users ./both.parquet", "the same file"),
        ("train logs --out logs/run", "within the input"),
        ("prepare logs --out logs/data", "within the input"),
        ("recommend {run} --all --out sweep/trials.csv", "among the files of"),
        ("train logs --out sweep/runs/mine", "among the files of"),
    ],
)
def test_an_output_that_would_do_harm_is_refused(command, trained, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("logs/a.csv", "sweep/sweep.json", "sweep/trials.csv"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("user,item\n1,2\n")
    Path("symbolic.csv").symlink_to("logs/a.csv")
    Path("hard.csv").hardlink_to("logs/a.csv")
    before = contents(tmp_path)
    status, _, said = command(*arguments.format(run=trained, reranker=STORED_RERANKER).split())
    assert status == 2
    assert message in said
    assert contents(tmp_path) == before


def test_two_writers_of_one_file_each_leave_it_whole(tmp_path):
    out = tmp_path / "top.csv"

    def interrupted_by_another():
        yield pa.table({"n": [1]})
        yield pa.table({"n": [2]})
        write(iter([pa.table({"n": [7, 8]})]), out)
        assert out.read_text().split() == ['"n"', "7", "8"]
        yield pa.table({"n": [3]})

    write(interrupted_by_another(), out)
    assert out.read_text().split() == ['"n"', "1", "2", "3"]
    assert list(tmp_path.iterdir()) == [out]


KILLED = """
import os, sys, pathlib
from distgrow.storage import files
with files.atomic(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    os.kill(os.getpid(), 9)
"""


def test_a_killed_writer_leaves_the_old_file_and_the_next_one_tidies_up(tmp_path):
    out = tmp_path / "top.csv"
    out.write_text("old")
    subprocess.run([sys.executable, "-c", KILLED, out])
    assert out.read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2
    write(iter([pa.table({"n": [1]})]), out)
    assert list(tmp_path.iterdir()) == [out]


def test_a_replaced_file_keeps_its_mode_and_a_link_its_target(tmp_path):
    target = tmp_path / "kept.csv"
    target.touch(0o600)
    link = tmp_path / "link.csv"
    link.symlink_to(target)
    with files.atomic(link) as draft:
        draft.write_text("new")
        assert stat.S_IMODE(draft.parent.stat().st_mode) == 0o700
    assert link.is_symlink()
    assert target.read_text() == "new"
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_what_is_no_ordinary_file_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(UserError, match="no ordinary file"):
        write(iter([pa.table({"n": [1]})]), tmp_path / "pipe.csv")
    assert (tmp_path / "pipe.csv").is_fifo()


def test_removing_a_sweeps_winner_spares_what_a_user_has_put_there(trained, tmp_path):
    best = shutil.copytree(trained, tmp_path / "best")
    (best / "top.csv").touch()
    Run(best).remove()
    assert (best / "top.csv").exists()
    assert not [*best.rglob("*.json"), *best.rglob("*.safetensors")]


FORMULAS = ["=1+1", "+1+1", "-2+3", "@SUM(A1)", "\t=A1", "-a|' /C x'!A0", "'=1+1"]
PLAIN = ["-aB3", "-a-B_3", "@ann", "+4915112345", "a=b", "+aGVsbG8/d29y+bGQhISE=", "'quoted'", "-1.5"]


def test_csv_holds_no_formula_and_parquet_every_id_as_it_is(tmp_path, caplog):
    ids = FORMULAS + PLAIN
    table = pa.table({"id": ids, "score": [-1.5] * len(ids)})
    for name in ("top.csv", "top.parquet"):
        write(iter([table]), tmp_path / name)
    found = pd.read_csv(tmp_path / "top.csv")
    assert found.id.tolist() == [f"'{text}" for text in FORMULAS] + PLAIN
    assert set(found.score) == {-1.5}
    assert pd.read_parquet(tmp_path / "top.parquet").id.tolist() == ids
    assert "'=1+1'" in caplog.text


@given(st.lists(st.text("'=+-@ a(", min_size=1, max_size=4), min_size=1, unique=True))
def test_no_two_ids_merge_in_csv(tmp_path_factory, names):
    out = tmp_path_factory.mktemp("csv") / "top.csv"
    write(iter([pa.table({"id": names})]), out)
    written = out.read_text().splitlines()[1:]
    assert len(set(written)) == len(names)
    assert not any(line.strip('" ').startswith("=") for line in written)
