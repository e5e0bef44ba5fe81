"""Training batches of lists, with all their random draws. A batch is a function of the seed and the step."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from distgrow.config import Settings
from distgrow.data import noise
from distgrow.data.arrays import ranges
from distgrow.rerank.inputs import Inputs, Padded
from distgrow.rerank.operation import operation_of
from distgrow.rerank.vocabulary import ROLES

# An id that occurs n times is trained as unknown with chance RARE / (RARE + n), so that the unknown rows
# learn to stand for rare ids, and a rare id's row cannot simply store its labels.
RARE = 5.0
_TIME, _FORWARD, _ITEM, _CONTEXT, _WALK, _LESSON, _DROPOUT = range(7)  # salts
_WALKED = 3  # the most swaps between the starting order and where a lesson is given


@dataclass(frozen=True)
class ListBatch:
    """One worker's lists of a global batch, on the host."""

    lists: Padded
    positive: Tensor  # [lists, positions] c
    weight: Tensor  # [lists]; zero for the filler of a worker that has no list
    keys: np.ndarray  # [lists, candidates] of dropout
    noisy: Tensor  # [lists, 1, candidates] R_t
    forward: Tensor  # [lists, choices, options] Q[r, R_t]
    posterior: Tensor  # [lists, choices, options]
    visited: Tensor  # [lists, 1, candidates] an arrangement that a search might meet
    swaps: Tensor  # [lists, lessons] of it, for the evaluator to score
    targets: int  # real lists, over all workers
    step: int


class ListBatches:
    def __init__(self, inputs: Inputs, settings: Settings) -> None:
        self._inputs, self._seed, self._settings = inputs, settings.seed, settings.rerank
        self._operation, lists = operation_of(settings.rerank), inputs.lists
        self.targets, self._labels = len(lists), lists.labels
        self.steps_per_epoch = -(-self.targets // settings.train.batch)
        used = np.append(inputs.item[ranges(lists.start, lists.size)], inputs.context)
        self._forgetting = RARE / (RARE + np.bincount(used, minlength=len(inputs.vocabulary)))
        self._epoch = -1

    def batch(self, step: int, worker: int = 0, workers: int = 1) -> ListBatch:
        epoch, number = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._order = np.random.default_rng([self._seed, epoch]).permutation(self.targets)
            self._epoch = epoch
        everyones = self._order[number :: self.steps_per_epoch]
        real = worker < len(everyones)
        mine = everyones[worker::workers] if real else everyones[:1]
        keys, lists = noise.mix(noise.mix(mine, self._seed), step), self._inputs.padded(mine)
        layout, operation = lists.layout, self._operation

        def uniform(salt: int, count: int) -> np.ndarray:
            return noise.uniform(noise.mix(keys, salt)[:, None], np.arange(count))

        def forgotten(rows: np.ndarray, salt: int, unknown: np.ndarray | int) -> np.ndarray:
            return np.where(uniform(salt, rows.shape[1]) < self._forgetting[rows], unknown, rows)

        def swaps(salt: int, count: int) -> Tensor:
            return layout.pick(operation.reach(layout), torch.from_numpy(uniform(salt, count)))

        t, walked = (
            (torch.from_numpy(uniform(_TIME, 2)) * torch.tensor([self._settings.steps, _WALKED + 1])).long().T
        )
        noisy, visited = operation.corrupt(layout, t + 1, noise.mix(keys, _FORWARD)), layout.start
        for done, swap in enumerate(swaps(_WALK, _WALKED).T):
            visited = layout.swapped(visited, swap.where(done < walked, -1)[:, None])
        return ListBatch(
            lists=replace(
                lists,
                item=forgotten(lists.item, _ITEM, ROLES.index("item")),
                context=forgotten(lists.context, _CONTEXT, np.arange(1, len(ROLES))),
            ),
            positive=layout.visible(torch.from_numpy(self._labels[lists.source])) & layout.is_shown,
            weight=torch.full((len(mine),), float(real)),
            keys=noise.mix(noise.mix(keys, _DROPOUT)[:, None], layout.places.numpy()).view(np.int64),
            noisy=noisy,
            forward=operation.step(layout, noisy).float(),
            posterior=operation.posterior(layout, noisy, t + 1).float(),
            visited=visited,
            swaps=swaps(_LESSON, self._settings.lessons),
            targets=len(everyones),
            step=step,
        )
