"""distgrow as a user runs it: `train`, `recommend --history` and `evaluate`."""

import json
from pathlib import Path

import pandas as pd

from benchmarks import timing
from benchmarks.forward.questions import Lists, Questions
from benchmarks.forward.search import scored
from benchmarks.pages import Results
from benchmarks.runs import fresh


def train_flags(questions: Questions, folder: Path, ids_only: bool) -> list[str]:
    """The flags that describe the log. With `ids_only`, the item table is cut down to its ids in `folder`."""
    task = questions.task
    flags = []
    if task.item_table:
        table = questions.data / task.item_table
        if ids_only:
            pd.read_parquet(table, columns=["item_id"]).to_parquet(folder / "ids.parquet", index=False)
            table = folder / "ids.parquet"
        flags += ["--item-table", str(table)]
    if task.target_type:
        flags += ["--target-types", task.target_type]
    if task.ties_in_order:
        flags += ["--ties", "order"]
    return flags


def new_user_ids(questions: Questions) -> pd.Index:
    """An id for each question that the log does not have, so that only the given history counts."""
    users = questions.past["user_id"]
    numbers = pd.RangeIndex(len(questions))
    if pd.api.types.is_integer_dtype(users):
        return numbers + int(users.max()) + 1
    return users.max() + "/" + numbers.astype(str)


def recommend(questions: Questions, run: Path) -> Lists:
    given = run.with_name("histories.parquet")
    top = run.with_name("top.parquet")
    users = new_user_ids(questions)
    histories = questions.histories.assign(user_id=users[questions.histories["question"]])
    histories.drop(columns="question").to_parquet(given, index=False)
    timing.command("-m", "distgrow", "recommend", run, "--history", given, "--out", top)
    rows = pd.read_parquet(top).astype({"user_id": users.dtype, "item_id": "int64"}).sort_values("rank")
    lists = {user: items.tolist() for user, items in rows.groupby("user_id")["item_id"]}
    return [lists.get(user, []) for user in users]


def measure_distgrow(model: str, questions: Questions) -> Results:
    """The outcome of a run with default settings, beside the figure that its `evaluate` gives."""
    folder = fresh(questions.work / "runs" / questions.cut / questions.name / model)
    folder.mkdir(parents=True)
    run = folder / "run"
    flags = train_flags(questions, folder, ids_only=model == "distgrow-ids")
    training = timing.command(
        "-m", "distgrow", "train", questions.folder / "past.parquet", "--out", run, *flags
    )
    lists = recommend(questions, run)
    evaluation = json.loads(timing.command("-m", "distgrow", "evaluate", run, "--json")["output"])
    return scored(questions, lists) | {
        "flags": flags,
        "train_seconds": training["seconds"],
        "evaluate_ndcg": evaluation["ndcg@10"],
    }
