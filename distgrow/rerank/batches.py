"""Training batches of lists, with all their random draws. A batch is a function of the seed and the step."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from distgrow.config import Settings
from distgrow.data import noise
from distgrow.data.arrays import ranges
from distgrow.rerank.inputs import Inputs, Padded
from distgrow.rerank.layout import NO_SWAP, Layout
from distgrow.rerank.operation import operation_of
from distgrow.rerank.vocabulary import UNKNOWN_CONTEXT_ROWS, UNKNOWN_ITEM_ROW

# An id that occurs n times is trained as unknown with chance RARE / (RARE + n), so that the unknown rows
# learn to stand for rare ids, and a rare id's row cannot simply store its labels.
RARE = 5.0
_LONGEST_WALK = 3  # the most random swaps between the starting order and `ListBatch.visited`

# Each kind of draw mixes its own salt into a list's key.
_STEPS_SALT = 0
_CORRUPTION_SALT = 1
_ITEM_SALT = 2
_CONTEXT_SALT = 3
_WALK_SALT = 4
_DISTILLATION_SALT = 5
_DROPOUT_SALT = 6


@dataclass(frozen=True)
class ListBatch:
    """One worker's lists of a global batch, on the host."""

    lists: Padded
    positive: Tensor  # [lists, positions] the feedback c
    weight: Tensor  # [lists]; zero for the filler of a worker that has no list
    keys: np.ndarray  # [lists, candidates] of dropout
    # For the denoiser's own loss:
    noisy: Tensor  # [lists, 1, candidates] R_t
    forward: Tensor  # [lists, choices, options] Q[r, R_t]
    posterior: Tensor  # [lists, choices, options] q(R_{t−1} = r | R_t, R₀)
    # For distilling the evaluator into the denoiser:
    visited: Tensor  # [lists, 1, candidates] an arrangement that a search might meet
    swaps: Tensor  # [lists, rerank.lessons] of that arrangement, for the evaluator to score
    targets: int  # real lists, over all workers
    step: int


class ListBatches:
    """The batches of a reranker's training. An epoch takes each list once, in a shuffled order."""

    def __init__(self, inputs: Inputs, settings: Settings) -> None:
        lists = inputs.lists
        self.targets = len(lists)
        self.steps_per_epoch = math.ceil(self.targets / settings.train.batch)
        self._inputs = inputs
        self._labels = lists.labels
        self._seed = settings.seed
        self._settings = settings.rerank
        self._operation = operation_of(settings.rerank)
        used_rows = np.append(inputs.item[ranges(lists.start, lists.size)], inputs.context)
        self._unknown_chance = RARE / (RARE + np.bincount(used_rows, minlength=len(inputs.vocabulary)))
        self._epoch = -1
        self._epoch_order = np.empty(0, np.int64)

    def batch(self, step: int, rank: int = 0, world_size: int = 1) -> ListBatch:
        global_lists = self._global_lists(step)
        has_lists = rank < len(global_lists)
        # A worker with no list still joins the step's collectives, with a filler.
        local_lists = global_lists[rank::world_size] if has_lists else global_lists[:1]
        keys = noise.mix(noise.mix(local_lists, self._seed), step)
        padded = self._inputs.padded(local_lists)
        layout = padded.layout

        uniform = torch.from_numpy(_uniform(keys, _STEPS_SALT, 2))
        t = (uniform[:, 0] * self._settings.steps).long() + 1
        walk_length = (uniform[:, 1] * (_LONGEST_WALK + 1)).long()
        noisy = self._operation.corrupt(layout, t, noise.mix(keys, _CORRUPTION_SALT))

        labels = torch.from_numpy(self._labels[padded.source])
        dropout_keys = noise.mix(noise.mix(keys, _DROPOUT_SALT)[:, None], layout.places.numpy())
        return ListBatch(
            lists=self._hide_rare_ids(padded, keys),
            positive=layout.visible(labels) & layout.is_shown,
            weight=torch.full((len(local_lists),), 1.0 if has_lists else 0.0),
            keys=dropout_keys.view(np.int64),
            noisy=noisy,
            forward=self._operation.step(layout, noisy).float(),
            posterior=self._operation.posterior(layout, noisy, t).float(),
            visited=self._random_walk(layout, keys, walk_length),
            swaps=self._random_swaps(layout, keys, _DISTILLATION_SALT, self._settings.lessons),
            targets=len(global_lists),
            step=step,
        )

    def _global_lists(self, step: int) -> np.ndarray:
        """The numbers of the step's lists, over all workers."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch_order = np.random.default_rng([self._seed, epoch]).permutation(self.targets)
            self._epoch = epoch
        return self._epoch_order[step_in_epoch :: self.steps_per_epoch]

    def _hide_rare_ids(self, padded: Padded, keys: np.ndarray) -> Padded:
        def is_hidden(rows: np.ndarray, salt: int) -> np.ndarray:
            return _uniform(keys, salt, rows.shape[1]) < self._unknown_chance[rows]

        item = np.where(is_hidden(padded.item, _ITEM_SALT), UNKNOWN_ITEM_ROW, padded.item)
        context = np.where(is_hidden(padded.context, _CONTEXT_SALT), UNKNOWN_CONTEXT_ROWS, padded.context)
        return replace(padded, item=item, context=context)

    def _random_swaps(self, layout: Layout, keys: np.ndarray, salt: int, count: int) -> Tensor:
        """[lists, count] among those that a search may make."""
        return layout.pick(self._operation.reach(layout), torch.from_numpy(_uniform(keys, salt, count)))

    def _random_walk(self, layout: Layout, keys: np.ndarray, length: Tensor) -> Tensor:
        """[lists, 1, candidates] the starting order after each list's `length` random swaps."""
        swaps = self._random_swaps(layout, keys, _WALK_SALT, _LONGEST_WALK)
        arrangement = layout.start
        for step in range(_LONGEST_WALK):
            swap = torch.where(step < length, swaps[:, step], NO_SWAP)
            arrangement = layout.swapped(arrangement, swap[:, None])
        return arrangement


def _uniform(keys: np.ndarray, salt: int, count: int) -> np.ndarray:
    """[lists, count] numbers between 0 and 1, which follow from each list's key."""
    return noise.uniform(noise.mix(keys, salt)[:, None], np.arange(count))
