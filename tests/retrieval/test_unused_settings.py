"""The warning that a given setting has no effect, for recommenders and rerankers."""

import pyarrow as pa
import pytest

import distgrow
from distgrow.data.preparing import ReadRequest, prepare
from distgrow.data.synthetic import shop_log
from distgrow.rerank.task import ListDataModule
from distgrow.retrieval.task import EventDataModule
from tests.rerank import small

LOG = shop_log(users=300, items=100)


def recommender():
    return EventDataModule(prepare(ReadRequest(LOG)))


def reranker():
    return ListDataModule(pa.Table.from_pylist(small.rows()), None, None)


def warnings(caplog):
    return [message for message in caplog.messages if "no effect" in message]


@pytest.mark.parametrize(
    ("data_module", "changes", "expected"),
    [
        (
            recommender,
            {"fading.guidance": 3, "fading.kind": "adaptive", "fading.rank": 4, "rerank.beam": 2},
            "rerank.beam has no effect on a recommender. "
            "fading.kind, fading.guidance have no effect without model.head=ratio.",
        ),
        (
            recommender,
            {"fading.item_share": 0.9},  # it turns an `auto` kind into hybrid, which the user did not ask for
            "fading.item_share has no effect without model.head=ratio.",
        ),
        (
            recommender,
            {"model.head": "ratio", "fading.kind": "pairwise", "fading.item_share": 0.9},
            "fading.item_share has no effect with fading.kind=pairwise.",
        ),
        (
            recommender,
            {"model.head": "ratio", "fading.schedule": "loglinear", "fading.sigma_max": 5},
            "fading.sigma_max has no effect with fading.schedule=loglinear.",
        ),
        (
            reranker,
            {"model.memory": False, "model.dim": 8, "fading.rank": 2, "rerank.beam": 2},
            "model.memory, fading.rank have no effect on a reranker.",
        ),
    ],
)
def test_one_warning_names_every_setting_that_has_no_effect(data_module, changes, expected, caplog):
    data_module().resolve_settings(changes, None)
    assert warnings(caplog) == [expected]


@pytest.mark.parametrize(
    ("data_module", "changes"),
    [
        (recommender, {"fading.guidance": 1, "fading.partition": "random"}),
        (recommender, {"model.head": "ratio", "fading.guidance": 3, "fading.item_share": 0.9}),
        (reranker, {"model.head": "consistent", "model.dropout": 0.3, "rerank.beam": 2}),
    ],
)
def test_defaults_and_settings_that_matter_get_no_warning(data_module, changes, caplog):
    settings = data_module().resolve_settings(changes, None)
    data_module().resolve_settings(settings.flat(), None)  # as from a sweep's settings.yaml
    assert not warnings(caplog)


def test_a_run_is_warned_when_it_starts_but_not_when_it_is_resumed_or_continued(tmp_path, caplog):
    settings = {"fading.guidance": 3, "model.memory": False, "train.max_steps": 1}
    older = LOG.sort_by("timestamp")[: len(LOG) // 2]
    distgrow.train(older, tmp_path / "run", settings, workers=1)
    assert len(warnings(caplog)) == 1
    distgrow.train(older, tmp_path / "run", settings | {"train.max_steps": 2}, workers=1)
    distgrow.train(LOG, tmp_path / "next", {"train.max_steps": 1}, from_run=tmp_path / "run", workers=1)
    assert len(warnings(caplog)) == 1
