import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgrow
from distgrow.config import requested
from distgrow.data.histories import Histories
from distgrow.data.schema import EventSchema
from distgrow.data.visits import questions_of
from distgrow.distributed.communicator import Communicator
from distgrow.retrieval.evaluation import metrics
from distgrow.retrieval.loading import load_network
from distgrow.retrieval.run import Run
from distgrow.retrieval.top_k import TopK
from tests import reference

baselines = pytest.importorskip("distgrow.retrieval.evaluation.baselines")
comparison = pytest.importorskip("distgrow.retrieval.evaluation.comparison")
own_items = pytest.importorskip("distgrow.retrieval.evaluation.own_items")
reports = pytest.importorskip("distgrow.retrieval.evaluation.report")

MISS = metrics.LIST_LENGTH  # the first rank that counts for nothing
BRIEF = {"train.max_steps": 2, "model.memory": False}


def single(targets):
    return Histories.packed(np.asarray(targets, np.int32), np.ones(len(targets), np.int64))


def ranks_in(items, scores, targets):
    return np.minimum(metrics.places_in(items, scores, single(targets)) + 1, MISS)


def hits_at(ranks):
    return metrics.Hits.at(ranks - 1, np.arange(len(ranks)))


@pytest.mark.parametrize(
    ("scores", "rank"),
    [
        ([3, 2, 1], 2),
        ([2, 2, 2], 3),
        ([np.inf, 2, 1], 2),
        ([3, 2, np.nan], 3),
        ([3, np.nan, 1], MISS),
        ([np.inf] * 3, MISS),
    ],
)
def test_ties_and_nan_count_against_the_model(scores, rank):
    assert ranks_in(np.array([[5, 6, 7]]), np.array([scores], float), np.array([6])) == [rank]


def test_a_target_outside_the_list_is_a_miss_and_stays_in_the_mean():
    ranks = ranks_in(np.array([[5, 6, 7]] * 2), np.array([[3.0, 2, 1]] * 2), np.array([7, 9]))
    figures = metrics.means(hits_at(ranks))
    assert (figures["hr@10"], figures["ndcg@10"], figures["mrr@10"]) == pytest.approx((0.5, 0.25, 1 / 6))


@given(seed=st.integers(0, 999))
def test_the_metrics_of_a_basket_equal_their_definitions(seed):
    rng = np.random.default_rng(seed)
    baskets = [rng.permutation(40)[: rng.integers(1, 30)].astype(np.int32) for _ in range(7)]
    answers = Histories.packed(np.concatenate(baskets), np.array(list(map(len, baskets))))
    items = np.array([rng.permutation(40)[:25] for _ in baskets])
    scores = rng.integers(0, 12, items.shape).astype(float)
    hits = metrics.hits_in(items, scores, answers)
    from_places = metrics.Hits.at(
        metrics.places_in(items, scores, answers), np.arange(7).repeat(answers.lengths)
    )
    assert (hits.is_hit == from_places.is_hit).all()

    gains = metrics.gains(hits)
    for row, basket in enumerate(baskets):
        ordered = sorted(zip(-scores[row], np.isin(items[row], basket), strict=True))
        for k in metrics.CUTOFFS:
            ranks = [rank for rank, (_, is_answer) in enumerate(ordered[:k], 1) if is_answer]
            ideal = sum(1 / np.log2(rank + 1) for rank in range(1, min(k, len(basket)) + 1))
            expected = {
                "hr": bool(ranks),
                "ndcg": sum(1 / np.log2(rank + 1) for rank in ranks) / ideal,
                "mrr": 1 / ranks[0] if ranks else 0,
                "precision": len(ranks) / k,
                "recall": len(ranks) / len(basket),
            }
            for name, value in expected.items():
                assert gains[f"{name}@{k}"][row] == pytest.approx(float(value))


def test_copies_of_one_users_events_do_not_narrow_the_interval():
    ranks = np.array([1, 21] * 50)
    users = np.arange(100)
    margin = 1.96 * np.std(ranks == 1, ddof=1) / 100**0.5
    expected = pytest.approx([0.5 - margin, 0.5 + margin])
    assert metrics.intervals(hits_at(ranks), users)["hr@10"] == expected
    assert metrics.intervals(hits_at(ranks.repeat(5)), users.repeat(5))["hr@10"] == expected


def test_an_interval_has_width_even_where_the_events_show_no_spread():
    misses = hits_at(np.full(100, MISS))
    assert metrics.intervals(misses, np.arange(100))["hr@10"] == [0, 0.03]
    of_one_user = np.zeros(2, int)
    assert metrics.intervals(hits_at(np.array([1, 21])), of_one_user)["hr@10"] == [0, 1]


def events_of(histories, user):
    return histories[user : user + 1].events()


def rank_among(scores, target, seen, slack=0.0):
    """The target's rank among the unseen items, behind all that come within `slack` of it."""
    if target in seen:
        return MISS
    rivals = np.delete(scores, seen)
    return min(MISS, (rivals >= scores[target] - slack).sum())


def dense_transitions(training, items):
    counts = np.zeros((items, items))
    for user in range(len(training)):
        events = events_of(training, user)
        for distance in range(1, 6):
            np.add.at(counts, (events[:-distance], events[distance:]), 1 / distance)
            np.add.at(counts, (events[distance:], events[:-distance]), 0.5 / distance)
    return counts / np.maximum(counts.sum(1, keepdims=True), 1e-9)


@given(seed=st.integers(0, 999), drop_seen=st.booleans())
def test_baselines_equal_their_definitions(seed, drop_seen):
    rng = np.random.default_rng(seed)
    items = 30
    training = Histories.packed(rng.integers(0, items, 66, np.int32), rng.permutation(12))
    asked = Histories.packed(rng.integers(0, items, 66, np.int32), rng.permutation(12))
    targets = rng.integers(0, items, 12, np.int32)
    popularity = np.bincount(training.item, minlength=items)
    matrix = dense_transitions(training, items)

    def ranks(ranking):
        return ranks_in(*ranking(asked, metrics.LIST_LENGTH, drop_seen), targets)

    by_popularity = ranks(baselines.popularity(popularity, items))
    by_transitions = ranks(baselines.transitions(training, items, asked))
    for user, target in enumerate(targets):
        history = events_of(asked, user)
        seen = history if drop_seen else []
        assert by_popularity[user] == (rank_among(popularity, target, seen) if popularity[target] else MISS)
        scores = np.zeros(items)
        for age, item in enumerate(history[::-1][:5]):
            scores += matrix[item] / 2**age
        if scores[target] == 0:
            assert by_transitions[user] == MISS
        else:  # rounding decides near ties
            best_case = min(MISS, 1 + (np.delete(scores, seen) > scores[target] + 1e-6).sum())
            assert best_case <= by_transitions[user] <= rank_among(scores, target, seen, slack=1e-6)


@given(seed=st.integers(0, 999), baskets=st.booleans(), has_clock=st.booleans())
def test_the_rules_of_own_items_equal_their_definitions(seed, baskets, has_clock):
    rng = np.random.default_rng(seed)
    lengths = rng.permutation(12)
    time = np.cumsum(rng.integers(0, 3, 66))
    schema = EventSchema(baskets=baskets, seconds_per_tick=2.0 if has_clock else None)
    packed = Histories.packed(rng.integers(0, 15, 66, np.int32), lengths)
    asked = Histories(packed.item, packed.start, packed.stop, time=time, schema=schema)
    counts = rng.integers(0, 4, 15, np.int32)
    filler = baselines.popularity(counts, 15)
    frequent, _ = own_items.by_frequency(1.0, counts, filler)(asked, 6, True)
    recent, _ = own_items.by_recency(counts, filler)(asked, 6, True)

    for user in range(12):
        events = np.arange(asked.start[user], asked.stop[user])
        history = asked.item[events]
        visit = np.unique(time[events] if baskets else events, return_inverse=True)[1]
        moment = 2.0 * time[events] if has_clock else visit
        weights = {item: (0.5 ** (moment[-1] - moment[history == item])).sum() for item in history}
        last_visits = dict(zip(history, visit, strict=True))
        others = [item for item in np.argsort(-counts, kind="stable") if counts[item] and item not in history]
        for found, scores in ((frequent, weights), (recent, last_visits)):
            own = [
                item for *_, item in sorted((-score, -counts[item], item) for item, score in scores.items())
            ]
            assert found[user].tolist() == [*own, *others, *[-1] * 6][:6]


@pytest.mark.parametrize(
    ("leads", "winner", "rule", "words"),
    [
        ({"a": (0.2, 0.1), "b": (0.3, 0.1)}, "model", "a", "No rule wins"),
        ({"a": (0.2, 0.1), "b": (0.3, 0.4)}, None, "b", "not clearly ahead"),
        ({"a": (-0.1, 0.2), "b": (0.3, 0.1)}, None, "a", "is behind"),
        ({"a": (-0.2, 0.1), "b": (-0.3, 0.1)}, "rule", "b", "A rule wins"),
    ],
)
def test_the_verdict_names_the_best_rule_that_is_not_clearly_beaten(leads, winner, rule, words):
    differences = {
        name: {"mean": mean, "ci95": [mean - margin, mean + margin]} for name, (mean, margin) in leads.items()
    }
    verdict = comparison.verdict("distgrow", differences)
    assert (verdict["winner"], verdict["rule"]) == (winner, rule)
    assert words in verdict["text"]


def test_reported_metrics_are_those_of_scoring_every_item(shop, tmp_path):
    settings = BRIEF | {"train.max_steps": 30, "data.split": "leave-one-out", "model.event_features": False}
    distgrow.fit(shop, tmp_path / "run", settings)
    run = Run(tmp_path / "run")
    network, _ = load_network(run, Communicator())
    questions = questions_of(run.data, run.split.test[:12])
    targets = questions.answers.events()
    hits = metrics.model_hits(TopK(network), questions, drop_seen=True)
    for user, target in enumerate(targets):
        history = events_of(questions.histories, user)
        probabilities = np.asarray(reference.Dense(network).probabilities(history.tolist()))
        rank = hits.is_hit[user].argmax() + 1 if hits.is_hit[user].any() else MISS
        assert rank == rank_among(probabilities, target, history)


def test_the_parts_make_up_the_whole_and_coverage_counts_listed_items(trained):
    run = Run(trained)
    report = reports.evaluate(run, Communicator())
    questions = questions_of(run.data, run.split.test)
    targets = questions.answers.events()
    by_popularity = np.argsort(-np.bincount(run.split.training(run.data).events()), kind="stable")
    for figures in (report, report["network"], *report["baselines"].values()):
        assert figures["head"]["events"] == np.isin(targets, by_popularity[:60]).sum()
        assert figures["repeats"]["events"] == questions.histories.contain(targets[:, None]).sum()
        for parts in (("head", "tail"), ("repeats", "first_time")):
            total = sum(figures[part]["events"] * figures[part]["mrr@20"] for part in parts)
            assert total == pytest.approx(figures["mrr@20"] * report["events"])
        assert figures["by_time"][-1]["ndcg@10"] == figures["ndcg@10"]

    waited = questions.seconds - run.split.cut[0]
    assert len(report["by_time"]) > 2
    for span in report["by_time"]:
        assert span["visits"] == (waited <= span["seconds"]).sum()

    listed = set()
    for user in range(len(targets)):
        is_seen = np.isin(by_popularity, events_of(questions.histories, user))
        listed.update(by_popularity[~is_seen][:10])
    assert report["baselines"]["popularity"]["coverage@10"] == len(listed) / 300
    assert report["baselines"]["popularity"]["tail"]["hr@10"] == 0
    # The run drops seen items, and the rules of own items do not.
    assert report["repeats"]["hr@20"] == 0 < report["baselines"]["own recency"]["repeats"]["hr@20"]


def grocery_log():
    """Each of 60 users buys their three staples and one other item on each of 30 days."""
    rng = np.random.default_rng(0)
    rows = []
    for user in range(60):
        staples = rng.permutation(200)[:3]
        for day in range(30):
            time = pd.Timestamp("2024-01-01") + pd.Timedelta(days=day, minutes=user)
            rows += [(user, item, time) for item in (*staples, 200 + rng.integers(100))]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def test_a_basket_is_one_question_and_a_rule_that_wins_is_named(tmp_path, command):
    items = pd.DataFrame({"item": range(300), "name": [f"<i>Tin {number}" for number in range(300)]})
    distgrow.fit(grocery_log(), tmp_path / "run", BRIEF, item_table=items)
    report = json.loads(command("evaluate", tmp_path / "run", "--json")[1])
    assert report["events"] == 4 * report["visits"]
    assert (report["holdout"], report["ties"]) == ("end", "basket")
    assert report["baselines"]["own frequency"]["recall@5"] >= 0.75
    assert report["verdict"]["winner"] == "rule"

    text = command("evaluate", tmp_path / "run")[1]
    assert "A rule wins" in text and "the log's end" in text
    assert max(map(len, text.splitlines()[:-1])) <= 120 and "…" not in text
    distgrow.report(tmp_path / "run", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "A rule wins" in page and "by time since the cut" in page
    assert "&lt;i&gt;Tin " in page and "<i>" not in page


def test_shuffling_tied_rows_changes_no_figure(tmp_path):
    log = grocery_log()
    distgrow.fit(log, tmp_path / "run", BRIEF)
    distgrow.fit(log.sample(frac=1, random_state=0), tmp_path / "shuffled", BRIEF)
    assert distgrow.evaluate(tmp_path / "run") == distgrow.evaluate(tmp_path / "shuffled")


def test_without_times_the_report_says_that_last_events_are_held_out(shop, tmp_path, command):
    distgrow.fit(pd.read_parquet(shop).drop(columns="timestamp"), tmp_path / "run", BRIEF)
    assert "users' last events, since the log has no real times" in command("evaluate", tmp_path / "run")[1]
    report = distgrow.evaluate(tmp_path / "run")
    assert (report["holdout"], report["by_time"]) == ("last", [])
    assert "trending" not in report["baselines"]


def test_trending_finds_the_logs_pace_and_no_rule_lists_an_item_without_training_events(tmp_path):
    """Five old items are read for 70 days, and five others from then on. From day 90 a new one joins."""
    rng = np.random.default_rng(0)
    day = np.arange(100).repeat(20)
    item = np.where(day < 70, rng.integers(0, 5, len(day)), rng.integers(5, 10 + (day >= 90)))
    time = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    log = pd.DataFrame({"user": rng.integers(0, 200, len(day)), "item": item, "time": time})
    distgrow.fit(log, tmp_path / "run", BRIEF | {"data.keep_seen": True})
    figures = distgrow.evaluate(tmp_path / "run")["baselines"]
    assert figures["trending"]["hr@5"] > 0.8 and figures["popularity"]["hr@5"] == 0
    for rule in ("popularity", "trending", "transitions"):
        assert figures[rule]["new_items"]["events"] > 0 == figures[rule]["new_items"]["hr@20"]


def test_only_the_papers_head_is_reported_as_prefergrow(trained):
    assert reports.evaluate(Run(trained), Communicator())["model"] == "distgrow"
    assert reports.model_name(requested({"model.head": "ratio"})) == "PreferGrow"


@pytest.mark.parametrize("kind", ["timestamp[s]", "date32", "int32"])
def test_the_time_split_is_also_judged_against_what_was_popular_lately(tmp_path, kind):
    """Items 0 to 29 are read for 90 days, and from then on items 30 to 33."""
    rng = np.random.default_rng(0)
    day = np.arange(110, dtype=np.int32).repeat(20)
    item = np.where(day < 90, rng.integers(0, 30, len(day)), rng.integers(30, 34, len(day)))
    time = pa.array(day) if kind == "int32" else pa.array(day).cast("date32").cast(kind)
    log = pa.table({"user": rng.integers(0, 200, len(day)), "item": item, "time": time})
    settings = {"data.split": "time", "data.keep_seen": True, "train.max_steps": 2, "model.memory": False}
    distgrow.train(log, tmp_path / "run", settings)
    figures = distgrow.evaluate(tmp_path / "run")["baselines"]
    assert figures["recent popularity"]["hr@5"] == 1
    assert figures["popularity"]["hr@5"] < 1
