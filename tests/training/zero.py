"""Training under ZeRO, as the workers of the DeepSpeed tests do it."""

import json

import torch

from distgrow.training.step import TrainStep
from tests import tiny

HEADS = ("consistent", "adaptive")
STAGES = (1, 2)
PLAIN = {"train.precision": "fp32", "train.device": "cpu", "model.memory": False, "train.lr": 1e-3}


def config(stage):
    return json.dumps({"zero_optimization": {"stage": stage}})


def settings(folder, steps):
    """Of a run under stage 2, whose configuration is saved in the folder."""
    path = folder / "zero.json"
    path.write_text(config(2))
    return PLAIN | {"train.deepspeed": str(path), "train.max_steps": steps}


def _stepped(comm, head, deepspeed, steps, start=None):
    """The dense weights, the optimizer's state and this worker's rows after some steps."""
    network = tiny.network("nested", tiny.HEADS[head] | {"train.deepspeed": deepspeed}, comm)
    if start:
        network.load_state_dict(start["dense"])
        for name, rows in network.sharded_state().items():
            rows.copy_(start["rows"][name])
    train_step = TrainStep(network, True, start and start["optimizer"])
    for step in steps:
        train_step.step(tiny.batches().batch(step, comm.rank, comm.world_size), 0.3)
    return {
        "dense": network.state_dict(),
        "optimizer": train_step.optimizer.state_dict(),
        "rows": network.sharded_state(),
    }


def save_variants(folder, comm):
    """Each worker saves its state after the same four steps, which are taken in several ways."""
    variants = {}
    for head in HEADS:
        variants[head, "plain"] = _stepped(comm, head, None, range(4))
        variants[head, "clipped"] = _stepped(comm, head, json.dumps({"gradient_clipping": 1e-9}), range(4))
        for stage in STAGES:
            variants[head, "whole", stage] = _stepped(comm, head, config(stage), range(4))
            half = _stepped(comm, head, config(stage), range(2))
            variants[head, "resumed", stage] = _stepped(comm, head, config(stage), range(2, 4), half)
    torch.save(variants, folder / f"variants-{comm.rank}.pt")


def load_variants(folder):
    """Those of each of two workers."""
    return [torch.load(folder / f"variants-{rank}.pt") for rank in range(2)]
