"""`evaluate --test`: a finished run on later events."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow.data.prepared import Prepared
from distgrow.data.synthetic import basket_log

overlap = pytest.importorskip("distgrow.retrieval.evaluation.overlap")

BRIEF = {"train.max_steps": 10, "model.memory": False}
DISCOUNTS = 1 / np.log2(np.arange(10) + 2)


@pytest.fixture(scope="module")
def log():
    """With baskets, and after its first nine tenths with new items and new users."""
    events = basket_log(users=300, items=100).to_pandas()
    return events.sort_values("timestamp", kind="stable", ignore_index=True)


def until(log, share):
    return log[log.timestamp <= log.timestamp.quantile(share)]


def after(log, share):
    return log[log.timestamp > log.timestamp.quantile(share)]


@pytest.fixture(scope="module")
def run(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("later") / "run"
    distgrow.fit(until(log, 0.85), path, BRIEF)
    return path


@pytest.fixture(scope="module")
def report(run, log):
    return distgrow.evaluate(run, test=after(log, 0.85))


def ndcg(listed, answers):
    found = sum(gain for gain, item in zip(DISCOUNTS, listed, strict=False) if item in answers)
    return found / DISCOUNTS[: len(answers)].sum()


def lists_of(table):
    return table.to_pandas().groupby("user_id").item_id.agg(list)


def test_visit_by_visit_it_scores_the_lists_that_recommend_gives(run, log, report):
    histories = []
    answers = []
    first_visits = 0
    for (user, time), basket in after(log, 0.85).groupby(["user_id", "timestamp"]):
        history = log[(log.user_id == user) & (log.timestamp < time)]
        if history.empty:
            first_visits += 1
        else:
            histories.append(history.assign(user_id=10_000 + len(answers)))
            answers.append(set(basket.item_id))
    lists = lists_of(distgrow.load(run).recommend(history=pd.concat(histories)))
    assert report["ndcg@10"] == pytest.approx(np.mean(list(map(ndcg, lists, answers))), abs=1e-3)
    assert (report["visits"], report["first_visits"]["visits"]) == (len(answers), first_visits)
    assert report["new_items"]["events"] > 0
    assert report["history_only"] == 0


def test_over_the_period_it_scores_one_list_for_each_user(run, log, report, tmp_path, command):
    later = after(log, 0.85)
    answers = later.groupby("user_id").item_id.agg(set)
    lists = lists_of(distgrow.load(run).recommend(answers.index.tolist()))
    expected = list(map(ndcg, lists, answers))
    assert report["period"]["ndcg@10"] == pytest.approx(np.mean(expected), abs=1e-3)

    later.to_csv(tmp_path / "later.csv", index=False)
    status, text, _ = command(
        "evaluate", run, "--test", tmp_path / "later.csv", "--per-user", tmp_path / "u.csv"
    )
    assert status == 0 and "One list for each" in text
    rows = pd.read_csv(tmp_path / "u.csv")
    assert rows.user_id.tolist() == answers.index.tolist()
    assert rows["period_ndcg@10"].mean() == pytest.approx(report["period"]["ndcg@10"])
    for column, figures in (("ndcg@10", report), ("trending_ndcg@10", report["baselines"]["trending"])):
        assert (rows[column] * rows.visits).sum() / rows.visits.sum() == pytest.approx(figures["ndcg@10"])
    assert not (run / "metrics.json").exists()


def test_learned_events_and_the_order_of_rows_change_no_figure(run, log, report):
    straggler = until(log, 0.5).tail(1).assign(user_id=9999)
    whole = pd.concat([log, straggler]).sample(frac=1, random_state=0)
    assert distgrow.evaluate(run, test=whole) == report | {"history_only": len(until(log, 0.85)) + 1}


def test_a_log_with_nothing_later_is_refused(run, log):
    with pytest.raises(distgrow.UserError, match="nothing to score"):
        distgrow.evaluate(run, test=until(log, 0.85))


def test_two_runs_are_compared_on_the_events_that_neither_has_learned(run, log, tmp_path):
    newer = tmp_path / "newer"
    distgrow.fit(until(log, 0.95), newer, BRIEF)
    both = distgrow.evaluate(run, test=after(log, 0.85), against=newer)
    alone = distgrow.evaluate(newer, test=after(log, 0.95))
    assert both["history_only"] == len(after(log, 0.85)) - len(after(log, 0.95))
    for ours, theirs in ((both, alone), (both["period"], alone["period"])):
        assert ours["visits"] == theirs["visits"]
        assert ours["against"]["ndcg@10"] == pytest.approx(theirs["ndcg@10"])
        paired = ours["against"]["difference"]
        assert paired["mean"] == pytest.approx(ours["ndcg@10"] - theirs["ndcg@10"])
        assert paired["ci95"][0] < paired["mean"] < paired["ci95"][1]
    json.dumps(both, allow_nan=False)


def test_a_run_does_not_differ_from_its_copy(run, log, tmp_path):
    against = distgrow.evaluate(run, test=log, against=shutil.copytree(run, tmp_path / "copy"))["against"]
    assert (against["difference"]["mean"], against["winner"]) == (0, None)


def test_without_times_the_log_follows_the_stored_events_or_repeats_them(log, tmp_path):
    columns = ["user_id", "item_id"]
    distgrow.fit(until(log, 0.85)[columns], tmp_path / "run", BRIEF)
    report = distgrow.evaluate(tmp_path / "run", test=after(log, 0.85)[columns])
    assert report["events"] + report["first_visits"]["visits"] == len(after(log, 0.85))
    whole = distgrow.evaluate(tmp_path / "run", test=log[columns])
    assert whole == report | {"history_only": len(until(log, 0.85))}


def test_the_log_is_read_with_the_runs_columns_filters_and_target_types(log, tmp_path):
    kinds = np.array(["view", "buy", "return"])[np.arange(len(log)) % 3]
    times = pd.to_datetime(log.timestamp, unit="s").astype("datetime64[s]")
    typed = pd.DataFrame({"who": log.user_id, "what": log.item_id, "timestamp": times, "did": kinds})
    columns = {"user_column": "who", "item_column": "what", "event_column": "did"}
    run = tmp_path / "run"
    distgrow.fit(until(typed, 0.85), run, BRIEF, event_types="view,buy", target_types="buy", **columns)
    later = after(typed, 0.85)
    report = distgrow.evaluate(run, test=later)
    assert report["period"]["events"] == len(later[later.did == "buy"].drop_duplicates(["who", "what"]))

    other_form = later.rename(columns={"who": "guest"}).astype({"timestamp": "datetime64[ms]"})
    assert distgrow.evaluate(run, test=other_form, user_column="guest")["ndcg@10"] == report["ndcg@10"]
    with pytest.raises(distgrow.UserError, match="a type to predict"):
        distgrow.evaluate(run, test=later[later.did == "view"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--against", "run"], "--against goes with --test"),
        (["--per-user", "users.csv"], "--per-user goes with --test"),
        (["--test", "later.csv", "--per-user", "later.csv"], "also an input"),
        (["--test", "later.csv", "--per-user", "users.txt"], "--per-user must be"),
    ],
)
def test_a_mistake_gives_one_message(run, log, flags, message, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log.to_csv("later.csv", index=False)
    status, _, error = command("evaluate", run, *flags)
    assert status == 2 and message in error


@given(old=st.lists(st.integers(0, 1), min_size=1), new=st.lists(st.integers(0, 1), min_size=1))
def test_the_overlap_is_the_longest_end_of_the_old_events_that_the_new_begin_with(old, new):
    is_new = np.repeat(np.int8([0, 1]), [len(old), len(new)])
    events = pa.table({"item": np.int32(old + new), "new": is_new})
    both = Prepared(events, pa.table({"id": [0], "events": [len(is_new)]}), pa.table({"id": [0, 1]}))
    longest = max(size for size in range(min(len(old), len(new)) + 1) if old[len(old) - size :] == new[:size])
    assert len(overlap.without_overlap(both, None).item) == len(is_new) - longest
