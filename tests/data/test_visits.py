"""Baskets in batches, the questions that visits make, and what the network is told of an event."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distgrow.data import event_codes
from distgrow.data.batches import Batches
from distgrow.data.preparing import ReadRequest, prepare
from distgrow.data.schema import EventSchema
from distgrow.data.visits import questions_of, sampled_questions
from distgrow.model.inputs import Inputs
from tests.rescoring import small


def numbered(histories):
    """Each event's item is its own index."""
    return replace(histories, item=np.arange(len(histories.item), dtype=np.int32))


def pairs_of_epoch(batches, epoch, workers=1):
    """Each input's target, and each input's codes."""
    targets = {}
    codes = {}
    for step in range(epoch * batches.steps_per_epoch, (epoch + 1) * batches.steps_per_epoch):
        for worker in range(workers):
            batch = batches.batch(step, worker, workers)
            is_real = batch.weight > 0
            inputs = batch.item[is_real].tolist()
            targets |= dict(zip(inputs, batch.target[is_real].tolist(), strict=True))
            codes |= dict(zip(inputs, batch.features[event_codes.FEATURE][is_real].tolist(), strict=True))
    assert len(targets) == batches.targets
    return targets, codes


def order_read(histories, user, targets):
    events = set(small.events_of(histories, user).tolist())
    (first,) = events - set(targets.values())
    order = [first]
    while order[-1] in targets:
        order.append(targets[order[-1]])
    return order


@given(seed=st.integers(0, 99), length=st.integers(1, 9), workers=st.integers(1, 3))
def test_an_epoch_reads_every_event_once_and_moves_events_only_within_their_basket(seed, length, workers):
    histories = numbered(small.timed_histories(seed, users=5))
    targets, _ = pairs_of_epoch(Batches(histories, length, 40, seed, with_event_codes=True), 1, workers)
    for user in range(5):
        order = order_read(histories, user, targets)
        assert sorted(order) == small.events_of(histories, user).tolist()
        assert (np.diff(histories.time[order]) >= 0).all()


def test_each_event_of_a_basket_comes_first_in_some_epochs():
    basket = numbered(small.timed_histories(0))[1:2].tail(4)
    batches = Batches(basket, 4, 4, seed=0, with_event_codes=True)
    orders = [order_read(basket, 0, pairs_of_epoch(batches, epoch)[0]) for epoch in range(100)]
    firsts = np.unique([order[0] for order in orders], return_counts=True)[1]
    assert len(firsts) == 4
    assert firsts.min() > 10


def test_an_input_says_whether_its_target_is_in_the_same_basket_and_whether_it_is_wanted():
    histories = numbered(small.timed_histories(0))
    targets, codes = pairs_of_epoch(Batches(histories, 7, 200, seed=0, with_event_codes=True), 0)
    codes_of_kind = {}
    for event, target in targets.items():
        kind = (histories.time[event] == histories.time[target], histories.type[target] == small.BUY)
        codes_of_kind.setdefault(kind, set()).add(codes[event][-1])
    assert [len(found) for found in codes_of_kind.values()] == [1, 1, 1, 1]
    assert len(set.union(*codes_of_kind.values())) == 4


@pytest.mark.parametrize("baskets", [False, True])
def test_a_history_gets_the_codes_that_training_gave_it_before_a_purchase_in_a_new_visit(
    baskets, monkeypatch
):
    whole = numbered(small.timed_histories(0, users=12))
    whole = replace(whole, schema=replace(whole.schema, baskets=baskets))
    targets, codes = pairs_of_epoch(Batches(whole, 7, 200, seed=0, with_event_codes=True), 0)
    network = small.network(whole, {"model.history": 30})
    read = []
    forward = Inputs.forward

    def recording(self, items, top_vectors, features):
        read.append(features[event_codes.FEATURE][0].tolist())
        return forward(self, items, top_vectors, features)

    monkeypatch.setattr(Inputs, "forward", recording)
    for user in range(12):
        order = np.array(order_read(whole, user, targets))
        starts_visit = (np.diff(whole.time[order]) > 0) | (not baskets)
        for stop in 1 + np.flatnonzero(starts_visit & (whole.type[order[1:]] == small.BUY)):
            with torch.no_grad():
                network.encode(whole.gathered(order[:stop], np.array([stop])))
            assert read[-1] == [codes[event] for event in order[:stop]]
    assert len(read) > 10


def two_shoppers(baskets):
    log = {
        "user": [1, 1, 1, 1, 1, 2, 2, 2],
        "item": [0, 1, 2, 3, 4, 5, 6, 7],
        "time": [1, 1, 4, 4, 7, 7, 7, 9],
    }
    return replace(prepare(ReadRequest(pa.table(log))), schema=EventSchema(baskets=baskets))


def as_lists(histories):
    return [small.events_of(histories, user).tolist() for user in range(len(histories))]


def test_a_basket_is_one_question_with_strictly_earlier_events_as_its_history():
    questions = questions_of(two_shoppers(baskets=True), np.array([2, 3, 6, 7]))
    assert as_lists(questions.histories) == [[0, 1], [], [5, 6]]
    assert as_lists(questions.answers) == [[2, 3], [6], [7]]
    assert questions.user.tolist() == [0, 1, 1]


def test_without_baskets_each_event_is_a_question():
    questions = questions_of(two_shoppers(baskets=False), np.array([2, 3]))
    assert as_lists(questions.histories) == [[0, 1], [0, 1, 2]]
    assert as_lists(questions.answers) == [[2], [3]]


def test_sampled_questions_are_whole_training_visits_that_have_a_history():
    data = two_shoppers(baskets=True)
    training = data.histories(data.offsets[:-1], np.array([4, 8]))
    assert sorted(as_lists(sampled_questions(data, training, 10, seed=0).answers)) == [[2, 3], [7]]
