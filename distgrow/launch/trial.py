"""A sweep's trial, as a Ray Tune actor. One worker trains in the actor itself; several go to Ray Train."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune

from distgrow.errors import UserError, WorkerError
from distgrow.launch import ray_train
from distgrow.launch.job import Cluster, WorkerSpec
from distgrow.launch.worker import take_threads
from distgrow.messages import logger
from distgrow.storage import files
from distgrow.training.context import WorkerContext
from distgrow.tuning.sweep import FAILED, FINISHED, OUT_OF_TIME, RUNNING, Sweep


@dataclass(frozen=True)
class TrialContext:
    """What every trial is told."""

    cluster: Cluster
    sweep: Sweep
    worker_spec: WorkerSpec

    def call(self, function: Any, *arguments: Any) -> Any:
        """As `Driver.call`, since a trial is a driver of Ray Train."""
        return ray_train.fit(self.cluster, *arguments)


class TrialActor(tune.Trainable):
    """Training goes on in a thread, and each `step` waits for its next validation."""

    def setup(self, config: dict[str, Any]) -> None:
        self._order: TrialContext = config["order"]
        take_threads(
            self._order.cluster, self._order.worker_spec.threads if self._order.worker_spec.most == 1 else 1
        )
        from distgrow.launch.trial_training import train_trial
        from distgrow.retrieval.run import Run

        logger.setLevel("WARNING")
        self._run = Run(self._order.sweep.run_folder(config["number"]), shared=self._order.sweep.shared)
        self._cursor, self._began = 0, time.monotonic()  # a resumed trial reports its earlier scores again
        self._waiting: list[dict[str, float]] = []
        self._deadline, self._stopping = self._began + config["seconds"], False
        context = WorkerContext(terminated=lambda: self._stopping)
        if not hasattr(self, "_thread"):
            self._thread = ThreadPoolExecutor(1, initializer=_flush_denormals)
        driver = self._order if self._order.worker_spec.most > 1 else None
        given = self._run, self._order.sweep, config["settings"], self._order.worker_spec, driver, context
        self._training = self._thread.submit(train_trial, *given)

    def step(self) -> dict[str, Any]:
        while (
            not self._waiting and not wait([self._training], 0.05).done and time.monotonic() < self._deadline
        ):
            self._follow()
        self._follow()
        result = {"status": RUNNING, "percent": 0, "score": 0.0, "host": ray.util.get_node_ip_address()}
        if self._waiting:
            result |= self._waiting.pop(0)
        elif not self._training.done():
            result |= {"status": OUT_OF_TIME}
        elif (error := self._training.exception()) is None:
            state = self._training.result()
            result |= {"status": FINISHED, "score": state["score"], "ranking": list(state["ranking"].items())}
        elif isinstance(error, UserError | MemoryError) or "out of memory" in str(error):
            result |= {"status": FAILED, "error": str(error) or "Out of memory."}
        else:
            raise WorkerError(f"{type(error).__name__}: {error}") from error
        return result | {"seconds": time.monotonic() - self._began, "done": result["status"] != RUNNING}

    def _follow(self) -> None:
        events, self._cursor = self._run.event_log.read(self._cursor)
        for event in (event for event in events if event["event"] in ("validation", "glimpse")):
            self._waiting.append({"percent": 100 * event["step"] / event["planned"], "score": event["score"]})

    def cleanup(self) -> None:
        if not self._training.done():
            self._stopping = True
            while not wait([self._training], 0.5).done:
                if self._run.manifest.exists():  # for workers in other processes
                    self._run.stop_request.touch()
            files.remove(self._run.path)

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(config)
        return True

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """A trial's own run folder is its checkpoint."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        """A trial that is started again resumes from its run folder."""


def _flush_denormals() -> None:
    import torch

    torch.set_flush_denormal(True)
