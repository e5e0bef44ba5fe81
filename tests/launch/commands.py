"""What the tests that start real processes share."""

import os
import sys

from distgrow.retrieval.run import Run
from distgrow.storage import tensors
from distgrow.training.checkpoint import read_state

DISTGROW = [sys.executable, "-m", "distgrow"]
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
COPY = "import sys; from distgrow.storage.files import *; copy(*map(locate, sys.argv[1:]))"
STEPS = 240
LONG_SETTINGS = {
    "train.max_steps": STEPS,
    "train.epochs": 99,
    "train.patience": 0,
    "train.checkpoint_seconds": 0,
}
NETWORK_SETTINGS = {"model.memory": False, "data.catch_up": False}  # leaves out the later stages
LONG = [f"--set={key}={value}" for key, value in LONG_SETTINGS.items()]
NETWORK = [f"--set={key}={value}" for key, value in NETWORK_SETTINGS.items()]


def s3_environment(host):
    """Explicit credentials, region and endpoint, so that no client looks for them elsewhere."""
    return {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": "not-a-real-secret",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://{host}:9000",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def weights(path):
    """Every tensor of a run's latest checkpoint: the table, the dense part and both optimizers."""
    folder = path / "checkpoints" / f"step-{read_state(Run(path)).step:09d}"
    return {file.name: dict(tensors.Mapped(file)) for file in folder.glob("*.safetensors")}


def events(path, kind):
    """The events of one kind in a run's log."""
    logged, _ = Run(path).event_log.read()
    return [event for event in logged if event["event"] == kind]
