"""The counts and the evidence, against their definitions."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distgrow.data.arrays import offsets_of
from distgrow.data.histories import Histories
from distgrow.data.prepared import ATTRIBUTE_SLOTS
from distgrow.partition.similar import similar_items
from distgrow.partition.tree import Tree
from distgrow.rescoring import content, counting, neighbours, own_items, shortlist, statistics
from distgrow.rescoring.own_items import Timeline
from distgrow.rescoring.recipe import Decay, Recipe, type_weights_of
from tests.rescoring import small
from tests.rescoring.small import ITEMS, NOW, PACE, events_of, places_of, visits_of

KIND_WEIGHTS = [1, 1, 0.5, 0.5]  # of the four counts, in a neighbour's strength
RECIPE = Recipe(PACE, history=True, trends=True, type_weights=((small.VIEW, 0.25), (small.BUY, 0.5)))


def dense_counts(training, weights):
    """[item, neighbour, kind], from the definition. An event counts for its own item by its weight."""
    counts = np.zeros((ITEMS, ITEMS, counting.KINDS))
    for user in range(len(training)):
        events = events_of(training, user)
        visits = visits_of(training, user)
        weight = weights[places_of(training, user)]
        for distance in range(1, counting.REACH + 1):
            earlier = events[:-distance]
            later = events[distance:]
            apart = visits[distance:] - visits[:-distance]
            after = np.select(
                [apart == 0, apart == 1], [counting.SHORTLY_BEFORE, counting.NEXT], counting.SOON_AFTER
            )
            before = np.where(apart == 1, counting.JUST_BEFORE, counting.SHORTLY_BEFORE)
            np.add.at(counts, (earlier, later, after), weight[:-distance] / np.maximum(apart, 1))
            np.add.at(counts, (later, earlier, before), weight[distance:] / np.maximum(apart, 1))
    return counts


def decode(entries):
    """The neighbours, and their counts [neighbours, kinds]."""
    codes = (entries[:, None] >> (8 * np.arange(counting.KINDS))) & 255
    return entries >> 32, np.expm1(codes / counting.CODE_SCALE)


def strongest(training, items, decay=None):
    tree = Tree.of(np.zeros((ITEMS, 1), int), np.bincount(training.item, minlength=ITEMS), False)
    return counting.strongest(counting.Occurrences.of(training, tree.row, 0, ITEMS, decay), items, tree)


def assert_are_the_strongest(found, items, counts, tolerance=0.0):
    entries_by_item = np.split(found.entries, offsets_of(found.sizes)[1:-1])
    for item, entries in zip(items, entries_by_item, strict=True):
        stored_neighbours, stored_counts = decode(entries)
        strengths = counts[item] @ KIND_WEIGHTS
        expected = np.sort(strengths[strengths > 0])[-counting.NEIGHBOURS :]
        np.testing.assert_allclose(np.sort(strengths[stored_neighbours]), expected, atol=tolerance)
        np.testing.assert_allclose(1 + stored_counts, 1 + counts[item, stored_neighbours], rtol=0.03)


@given(seed=st.integers(0, 999), make=st.sampled_from([small.random_histories, small.timed_histories]))
def test_an_item_keeps_its_strongest_neighbours_with_their_counts_by_events_or_by_baskets(seed, make):
    training = make(seed)
    items = np.append(0, np.random.default_rng(seed).permutation(ITEMS)[:40])
    found = strongest(training, items)

    last_items, is_real = training.latest(counting.LATE_EVENTS)
    halved = is_real * 0.5 ** np.arange(counting.LATE_EVENTS)[::-1]
    np.testing.assert_allclose(found.late, np.bincount(last_items.ravel(), halved.ravel(), ITEMS)[items])
    assert_are_the_strongest(found, items, dense_counts(training, np.ones(len(training.item))))


def test_recent_counts_halve_with_age_and_leave_out_very_old_events_and_those_from_the_future():
    training = small.timed_histories(0)
    decay = Decay(now=450.0, half_life=50.0)
    half_lives = (decay.now - training.seconds(np.arange(len(training.item)))) / decay.half_life
    weights = np.where((half_lives >= 0) & (half_lives < 8), 0.5**half_lives, 0)
    items = np.arange(40)
    counts = dense_counts(training, weights)
    assert_are_the_strongest(strongest(training, items, decay), items, counts, tolerance=0.005)


@pytest.mark.parametrize("keep_seen", [False, True])
def test_the_shortlist_adds_the_items_that_the_counts_favour(keep_seen):
    model = small.with_counts_alone({})
    tree = model.tree
    (chunk,) = model.sources.transitions.chunks
    histories = small.random_histories(1, users=8)
    likeliest = np.arange(8 * shortlist.FROM_NETWORK).reshape(8, -1) % ITEMS
    items, evidence, _ = model.sources.shortlist(histories, model.known, likeliest, keep_seen)

    for user in range(8):
        newest_first = events_of(histories, user)[::-1]
        strength = np.zeros(ITEMS)
        for age, row in enumerate(tree.row[newest_first[: neighbours.SOURCE_EVENTS]]):
            stored, counts = decode(chunk.entries[chunk.offsets[row] : chunk.offsets[row + 1]])
            strength[stored] += 5000 * 0.7**age * (counts @ KIND_WEIGHTS) / (tree.count[row] + 2)
        lately_seen = np.zeros(ITEMS)
        if keep_seen:
            np.add.at(lately_seen, newest_first, 1000 / (1 + np.arange(len(newest_first))))

        is_listed = items[user] >= 0
        listed = items[user, is_listed]
        columns = evidence[0][user, is_listed].T
        np.testing.assert_allclose(columns[neighbours.STRENGTH], strength[listed], rtol=1e-4)
        np.testing.assert_allclose(columns[neighbours.LATELY_SEEN], lately_seen[listed], rtol=1e-4)

        scores = strength + lately_seen
        excluded = likeliest[user] if keep_seen else np.append(likeliest[user], newest_first)
        eligible = np.delete(scores, excluded)
        best = np.sort(eligible[eligible > 0])[::-1][: shortlist.FROM_COUNTS]
        np.testing.assert_allclose(scores[listed[shortlist.FROM_NETWORK :]], best, rtol=1e-4)


def plain_statistics(training, item, now):
    """By column. Events that are later than `now` have no age."""
    found = np.zeros(statistics.STATISTICS)
    all_ages = []
    for user in range(len(training)):
        places = places_of(training, user)[events_of(training, user) == item]
        if not len(places):
            continue
        ages = (now - training.seconds(places)) / PACE
        found[statistics.USERS] += 1
        found[statistics.REPEATS] += len(places) - 1
        found[statistics.TARGETS] += (training.type[places] == small.BUY).sum()
        ages = ages[ages >= 0]
        if len(ages):
            found[statistics.INTERVALS] += ages[0] - ages[-1]
            found[statistics.TRENDS :] += 0.5 ** (ages[-1] / statistics.HALF_LIVES)
        all_ages += ages.tolist()
    found[statistics.FIRST_AGE] = max(all_ages, default=0)
    found[statistics.LAST_AGE] = min(all_ages, default=0)
    return found


@pytest.mark.parametrize("wrong_clocks", [False, True])
def test_a_shards_statistics_are_its_items_users_repeats_ages_and_trends(wrong_clocks):
    training = small.timed_histories(0, items=40)
    now = NOW + 20
    if wrong_clocks:
        training.time[training.stop[::2] - 1] += 10**6
    row_of = np.random.default_rng(0).permutation(40).astype(np.int32)
    found = statistics.count_statistics(training, row_of, 3, 36, RECIPE, now)
    expected = [plain_statistics(training, item, now) for item in np.argsort(row_of)[3:36]]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_trending_items_do_not_depend_on_the_shards():
    rng = np.random.default_rng(0)
    items = rng.permutation(900)
    counts = rng.integers(0, 20, (900, statistics.STATISTICS)).astype(np.float32)

    def trending(shards):
        workers = [statistics.Trending() for _ in shards]
        for worker, rows in zip(workers, shards, strict=True):
            for chunk in np.array_split(rows, 2):
                worker.add(items[chunk], counts[chunk])
        return statistics.Trending.merged([worker.leaders for worker in workers])

    found = trending([np.arange(900)])
    assert found == trending(np.split(np.arange(900), [100, 100, 700]))
    assert len(set(found)) == len(found)
    assert set(items[counts[:, statistics.RECENT] == 19]) <= set(found)


def plain_own_evidence(histories, user, item):
    """Some columns, by their numbers."""
    places = places_of(histories, user)
    has_item = histories.item[places] == item
    visits = visits_of(histories, user)
    visit_ages = np.unique(visits[-1] - visits[has_item])
    seconds = histories.seconds(places)
    ages = own_items._AGE_SCALE * np.unique(seconds[-1] - seconds[has_item]) / PACE
    is_purchase = histories.type[places][has_item] == small.BUY
    return {
        own_items.VISITS: len(visit_ages),
        own_items._BY_VISITS: 10 * (0.5 ** (visit_ages / own_items._VISIT_HALF_LIVES[0])).sum(),
        own_items._LAST_VISIT: visit_ages[0],
        own_items._FIRST_VISIT: visit_ages[-1],
        own_items._LAST_AGE: ages[0],
        own_items._FIRST_AGE: ages[-1],
        own_items._LAST_INTERVAL: ages[1] - ages[0] if len(ages) > 1 else 0,
        own_items._MEAN_INTERVAL: np.diff(ages).mean() if len(ages) > 1 else 0,
        own_items._RETURNS: 1 + (np.diff(visit_ages) > 1).sum(),
        own_items._TARGETS: is_purchase.sum(),
        own_items._LAST_IS_TARGET: is_purchase[-1],
    }


@settings(max_examples=8)
@given(seed=st.integers(0, 999))
def test_each_own_item_is_nominated_once_with_how_often_and_how_lately_it_came(seed):
    histories = small.timed_histories(seed, users=6, items=12)
    items = np.full((6, 15), -1)
    items[:, :2] = [0, 99]
    evidence = Timeline.of(histories, RECIPE).nominate(items, filled=2)
    for user in range(6):
        own = set(events_of(histories, user))
        assert sorted(items[user, items[user] >= 0]) == sorted(own | {0, 99})
        for item, found in zip(items[user], evidence[user], strict=True):
            if item not in own:
                assert not found.any()
                continue
            expected = plain_own_evidence(histories, user, item)
            np.testing.assert_allclose(found[list(expected)], list(expected.values()), rtol=1e-4, atol=1e-2)


def test_a_history_that_is_longer_than_what_is_read_nominates_its_latest_items():
    events = 3 * own_items.READ_EVENTS
    histories = Histories.packed(np.arange(events, dtype=np.int32), np.array([events]))
    items = np.full((1, 3), -1)
    Timeline.of(histories, Recipe()).nominate(items, filled=0)
    assert items.tolist() == [[events - 1, events - 2, events - 3]]


def test_evidence_is_not_negative_where_times_run_backwards_as_between_the_files_of_a_given_split():
    histories = small.timed_histories(0, items=12)
    shuffled = replace(histories, time=np.random.default_rng(0).permutation(histories.time))
    timeline = Timeline.of(shuffled, RECIPE)
    assert timeline.nominate(np.full((len(histories), 12), -1), filled=0).min() == 0
    assert timeline.user_evidence().min() >= 0


def test_a_type_weighs_by_how_often_it_leads_to_a_purchase_of_its_item():
    cart = 7
    item = np.tile(np.array([1, 2, 2], np.int32), 50)
    types = np.tile(np.array([small.VIEW, cart, small.BUY], np.uint32), 50)
    histories = replace(Histories.packed(item, np.full(50, 3)), type=types, schema=small.SCHEMA)
    recipe = Recipe(type_weights=type_weights_of(histories))
    weights = recipe.weights_of(np.array([small.VIEW, cart, small.BUY, 8], np.uint32))
    np.testing.assert_allclose(weights, [0, 1, 0, 1 / 3], atol=0.02)


def test_an_items_tokens_get_their_shares_of_the_users_fading_profile():
    described = small.content()
    offsets, tokens, weights = described.attributes
    histories = small.with_unknown_items(1, users=5)
    items = np.random.default_rng(0).integers(-1, ITEMS + small.BEYOND, (5, 30))
    columns = len(content._HALF_LIVES) * ATTRIBUTE_SLOTS
    found = described.evidence(Timeline.of(histories, RECIPE), items)[..., -columns:]

    def mentions(item):
        return np.arange(offsets[item], offsets[item + 1]) if 0 <= item < ITEMS else np.arange(0)

    expected = np.zeros((*items.shape, len(content._HALF_LIVES), ATTRIBUTE_SLOTS))
    for (user, place), item in np.ndenumerate(items):
        visits = visits_of(histories, user)
        fading = 0.5 ** ((visits[-1] - visits)[:, None] / content._HALF_LIVES)
        for mention in mentions(item):
            has_token = [tokens[mention] in tokens[mentions(own)] for own in events_of(histories, user)]
            share = fading[has_token].sum(0) / fading.sum(0)
            expected[user, place, :, tokens[mention] % ATTRIBUTE_SLOTS] += 4 * weights[mention] * share
    assert expected.any()
    np.testing.assert_allclose(found, expected.reshape(found.shape), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("described", [0, 1, 3, 50])
def test_similar_items_are_the_other_described_ones_by_falling_cosine(described):
    features = np.zeros((60, 5), np.float32)
    features[10 : 10 + described] = np.random.default_rng(0).normal(2, 1, (described, 5))
    found = similar_items(features, 4)
    centred = features - features.sum(0) / max(described, 1)
    is_described = features.any(1)
    for item in range(60):
        others = np.flatnonzero(is_described & is_described[item] & (np.arange(60) != item))
        cosines = centred[others] @ centred[item] / np.linalg.norm(centred[others], axis=1)
        assert found[item, found[item] >= 0].tolist() == others[np.argsort(-cosines)[:3]].tolist()
