from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks.rerank import controls
from benchmarks.rerank.fitting import fit
from benchmarks.rerank.generated import World
from distgrow.config import RerankSettings, filled, requested
from distgrow.embedding.kernels import AdagradArgs
from distgrow.errors import UserError
from distgrow.rerank import ordering
from distgrow.rerank.batches import ListBatches
from distgrow.rerank.defaults import choose
from distgrow.rerank.encoder import Encoded
from distgrow.rerank.inputs import Inputs
from distgrow.rerank.layout import Layout
from distgrow.rerank.lists import Lists
from distgrow.rerank.search import beam_search
from distgrow.training.step import TrainStep
from tests import tiny
from tests.rerank import small

OPERATIONS = pytest.mark.parametrize("operation", ["permutation", "token"])


def reranked(network, inputs, lists):
    """Each list's items in their new order. `inputs` gives the vocabulary."""
    order = ordering.reorder(network, Inputs(lists, inputs.vocabulary, network.settings))
    by_list = lists.table(order).group_by("list_id", use_threads=False).aggregate([("item", "list")])
    return by_list["item_list"].to_pylist()


def encoded(network, inputs, lists):
    """[lists, candidates, dim]"""
    padded = Inputs(lists, inputs.vocabulary, network.settings).padded(np.arange(len(lists)))
    return network.encode(padded).x


@OPERATIONS
def test_outputs_are_distinct_candidates_even_for_longer_lists_of_unseen_ids(operation):
    network, inputs = small.reranker(small.lists(), {"rerank.operation": operation})
    shapes = [*small.SHAPES, (20, 20), (20, 25)]
    rows = small.rows(shapes, seed=3, items=60)
    outputs = reranked(network, inputs, small.lists(rows))
    is_reordered = []
    shows_other_items = []
    for number, ((shown, _), items) in enumerate(zip(shapes, outputs, strict=True)):
        candidates = [row["item"] for row in rows if row["list"] == number]
        assert len(set(items)) == len(items) == shown
        assert set(items) <= set(candidates)
        is_reordered.append(items != candidates[:shown])
        shows_other_items.append(set(items) != set(candidates[:shown]))
    assert is_reordered.count(True) > 3
    assert any(shows_other_items) == (operation == "token")


@OPERATIONS
def test_a_lists_result_does_not_depend_on_the_lists_beside_it(operation):
    lists = small.lists()
    network, inputs = small.reranker(lists, {"rerank.operation": operation})
    alone = [reranked(network, inputs, lists[np.array([n])])[0] for n in range(len(lists))]
    assert alone == reranked(network, inputs, lists)


def test_labels_change_no_output_whether_in_the_lists_or_in_the_history():
    network, inputs = small.reranker(small.lists())
    rows = [row | {"user": f"u{row['list']}"} for row in small.rows(seed=2)]
    flipped = [row | {"feedback": 1 - row["feedback"]} for row in rows]
    outputs = []
    for labelled in (rows, flipped):
        events = [(f"u{user}", 30 + user % 5) for user in range(len(small.SHAPES))]
        events += [(row["user"], row["item"]) for row in labelled if row["feedback"]]
        users, items = zip(*events, strict=True)
        log = small.log(user=users, item=items)
        table = pa.Table.from_pylist(labelled)
        outputs.append(reranked(network, inputs, Lists.of(table, log)))
        outputs.append(reranked(network, inputs, Lists.of(table.drop_columns("feedback"), log)))
    assert all(output == outputs[0] for output in outputs)


def test_a_candidates_encoding_knows_its_own_rank_but_not_its_neighbours():
    network, inputs = small.reranker(small.lists(), {"rerank.use_rank": True, "model.layers": 2})
    items = [3, 4, 5, 6, 3, 6, 5, 4]
    table = pa.table(
        {"list": [0] * 4 + [1] * 4, "position": [1, 2, 3, 4] * 2, "item": items, "score": [0] * 8}
    )
    first, second = encoded(network, inputs, Lists.of(table))
    assert torch.allclose(first[0], second[0], atol=1e-5)  # item 3 has another neighbour
    assert not torch.allclose(first[1], second[3], atol=1e-3)  # item 4 has another rank


def test_the_rank_is_an_input_only_where_a_ranker_chose_it_and_left_no_score():
    def uses_rank(table):
        asked = requested({})
        return filled(asked, choose(asked, Lists.of(table))).rerank.use_rank

    shuffled = World(items=18).log(200, 4, 4, seed=0)
    ranked = shuffled.drop_columns("position").append_column("position", shuffled["item"])
    scored = ranked.append_column("score", shuffled["item"])
    assert uses_rank(ranked)
    assert not uses_rank(shuffled)
    assert not uses_rank(scored)


@pytest.mark.parametrize("trained_with_history", [False, True])
def test_a_history_is_read_only_by_a_reranker_that_was_trained_with_one(trained_with_history):
    without_history = Lists.of(pa.Table.from_pylist(small.rows()))
    with_history = small.lists()
    network, inputs = small.reranker(with_history if trained_with_history else without_history)
    is_same = torch.equal(encoded(network, inputs, without_history), encoded(network, inputs, with_history))
    assert is_same != trained_with_history


def test_evaluation_does_not_hold_a_choice_of_unshown_candidates_against_the_reranker():
    lists = small.lists([row | {"feedback": 1} for row in small.rows()])
    network, inputs = small.reranker(lists)
    assert not lists.labels[ordering.reorder(network, inputs)].all()
    assert ordering.evaluate(network, inputs)["reranked"]["ndcg@10"]["mean"] == 1


def test_a_reranker_that_reads_scores_asks_for_them():
    network, inputs = small.reranker(small.lists())
    with pytest.raises(UserError, match="no score column"):
        reranked(network, inputs, Lists.of(pa.Table.from_pylist(small.rows()).drop_columns("score")))


@OPERATIONS
def test_lists_of_one_train_and_stay_as_they_are(operation):
    lists = small.lists(small.rows([(1, 1)] * 20))
    fitted = fit(lists, requested({"train.max_steps": 2, "rerank.operation": operation}))
    assert (fitted.reorder(lists) == lists.shown_rows).all()
    assert 0 < fitted.validation[ordering.WATCHED] < 1
    assert not ordering.beats_start(fitted.validation)


def test_item_rows_start_from_given_vectors():
    network, inputs = small.reranker(small.lists())
    items = pa.array([3, 4, 5])
    vectors = torch.tensor([[1.0, 0], [1, 0], [-1, 0]])
    before = network.sharded_state()["weight"].clone()
    network.initialise(inputs.vocabulary.starting_vectors(items, vectors))
    added = network.sharded_state()["weight"] - before
    a, b, c = added[inputs.vocabulary.rows("item", items)[:-1]]
    assert added.any(1).sum() == 3
    assert torch.allclose(a, b, atol=1e-6)
    assert torch.allclose(c, -2 * a, atol=1e-6)


@OPERATIONS
@pytest.mark.parametrize("batch", [2, 11])  # the smaller leaves a worker with no list
def test_three_workers_find_what_one_does(operation, batch):
    changes = {"rerank.operation": operation, "train.batch": batch}

    def work(network, inputs):
        """One step and a validation: what all workers share, and then this one's rows of the table."""
        comm = network.comm
        batch = ListBatches(inputs, network.settings).batch(1, comm.rank, comm.world_size)
        loss, handle = TrainStep(network, deepspeed=False).backward(batch, 1)
        network.update_table(handle, AdagradArgs(0.1, 1, 1, 0.1))
        gradients = torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
        shared = (
            comm.all_reduce(loss.detach()),
            comm.all_reduce(gradients),
            ordering.validate(network, inputs),
        )
        return shared, network.sharded_state()["weight"]

    # They are built one after the other, since they seed torch's global generator.
    workers = [small.reranker(small.lists(), changes, comm) for comm in tiny.thread_communicators(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda worker: work(*worker), workers))
    expected_shared, expected_table = work(*small.reranker(small.lists(), changes))
    for shared, _ in results:
        torch.testing.assert_close(shared, expected_shared, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(torch.cat([shard for _, shard in results]), expected_table)


def test_a_batch_follows_from_the_seed_and_the_step():
    network, inputs = small.reranker(small.lists(), {"train.batch": 4})
    used = ListBatches(inputs, network.settings)
    first_rows = [used.batch(step).lists.source[:, 0] for step in range(used.steps_per_epoch)]
    assert sorted(np.concatenate(first_rows)) == inputs.lists.start.tolist()

    fresh = ListBatches(inputs, network.settings)
    loss = network(used.batch(7)).loss
    assert network(fresh.batch(7)).loss == loss
    assert network(fresh.batch(8)).loss != loss


def test_with_exact_gains_the_search_finds_the_best_list_and_then_stops():
    worth = torch.rand(40, 6, generator=torch.Generator().manual_seed(0))
    layout = Layout.of(shown=torch.full((40,), 4), size=torch.full((40,), 6))
    discounts = 1 / torch.arange(1, 5)
    lists_at_each_step = []

    def gains(lists, beams):
        lists_at_each_step.append(len(beams))
        affinity = discounts[:, None] * lists.x[:, None, None]
        return lists.layout.gains(affinity.expand(-1, beams.shape[1], -1, -1), beams)

    def utility(lists, beams):
        return lists.x[:, None].take_along_dim(beams[..., :4], 2) @ discounts

    best = beam_search(Encoded(worth, worth, layout), layout.size, gains, utility, RerankSettings(steps=20))
    assert torch.equal(best[:, :4], worth.topk(4).indices)
    assert len(lists_at_each_step) < 8
    assert lists_at_each_step[-1] < lists_at_each_step[0]


def test_it_learns_to_part_neighbours_that_hurt_each_other():
    world = World(items=18)
    fitted = fit(Lists.of(world.log(4000, 4, 4, seed=0)), requested({"model.dim": 16}))
    test = Lists.of(world.log(300, 4, 4, seed=1))
    items = test.item.ids.to_numpy()[test.item.code]

    def true_utility(order):
        return world.utility(items[order].reshape(-1, 4)).mean()

    candidates = items.reshape(-1, 4)
    by_quality = world.utility(world.by_quality(candidates)).mean()
    best = world.best(candidates, 4).mean()
    beam = true_utility(fitted.reorder(test))
    exhaustive = true_utility(fitted.reorder(test, lambda lists: controls.exhaustive(fitted.network, lists)))
    assert beam - by_quality > 0.75 * (best - by_quality)
    assert beam > 0.99 * exhaustive
    assert fitted.validation["order_matters"]
    assert ordering.beats_start(fitted.validation)


def test_where_feedback_ignores_the_order_so_does_the_evaluator():
    table = World(items=18).log(1000, 4, 4, seed=0)
    liked = np.random.default_rng(0).random(len(table)) < table["item"].to_numpy() / 18
    lists = Lists.of(table.drop_columns("feedback").append_column("feedback", pa.array(liked)))
    figures = fit(lists, requested({"model.dim": 16, "train.max_steps": 100})).validation
    assert not figures["order_matters"]
    assert figures["ndcg@3"] > figures["start_ndcg@3"] + 0.1
