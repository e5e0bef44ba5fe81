"""What every model is asked, and how its lists are scored.

A visit is one user's events at one time. A question is a visit after the cut by a user with an earlier event.
Its history is what that user did before it, on either side of the cut, and its answer is the visit's items.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.forward.tasks import TASKS, Task

K = 10
MAX_QUESTIONS = 4000
MAX_HISTORY = 1000
SEED = 0

Lists = list[list[int]]  # each question's items, the best first


def write_questions(log: pd.DataFrame, task: Task, cut: str, folder: Path) -> None:
    """Write the events up to the cut, and the histories and answers of a sample of the later visits."""
    begin, end = task.period(cut)
    log = log[log["timestamp"] <= end]
    if not task.ties_in_order:
        log = log.iloc[np.random.RandomState(SEED).permutation(len(log))]
    log = log.sort_values(["user_id", "timestamp"], kind="stable").reset_index(drop=True)

    by_user = log.groupby("user_id", sort=False)
    position = by_user.cumcount()
    earlier = position  # how many of the user's events come before this event's visit
    if not task.ties_in_order:
        earlier = position.groupby([log["user_id"], log["timestamp"]]).transform("min")
    visit_row = log.index - position + earlier

    is_target = (log["timestamp"] > begin) & (earlier > 0)
    if task.target_type:
        is_target &= log["event_type"] == task.target_type
    visits = np.unique(visit_row[is_target])
    sample = np.sort(np.random.default_rng(SEED).permutation(visits)[:MAX_QUESTIONS])

    answers = log.loc[is_target & visit_row.isin(sample), ["user_id", "item_id"]]
    answers["question"] = np.searchsorted(sample, visit_row[answers.index])
    lengths = earlier.to_numpy()[sample].clip(max=MAX_HISTORY)
    rows = [np.arange(row - length, row) for row, length in zip(sample, lengths, strict=True)]
    histories = log.iloc[np.concatenate(rows)].assign(question=np.arange(len(sample)).repeat(lengths))

    folder.mkdir(parents=True, exist_ok=True)
    log[log["timestamp"] <= begin].to_parquet(folder / "past.parquet", index=False)
    histories.to_parquet(folder / "histories.parquet", index=False)
    answers.to_parquet(folder / "answers.parquet", index=False)


@dataclass
class Questions:
    """One cut of one task, as `write_questions` left it in a folder."""

    name: str
    cut: str
    data: Path
    work: Path

    @property
    def task(self) -> Task:
        return TASKS[self.name]

    @property
    def results(self) -> Path:
        """The folder that holds each model's result."""
        return self.work / "results" / self.cut / self.name

    @cached_property
    def folder(self) -> Path:
        folder = self.work / "questions" / self.cut / self.name
        if not (folder / "answers.parquet").exists():
            write_questions(self.task.read_log(self.data), self.task, self.cut, folder)
        return folder

    @cached_property
    def past(self) -> pd.DataFrame:
        """The events that a model may learn from, by user and time."""
        return pd.read_parquet(self.folder / "past.parquet")

    @cached_property
    def histories(self) -> pd.DataFrame:
        """The questions' earlier events, by `question` and time."""
        return pd.read_parquet(self.folder / "histories.parquet")

    @cached_property
    def answers(self) -> list[set[int]]:
        answers = pd.read_parquet(self.folder / "answers.parquet")
        return [set(items) for _, items in answers.groupby("question")["item_id"]]

    @cached_property
    def users(self) -> np.ndarray:
        """Whose each question is."""
        return self.histories.groupby("question")["user_id"].first().to_numpy()

    @cached_property
    def trending(self) -> list[int]:
        """The items of the trend window, from the one with most events down."""
        items = self.recent(self.task.trend_window)["item_id"]
        counts = items.groupby(items, sort=False).size()
        return counts.sort_values(ascending=False, kind="stable").index.tolist()

    def __len__(self) -> int:
        return len(self.users)

    def age(self, events: pd.DataFrame) -> pd.Series:
        """How long before the cut each event was."""
        return self.task.period(self.cut)[0] - events["timestamp"]

    def recent(self, window: str | None) -> pd.DataFrame:
        """The past's last `window`, or all of it."""
        if window is None:
            return self.past
        return self.past[self.age(self.past) < pd.Timedelta(window)]

    def ndcg(self, lists: Lists) -> np.ndarray:
        """Each question's NDCG@10."""
        discounts = 1 / np.log2(np.arange(2, K + 2))
        scores = []
        for items, answer in zip(lists, self.answers, strict=True):
            ranks = [rank for rank, item in enumerate(distinct(items)) if item in answer]
            scores.append(discounts[ranks].sum() / discounts[: len(answer)].sum())
        return np.array(scores)


def distinct(items: list[int]) -> list[int]:
    """The first K different items."""
    return list(dict.fromkeys(items))[:K]
