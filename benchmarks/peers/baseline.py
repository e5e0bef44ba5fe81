"""The sampled-softmax baseline as a contestant."""

import numpy as np
import torch

from benchmarks.peers.protocol import K, Run, read_events
from benchmarks.sampled import DEFAULTS, SampledSoftmax
from distgrow.data.histories import Histories


def main() -> None:
    run = Run.from_command_line(DEFAULTS)
    users, items = read_events(run.task, "train")
    known = np.flatnonzero(np.bincount(items))
    number = np.full(items.max() + 2, -1, np.int32)
    number[known] = np.arange(len(known))
    training = Histories.packed(number[items], np.bincount(users))
    model = SampledSoftmax(training, len(known), run.settings, torch.device("cpu"))

    def recommend(histories: list[np.ndarray]) -> np.ndarray:
        numbered = [number[np.minimum(history, len(number) - 1)] for history in histories]
        numbered = [history[history >= 0] for history in numbered]
        packed = Histories.packed(np.concatenate(numbered), np.array([len(history) for history in numbered]))
        return known[model.top(packed, K)]

    run.start_training()
    while not run.step(model.step(run.progress), recommend):
        pass
    run.finish(recommend)


if __name__ == "__main__":
    main()
