"""The stand-ins that speed is measured against must compute the right thing."""

import importlib
import pkgutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import benchmarks
import distgrow
from benchmarks import catalogs, dense, gpu, sampled
from benchmarks.accuracy.jobs import VARIANTS, training_jobs
from benchmarks.comparisons import sooner
from benchmarks.rerank import controls, measures
from benchmarks.rerank.generated import World
from benchmarks.tasks import make_task
from benchmarks.timing import ROOT
from distgrow.config import Settings
from distgrow.data.histories import Histories
from distgrow.data.synthetic import basket_log
from distgrow.distributed.communicator import Communicator
from distgrow.rerank.lists import Lists
from distgrow.retrieval.run import Run
from distgrow.storage.settings_files import read_settings
from distgrow.training.checkpoint import read_state
from tests import reference

# These import a peer, which has an environment of its own.
NEED_OTHER_PACKAGES = ("rectools_models", "rectools_reading", "rectools_training", "replay_models")


def test_every_benchmark_imports():
    names = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
    assert "benchmarks.rerank.controls" in names
    for name in names:
        if not name.endswith(NEED_OTHER_PACKAGES):
            importlib.import_module(name)


def test_the_dense_version_equals_the_papers_matrices():
    torch.manual_seed(0)
    mu = torch.rand(6).double().softmax(0)
    s = torch.randn(1, 6).double()
    fading = reference.fading_matrix(np.zeros(6), mu)
    alpha = torch.tensor([[0.3]]).double()
    for target, faded in ((1, 1), (1, 4)):
        zeroed = s[0].masked_fill(torch.arange(6) == faded, 0)
        places = torch.tensor([[[target]], [[faded]]])
        expected = reference.score_entropy(fading, 0.3, target, faded, zeroed)
        assert dense.score_entropy(s, mu, alpha, *places).item() == pytest.approx(expected.item())
        expected = reference.reverse_step(fading, 0.3, faded, zeroed)
        torch.testing.assert_close(dense.reverse_step(s, mu, alpha[0, 0], places[1])[0], expected)


def test_the_sampled_softmax_baseline_learns():
    log = catalogs.generated(300, users=1500)
    training = Histories(log.item, log.start, log.stop - 1)
    settings = sampled.DEFAULTS | {"batch": 1000, "negatives": 64}
    model = sampled.SampledSoftmax(training, 300, settings, torch.device("cpu"))

    def hits():
        return (model.top(training, 10) == log.item[log.stop - 1, None]).any(1).mean()

    before = hits()
    for step in range(150):
        model.step(step / 150)
    assert hits() > 2 * before


@pytest.mark.parametrize("control", [controls.Prm, controls.Pointwise])
def test_a_sorting_control_improves_on_a_random_order(control):
    world = World(items=18)
    training = Lists.of(world.log(1500, 4, 4, seed=0))
    test = Lists.of(world.log(500, 4, 4, seed=1))
    changes = {"model.dim": 16, "train.max_steps": 60}
    learned = measures.logged(lambda: (training, test), changes, control)
    start = measures.unlearned(lambda: (training, test), {})
    assert np.mean(learned["own"]) > np.mean(start["own"]) + 0.03


def test_a_contest_gives_distgrow_only_the_order_that_the_peers_get(tmp_path):
    (tmp_path / "large").mkdir()
    pq.write_table(basket_log(users=100, items=100), tmp_path / "large" / "brunch.parquet")
    task = make_task("brunch", tmp_path, tmp_path)
    held_out = {part: task / f"{part}.parquet" for part in ("valid", "test")}
    brief = {"train.max_steps": 1, "model.memory": False}
    distgrow.fit(task / "train.parquet", tmp_path / "run", brief, **held_out)

    run = Run(tmp_path / "run")
    assert not run.data.schema.has_clock
    assert not run.settings.model.event_features
    items = run.data.item_ids.to_numpy()[run.data.item]
    assert items.tolist() == pq.read_table(task / "events.parquet")["item_id"].to_pylist()


def test_sooner_compares_the_peers_peak_with_our_first_point_as_good():
    def result(*points):
        return {"curve": [{"seconds": seconds, "valid_ndcg": ndcg} for seconds, ndcg in points]}

    peer = result((10, 0.1), (60, 0.3), (90, 0.2))
    assert sooner(result((5, 0.29), (12, 0.3), (20, 0.4)), peer) == 5
    assert sooner(result((5, 0.29)), peer) == 0


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_a_cpu_with_the_torch_kernels(trained, monkeypatch):
    monkeypatch.setattr(gpu, "MULTIPLES", [2])
    assert set(gpu.targets_per_second(2000, Communicator(), ("torch",))) == {"dense", "torch"}
    race = gpu.race(Run(trained), Communicator(), [{"negatives": 64, "batch": 500}])
    assert race["baseline"][0]["steps"] < race["baseline"][-1]["steps"]
    assert race["distgrow"]["ndcg"] == pytest.approx(read_state(Run(trained)).best["ndcg@10"], abs=0.05)


def test_the_gpu_benchmark_needs_none_of_the_cluster_libraries():
    code = "import sys, benchmarks.gpu; print(*{'ray', 'deepspeed', 'faiss', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_every_accuracy_job_has_valid_settings_and_the_presets_rank_as_the_paper_does():
    for name, job in training_jobs().items():
        preset = read_settings(ROOT / "jobs" / f"{job.preset}.yaml") if job.preset else {}
        settings = Settings().updated(preset | job.settings)
        if name.startswith(VARIANTS):
            fading = settings.fading
            assert (fading.kind, fading.rank, fading.ranking) == (name.split("/")[0], 1, "chain")
            assert settings.data.keep_seen and not settings.model.memory
