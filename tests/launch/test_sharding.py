"""Three workers, started by Ray Train and stepped by DeepSpeed, against one on the same global batches."""

import functools

import pytest
import torch

from distgrow.launch.worker_group import worker_group
from distgrow.retrieval.run import Run
from tests.launch.sharded import CASES, measure

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("sharding"))
    run.manifest.touch()

    @functools.cache
    def on(workers, device="cpu"):
        with worker_group(run, workers, device, None) as group:
            return group(measure)

    return on


def check_same(many, one):
    assert many["loss"] == pytest.approx(one["loss"], rel=1e-3)
    for name in ("dense", "table"):
        assert many[name] == pytest.approx(one[name], rel=1e-3, abs=1e-4)
    assert many["items"] == one["items"]
    assert many["metrics"] == one["metrics"]
    assert many["given"] == pytest.approx(one["given"], rel=0.01, abs=1e-4)
    assert many["scores"] == pytest.approx(one["scores"], abs=0.01)


@pytest.mark.parametrize("case", [", ".join(case) for case in CASES])
def test_loss_gradients_top_k_and_metrics_do_not_depend_on_the_workers(measured, case):
    many = measured(3)[case]
    one = measured(1)[case]
    check_same(many, one)
    assert sum(many["rows"]) == one["rows"][0] > max(many["rows"])


def test_workers_build_the_partition_that_one_process_builds(measured):
    many = measured(3)["catalog"]
    one = measured(1)["catalog"]
    assert many["tree"] == one["tree"]
    assert many["start"] == pytest.approx(one["start"])
    assert len(one["start"]) > 5


def test_traffic_for_a_target_does_not_grow_with_the_catalog_or_its_depth(measured):
    small, *larger = measured(3)["traffic"]
    assert small > 100
    assert larger == pytest.approx([small] * 2, rel=0.03)


def test_the_cases_include_uneven_and_empty_shards(measured):
    assert sorted(measured(3)["rank 2, consistent, default"]["rows"]) == [0, 7, 16]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_on_nccl_and_deepspeed_agree_with_one_cpu(measured):
    for case in map(", ".join, CASES):
        check_same(measured(2, "cuda")[case], measured(1)[case])
