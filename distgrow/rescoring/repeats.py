"""The repeat model: how likely each of a user's own items is to come next, from their history alone.

It knows no item, so the training events cannot give its answers away, and it learns from those. There are
far more of them than of held-out ones. It is what scores an item that the network has never met.
"""

import numpy as np
import torch
from torch import Tensor

from distgrow.data.arrays import chunk_slices
from distgrow.data.visits import Questions
from distgrow.rescoring import fitting
from distgrow.rescoring.gate import Gate, logs_of, rescored_logits
from distgrow.rescoring.own_items import OWN_PLACES, VISITS, Timeline
from distgrow.rescoring.recipe import Recipe

_CHUNK_QUESTIONS = 1024


def repeat_scores(gate: Gate, of_items: np.ndarray, of_users: np.ndarray) -> np.ndarray:
    """[users, places] log probabilities, or −inf for an item that is not the user's own.

    The two arrays are the evidence of a `Timeline`.
    """
    logits = rescored_logits(_even_scores(of_items), gate(_inputs(of_items, of_users)))
    return logits.log_softmax(1)[:, :-1].numpy()


def fit_repeats(questions: Questions, recipe: Recipe, precision: torch.dtype) -> Gate:
    """Fit it to some training visits, each of which has a history."""
    parts = [_examples(questions[chunk], recipe) for chunk in chunk_slices(len(questions), _CHUNK_QUESTIONS)]
    examples = fitting.Examples.joined(parts)
    return fitting.train_gate(examples, torch.arange(len(questions)), fitting.PENALTY, precision)


def _examples(questions: Questions, recipe: Recipe) -> fitting.Examples:
    timeline = Timeline.of(questions.histories, recipe)
    items = np.full((len(questions), OWN_PLACES), -1)
    of_items = timeline.nominate(items, filled=0)
    inputs = _inputs(of_items, timeline.user_evidence())
    is_answer = questions.answers.contain(items)
    labels = fitting.labels_of(is_answer, questions.answers.lengths - is_answer.sum(1), questions)
    return fitting.Examples(items, _even_scores(of_items), inputs.half(), labels, questions.user)


def _inputs(of_items: np.ndarray, of_users: np.ndarray) -> Tensor:
    return torch.from_numpy(logs_of([of_items, of_users[:, None]]))


def _even_scores(of_items: np.ndarray) -> Tensor:
    """[users, places + 1] the same logit for each own item, and for all other items together."""
    scores = np.zeros((len(of_items), of_items.shape[1] + 1), np.float32)
    scores[:, :-1][of_items[..., VISITS] == 0] = -np.inf
    return torch.from_numpy(scores)
