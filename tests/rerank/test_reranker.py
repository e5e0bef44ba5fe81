from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks.rerank import controls
from benchmarks.rerank.fitting import fit
from benchmarks.rerank.generated import World
from distgrow.config import RerankSettings, Settings, filled
from distgrow.distributed.communicator import Communicator
from distgrow.distributed.mail import Mail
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
from tests.rerank import small

OPERATIONS = pytest.mark.parametrize("operation", ["permutation", "token"])


def reranked(network, inputs, lists):
    table = lists.table(ordering.reorder(network, Inputs(lists, inputs.vocabulary, network.settings)))
    return [
        row["item_list"]
        for row in table.group_by("list_id", use_threads=False).aggregate([("item", "list")]).to_pylist()
    ]


@OPERATIONS
def test_outputs_are_distinct_candidates_even_for_longer_lists_of_unseen_ids(operation):
    network, inputs = small.reranker(small.lists(), {"rerank.operation": operation})
    shapes = [*small.SHAPES, (20, 20), (20, 25)]
    rows, moved, brought = small.rows(shapes, seed=3, items=60), 0, 0
    outputs = reranked(network, inputs, small.lists(rows))
    for number, ((shown, _), items) in enumerate(zip(shapes, outputs, strict=True)):
        candidates = [row["item"] for row in rows if row["list"] == number]
        assert len(set(items)) == len(items) == shown and set(items) <= set(candidates)
        moved, brought = (
            moved + (items != candidates[:shown]),
            brought + (set(items) != set(candidates[:shown])),
        )
    assert moved > 3 and (brought > 0) == (operation == "token")


@OPERATIONS
def test_a_lists_result_does_not_depend_on_the_lists_beside_it(operation):
    lists = small.lists()
    network, inputs = small.reranker(lists, {"rerank.operation": operation})
    alone = [reranked(network, inputs, lists[np.array([n])])[0] for n in range(len(lists))]
    assert alone == reranked(network, inputs, lists)


def test_labels_change_no_output_whether_in_the_lists_or_in_the_history():
    network, inputs = small.reranker(small.lists())
    rows = [row | {"user": f"u{row['list']}"} for row in small.rows(seed=2)]
    outputs = []
    for labelled in (rows, [row | {"feedback": 1 - row["feedback"]} for row in rows]):
        events = [(f"u{user}", 30 + user % 5) for user in range(len(small.SHAPES))]
        users, items = zip(*events, *((r["user"], r["item"]) for r in labelled if r["feedback"]), strict=True)
        table, log = pa.Table.from_pylist(labelled), small.log(user=users, item=items)
        outputs += [
            reranked(network, inputs, Lists.of(t, log)) for t in (table, table.drop_columns("feedback"))
        ]
    assert all(output == outputs[0] for output in outputs)


def test_a_candidates_encoding_knows_its_own_rank_but_not_its_neighbours():
    network, inputs = small.reranker(small.lists(), {"rerank.use_rank": True, "model.layers": 2})
    orders = [3, 4, 5, 6], [3, 6, 5, 4]
    table = pa.table(
        {"list": [0] * 4 + [1] * 4, "position": [1, 2, 3, 4] * 2, "item": np.ravel(orders), "score": [0] * 8}
    )
    first, second = network.encode(
        Inputs(Lists.of(table), inputs.vocabulary, network.settings).padded(np.arange(2))
    ).x
    assert torch.allclose(first[0], second[0], atol=1e-5) and not torch.allclose(
        first[1], second[3], atol=1e-3
    )


def test_the_rank_is_an_input_only_where_a_ranker_chose_it_and_left_no_score():
    table = World(items=18).log(200, 4, 4, seed=0)
    ranked = table.drop_columns("position").append_column("position", table["item"])
    tables = table, ranked, ranked.append_column("score", table["item"])
    assert [filled(Settings(), choose(Settings(), Lists.of(t))).rerank.use_rank for t in tables] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("trained_with", [False, True])
def test_a_history_is_read_only_by_a_reranker_that_was_trained_with_one(trained_with):
    both = Lists.of(pa.Table.from_pylist(small.rows())), small.lists()
    network, inputs = small.reranker(both[trained_with])
    bare, informed = (
        Inputs(lists, inputs.vocabulary, network.settings).padded(np.arange(5)) for lists in both
    )
    assert torch.equal(network.encode(bare).x, network.encode(informed).x) != trained_with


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
    fitted = fit(lists, Settings().updated({"train.max_steps": 2, "rerank.operation": operation}))
    assert (fitted.reorder(lists) == lists.shown_rows).all()
    assert 0 < fitted.validation[ordering.WATCHED] < 1 and not ordering.beats_start(fitted.validation)


def test_item_rows_start_from_given_vectors():
    network, inputs = small.reranker(small.lists())
    items, vectors = pa.array([3, 4, 5]), torch.tensor([[1.0, 0], [1, 0], [-1, 0]])
    before = network.sharded_state()["weight"].clone()
    network.initialise(inputs.vocabulary.starting_vectors(items, vectors))
    added = network.sharded_state()["weight"] - before
    a, b, c = added[inputs.vocabulary.rows("item", items)[:-1]]
    assert (
        added.any(1).sum() == 3 and torch.allclose(a, b, atol=1e-6) and torch.allclose(c, -2 * a, atol=1e-6)
    )


@OPERATIONS
@pytest.mark.parametrize("batch", [2, 11])  # the smaller leaves a worker with no list
def test_three_workers_find_what_one_does(operation, batch, tmp_path):
    changes = {"rerank.operation": operation, "train.batch": batch}

    def work(network, inputs):
        comm, batches = network.comm, ListBatches(inputs, network.settings)
        loss = TrainStep(network, deepspeed=False).backward(batches.batch(1, comm.rank, comm.world_size), 1)
        network.update_table(AdagradArgs(0.1, 1, 1, 0.1))
        dense = comm.all_reduce(torch.cat([parameter.grad.flatten() for parameter in network.parameters()]))
        return (
            comm.all_reduce(loss),
            dense,
            ordering.validate(network, inputs),
            network.sharded_state()["weight"],
        )

    with ThreadPoolExecutor(3) as pool:
        comms = list(
            pool.map(lambda rank: Communicator(rank=rank, world_size=3, mail=Mail(tmp_path, rank, 3, 60)), range(3))
        )
        many = list(
            pool.map(work, *zip(*(small.reranker(small.lists(), changes, t) for t in comms), strict=True))
        )
    one = work(*small.reranker(small.lists(), changes))
    torch.testing.assert_close(many[0][:3], one[:3], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(torch.cat([each[3] for each in many]), one[3])


def test_a_batch_follows_from_the_seed_and_the_step():
    network, inputs = small.reranker(small.lists(), {"train.batch": 4})
    used, fresh = (ListBatches(inputs, network.settings) for _ in range(2))
    firsts = np.concatenate([used.batch(step).lists.source[:, 0] for step in range(used.steps_per_epoch)])
    assert sorted(firsts) == inputs.lists.start.tolist()
    assert network(used.batch(7)) == network(fresh.batch(7)) != network(fresh.batch(8))


def test_with_exact_gains_the_search_finds_the_best_list_and_then_stops():
    worth, calls = torch.rand(40, 6, generator=torch.Generator().manual_seed(0)), []
    layout, weights = Layout.of(torch.full((40,), 4), torch.full((40,), 6)), 1 / torch.arange(1, 5)

    def gains(lists, beams):
        calls.append(len(beams))
        return lists.layout.gains(
            (weights[:, None] * lists.x[:, None, None]).expand(-1, beams.shape[1], -1, -1), beams
        )

    def utility(lists, beams):
        return lists.x[:, None].take_along_dim(beams[..., :4], 2) @ weights

    best = beam_search(Encoded(worth, worth, layout), layout.size, gains, utility, RerankSettings(steps=20))
    assert torch.equal(best[:, :4], worth.topk(4)[1])
    assert len(calls) < 8 and calls[-1] < calls[0]


def test_it_learns_to_part_neighbours_that_hurt_each_other():
    world = World(items=18)
    fitted = fit(Lists.of(world.log(4000, 4, 4, seed=0)), Settings().updated({"model.dim": 16}))
    test = Lists.of(world.log(300, 4, 4, seed=1))
    items = test.item.ids.to_numpy()[test.item.code]
    candidates = items.reshape(-1, 4)
    by_quality, best = world.utility(world.by_quality(candidates)).mean(), world.best(candidates, 4).mean()
    searches = None, lambda lists: controls.exhaustive(fitted.network, lists)
    beam, exhaustive = (world.utility(items[fitted.reorder(test, s)].reshape(-1, 4)).mean() for s in searches)
    assert beam - by_quality > 0.75 * (best - by_quality) and beam > 0.99 * exhaustive
    assert fitted.validation["order_matters"] and ordering.beats_start(fitted.validation)


def test_where_feedback_ignores_the_order_so_does_the_evaluator():
    rng, table = np.random.default_rng(0), World(items=18).log(1000, 4, 4, seed=0)
    liked = rng.random(len(table)) < table["item"].to_numpy() / 18
    lists = Lists.of(table.drop_columns("feedback").append_column("feedback", pa.array(liked)))
    figures = fit(lists, Settings().updated({"model.dim": 16, "train.max_steps": 100})).validation
    assert not figures["order_matters"] and figures["ndcg@3"] > figures["start_ndcg@3"] + 0.1
