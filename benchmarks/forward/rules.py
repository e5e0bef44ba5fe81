"""The one-line rules that a model has to beat."""

from itertools import islice

import pandas as pd

from benchmarks.forward.questions import K, Lists, Questions, distinct

HALF_LIFE = 6  # of a user's own counts, in trend windows


def own_items(questions: Questions) -> Lists:
    return [items.tolist() for _, items in questions.histories.groupby("question")["item_id"]]


def trending(questions: Questions) -> Lists:
    """What had most events just before the cut."""
    if questions.task.repeats:
        return [questions.trending[:K]] * len(questions)
    lists = []
    for seen in map(set, own_items(questions)):
        unseen = (item for item in questions.trending if item not in seen)
        lists.append(list(islice(unseen, K)))
    return lists


def own_frequent(questions: Questions) -> Lists:
    """The user's own items, by a count that decays."""
    events = questions.histories
    age = events.groupby("question")["timestamp"].transform("last") - events["timestamp"]
    weights = 0.5 ** (age / pd.Timedelta(questions.task.trend_window) / HALF_LIFE)
    counts = weights.groupby([events["question"], events["item_id"]]).sum()
    ranked = counts.sort_values(ascending=False, kind="stable").reset_index()
    lists = [items.tolist()[:K] for _, items in ranked.groupby("question")["item_id"]]
    return filled(lists, trending(questions))


def own_latest(questions: Questions) -> Lists:
    """The user's own items, the latest first."""
    return filled([items[::-1] for items in own_items(questions)], trending(questions))


def filled(lists: Lists, fallback: Lists) -> Lists:
    """Each list, made up to K items from the fallback's."""
    return [distinct(items + more) for items, more in zip(lists, fallback, strict=True)]


RULES = {"trending": trending, "own-frequent": own_frequent, "own-latest": own_latest}
