"""Callbacks get a run's metrics, on the thread that called `train`."""

import threading

import pytest
import torch

import distgrow
from distgrow.retrieval.run import Run
from distgrow.training.checkpoint import read_state
from tests.launch.commands import events, weights
from tests.rerank.test_commands import logged

SHORT = {"train.max_steps": 60, "train.device": "cpu", "model.memory": False}


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    """The real library, with a store in a temporary folder and no telemetry."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    yield mlflow
    mlflow.set_tracking_uri(None)


def history(mlflow, active, name):
    points = mlflow.MlflowClient().get_metric_history(active.info.run_id, name)
    return {point.step: point.value for point in points}


def losses(run):
    return {event["step"]: event["loss"] for event in events(run, "progress")}


def scores(run):
    return {event["step"]: event["score"] for event in events(run, "validation")}


def test_mlflow_gets_the_metrics_in_its_active_run(mlflow, shop, tmp_path):
    run = tmp_path / "run"
    with mlflow.start_run() as active:
        distgrow.train(shop, run, SHORT, callbacks=[mlflow.log_metrics])
    assert history(mlflow, active, "train/loss") == losses(run)
    assert history(mlflow, active, "validation/ndcg_at_10") == scores(run)
    assert history(mlflow, active, "best/ndcg_at_10") == {60: max(scores(run).values())}
    assert history(mlflow, active, "best/step") == {60: read_state(Run(run)).best_step}


def test_a_rerankers_metrics_reach_mlflow_and_tensorboard_under_the_same_names(mlflow, tmp_path):
    settings = {"model.dim": 16, "train.max_steps": 20}
    with mlflow.start_run() as active:
        distgrow.train_reranker(logged(300, 0), tmp_path / "run", settings, callbacks=[mlflow.log_metrics])
    names = set(mlflow.get_run(active.info.run_id).data.metrics)
    assert {"train/loss", "validation/ndcg_at_3", "best/ndcg_at_3"} <= names
    (event_file,) = (tmp_path / "run" / "tensorboard").iterdir()
    assert all(name.encode() in event_file.read_bytes() for name in names)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_callbacks_are_called_on_this_thread_and_one_that_raises_stops_training_after_a_checkpoint(
    mlflow, shop, tmp_path, workers
):
    run = tmp_path / "run"
    endless = SHORT | {"train.max_steps": 10**6, "train.epochs": 10**6, "train.patience": 0}
    failed_at = []
    threads = set()

    def fail_at_a_validation(metrics, step):
        threads.add(threading.current_thread())
        if "validation/ndcg_at_10" in metrics:
            failed_at.append(step)
            raise ConnectionError("The tracker is down.")

    callbacks = [fail_at_a_validation, mlflow.log_metrics]
    with mlflow.start_run() as active, pytest.raises(ConnectionError, match="The tracker is down"):
        distgrow.train(shop, run, endless, workers=workers, callbacks=callbacks)
    assert threads == {threading.current_thread()}
    assert failed_at == [min(scores(run))]
    assert history(mlflow, active, "train/loss") == losses(run)
    assert history(mlflow, active, "validation/ndcg_at_10") == scores(run)
    assert max(losses(run)) == read_state(Run(run)).step
    assert not Run(run).stop_request.exists()


def test_a_run_whose_callback_raised_ends_with_the_weights_of_an_unbroken_one(shop, tmp_path):
    distgrow.train(shop, tmp_path / "whole", SHORT)
    with pytest.raises(ZeroDivisionError):
        distgrow.train(shop, tmp_path / "broken", SHORT, callbacks=[lambda metrics, step: step / 0])
    distgrow.train(shop, tmp_path / "broken", SHORT)
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), atol=0, rtol=0)
